//! What goes into the engine.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use russet_sampling::{Grammar, InvalidParam, LogprobParams, SamplingParams, check_tokens};
use russet_scheduler::Partition;

use crate::budget::IMAGE_RATIO;
use crate::images::{layout, piece_tokens};
use crate::{Capabilities, Reasoning, RequestImage};

/// One sequence to generate or score.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// At least one token.
    pub prompt: Arc<[u32]>,
    /// The most tokens to generate; may be zero.
    pub max_tokens: usize,
    /// How tokens are chosen, and which of them end the sequence.
    pub sampling: SamplingParams,
    /// Asks for logprobs with each generated token or, when `max_tokens` is zero, for
    /// [`Event::NextLogprobs`](crate::Event::NextLogprobs).
    pub logprobs: Option<LogprobParams>,
    /// Asks for the logprobs of the prompt's own tokens.
    pub prompt_logprobs: Option<PromptLogprobParams>,
    /// The numbers of tokens after which the prompt's turns part, in order. With window or recurrent layers, state is
    /// kept at the first and the last two, for later prompts to resume from.
    pub resume_points: Vec<usize>,
    /// The images that the prompt's image tokens stand for, in order.
    pub images: Vec<RequestImage>,
    /// What the output must follow, once any reasoning has ended. Stop tokens are allowed where its text may end.
    pub grammar: Option<Arc<dyn Grammar>>,
    /// Present if the output can start with reasoning.
    pub reasoning: Option<Reasoning>,
    /// Only requests with equal salts reuse, or wait for, each other's prefixes and encoded images.
    pub cache_salt: Option<Arc<str>>,
}

/// Which of a prompt's tokens to score.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PromptLogprobParams {
    /// The index of the first token to score, at most the prompt's length. Nothing predicts token 0, so 0 acts as 1.
    /// The prefix cache supplies at most the `start - 1` tokens whose logits are not needed.
    pub start: usize,
    /// What to report beside each token.
    pub params: LogprobParams,
}

impl Request {
    /// Checks that an engine with `capabilities` can serve this. [`Engine::submit`](crate::Engine::submit) does so too.
    pub fn check(&self, capabilities: &Capabilities) -> Result<(), InvalidParam> {
        let Capabilities { vocab_size, max_sequence_tokens: limit, .. } = *capabilities;
        let (length, max_tokens) = (self.prompt.len(), self.max_tokens);
        let refuse = |field, problem| Err(InvalidParam { field, problem });
        if length == 0 {
            return refuse("prompt", "must hold at least one token".into());
        }
        if length > limit {
            return refuse("prompt", format!("has {length} tokens, but at most {limit} fit"));
        }
        if max_tokens > limit - length {
            return refuse("max_tokens", format!("is {max_tokens}, but the prompt takes {length} of {limit} tokens"));
        }
        if !self.images.is_empty() {
            self.check_images(capabilities)?;
        }
        check_tokens("prompt", &self.prompt, vocab_size)?;
        if let Some(PromptLogprobParams { start, params }) = &self.prompt_logprobs {
            if *start > length {
                return refuse("logprob_start_len", format!("is {start}, but the prompt has {length} tokens"));
            }
            check_tokens("logprob_token_ids", &params.token_ids, vocab_size)?;
        }
        if let Some(params) = &self.logprobs {
            check_tokens("logprob_token_ids", &params.token_ids, vocab_size)?;
        }
        if let Some(Reasoning { start, end, then, .. }) = &self.reasoning {
            check_tokens("reasoning", &[start, &[*end][..], then].concat(), vocab_size)?;
        }
        self.sampling.check(vocab_size)
    }

    /// The hash has a secret key and is never shown, so nobody can look for a salt that meets another's.
    pub(crate) fn partition(&self) -> Partition {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        KEY.hash_one(&self.cache_salt)
    }

    fn check_images(&self, capabilities: &Capabilities) -> Result<(), InvalidParam> {
        let refuse = |problem| Err(InvalidParam { field: "images", problem });
        let Capabilities { vision: Some(vision), planner: Some(planner), .. } = capabilities else {
            return refuse("cannot be used: this model takes only text".into());
        };
        let placed = layout(vision, &self.prompt, &self.images);
        placed.map_err(|error| InvalidParam { field: "prompt", problem: error.to_string() })?;
        for image in &self.images {
            let bytes = planner.plan(image.grid, piece_tokens(capabilities.image_step_tokens)).peak_bytes;
            if bytes > capabilities.image_bytes {
                let (tokens, least) = (image.grid.tokens(), (bytes * IMAGE_RATIO).div_ceil(1 << 20));
                return refuse(format!(
                    "holds an image of {tokens} tokens, and there is too little memory to encode it; send a smaller \
                     one, or raise the server's `cache_memory_mb` to {least}"
                ));
            }
        }
        Ok(())
    }
}
