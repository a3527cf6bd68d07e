//! Constraints to grammars, for one model.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::earley::SlicedBiasComputer;
use llguidance::toktrie::{InferenceCapabilities, TokEnv};
use russet_sampling::Grammar;

use crate::lexicon::Environment;
use crate::matcher::{Compiled, cause};
use crate::{Constraint, GrammarError, Lexicon};

/// How many compiled grammars are kept.
const CACHE_ENTRIES: usize = 32;
/// llguidance recurses once for each rule in a chain of rules, however long. Only what it uses is ever resident.
const STACK_BYTES: usize = 512 << 20;
/// Groups of tokens that a mask takes whole, without visiting each, where a pattern repeats a class that covers one.
/// llguidance's own groups serve only strings of any characters.
const WORD_SLICES: [&str; 2] = ["[a-z]{1,20}", "[A-Za-z ]{1,20}"];

/// Compiles constraints, and remembers the latest.
pub struct Compiler {
    lexicon: Arc<dyn Lexicon>,
    /// Holds the trie of all tokens, so it is built only once a constraint is used.
    factory: OnceLock<Result<ParserFactory, String>>,
    cache: Mutex<Cache>,
}

/// By Lark text and salt; the last used is first.
type Cache = VecDeque<((String, Option<String>), Arc<dyn Grammar>)>;

impl Compiler {
    /// Does no work yet.
    pub fn new(lexicon: impl Lexicon) -> Self {
        Self { lexicon: Arc::new(lexicon), factory: OnceLock::new(), cache: Mutex::default() }
    }

    /// Blocks until `constraint` is compiled and the first mask is known. Only calls with the same `salt` share work.
    pub fn compile(&self, constraint: &Constraint, salt: Option<&str>) -> Result<Arc<dyn Grammar>, GrammarError> {
        let own = (constraint.lark()?, salt.map(str::to_owned));
        let cached = self.cache().iter().find(|(key, _)| *key == own).map(|(_, grammar)| Arc::clone(grammar));
        let grammar = match cached {
            Some(grammar) => grammar,
            None => self.build_on_large_stack(&own.0).map_err(|cause| explain(constraint, &cause))?,
        };
        let mut cache = self.cache();
        cache.retain(|(key, _)| *key != own);
        cache.push_front((own, Arc::clone(&grammar)));
        cache.truncate(CACHE_ENTRIES);
        Ok(grammar)
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn build_on_large_stack(&self, lark: &str) -> Result<Arc<dyn Grammar>, String> {
        let builder = std::thread::Builder::new().name("russet-compile".into()).stack_size(STACK_BYTES);
        std::thread::scope(|scope| {
            let thread = builder.spawn_scoped(scope, || self.build(lark)).map_err(cause)?;
            thread.join().map_err(|_| "the compiler panicked")?
        })
    }

    fn build(&self, lark: &str) -> Result<Arc<dyn Grammar>, String> {
        let factory = self.factory.get_or_init(|| {
            let environment: TokEnv = Arc::new(Environment::new(Arc::clone(&self.lexicon)));
            let slices = [SlicedBiasComputer::json_slices(), WORD_SLICES.map(String::from).into()].concat();
            let mut factory =
                ParserFactory::new(&environment, InferenceCapabilities::default(), &slices).map_err(cause)?;
            factory.quiet().limits_mut().verbose_errors = false;
            Ok(factory)
        });
        let parser = factory.as_ref()?.create_parser(TopLevelGrammar::from_lark(lark.into())).map_err(cause)?;
        let compiled = Compiled::new(parser)?;
        if compiled.first().allowed.tokens().next().is_none() {
            return Err("it allows only the empty text".into());
        }
        Ok(Arc::new(compiled))
    }
}

/// Leaves out the line and column, unless the client wrote the Lark.
fn explain(constraint: &Constraint, cause: &str) -> GrammarError {
    let is_own = matches!(constraint, Constraint::Grammar(source) if !crate::gbnf::is_gbnf(source));
    let located = cause.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).filter(|_| !is_own);
    GrammarError(format!("cannot be enforced: {}", located.map_or(cause, |(_, cause)| cause)))
}
