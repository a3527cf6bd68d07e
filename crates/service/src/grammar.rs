//! Compiling constraints for this model, on threads of their own.

use std::sync::Arc;

use russet_chat::Tokenizer;
use russet_engine::Grammar;
use russet_grammar::{Compiler, Constraint, GrammarError, Lexicon};

use crate::pool::Pool;
use crate::{Error, Field, ModelInfo};

const COMPILING_THREADS: usize = 2;

pub(crate) struct Grammars {
    compiler: Arc<Compiler>,
    /// A slow grammar holds up no request that has none.
    pool: Pool,
}

impl Grammars {
    pub(crate) fn new(tokenizer: Arc<Tokenizer>, info: &ModelInfo) -> Self {
        let tokens = Tokens { tokenizer, vocab_size: info.vocab_size, end_tokens: info.end_token_ids.clone() };
        Self { compiler: Arc::new(Compiler::new(tokens)), pool: Pool::new(COMPILING_THREADS) }
    }

    /// A refusal names `field`.
    pub(crate) async fn compile(
        &self,
        constraint: &Arc<Constraint>,
        salt: &Option<Arc<str>>,
        field: Field,
    ) -> Result<Arc<dyn Grammar>, Error> {
        let (compiler, constraint, salt) = (Arc::clone(&self.compiler), Arc::clone(constraint), salt.clone());
        let refusal = move |error: GrammarError| Error::invalid(field, error.to_string());
        self.pool.run(move || compiler.compile(&constraint, salt.as_deref()).map_err(refusal)).await
    }
}

struct Tokens {
    tokenizer: Arc<Tokenizer>,
    vocab_size: usize,
    end_tokens: Vec<u32>,
}

impl Lexicon for Tokens {
    fn size(&self) -> usize {
        self.vocab_size
    }

    fn bytes(&self, token: u32) -> &[u8] {
        self.tokenizer.vocabulary().bytes(token)
    }

    fn is_control(&self, token: u32) -> bool {
        self.tokenizer.vocabulary().is_special(token) || self.end_tokens.contains(&token)
    }

    fn encode(&self, text: &str) -> Vec<u32> {
        self.tokenizer.encode(text, false).unwrap_or_default()
    }
}
