//! The handle that every frontend holds.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use russet_engine::{Counters, Engine, check_tokens};
use tokio::sync::watch;

use crate::admission::{Lobby, Preparation};
use crate::grammar::Grammars;
use crate::images::{Gallery, Images};
use crate::intake::Intake;
use crate::metrics::Metrics;
use crate::shutdown::Phase;
use crate::size::Size;
use crate::text::{Encoding, Text};
use crate::{Error, Field, Generation, ModelInfo, Prompt, Request, RequestLog};

/// Everything that was loaded.
pub(crate) struct Loaded {
    pub(crate) engine: Engine,
    pub(crate) text: Text,
    pub(crate) images: Option<Images>,
    pub(crate) grammars: Grammars,
    pub(crate) info: ModelInfo,
    /// The checkpoint's sampling defaults.
    pub(crate) defaults: russet_checkpoint::Generation,
    pub(crate) timeout: Option<Duration>,
    pub(crate) intake: Intake,
    pub(crate) lobby: Lobby,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) phase: watch::Sender<Phase>,
}

impl Loaded {
    pub(crate) fn new(
        engine: Engine,
        text: Text,
        images: Option<Images>,
        info: ModelInfo,
        defaults: russet_checkpoint::Generation,
        timeout: Option<Duration>,
    ) -> Self {
        let grammars = Grammars::new(Arc::clone(&text.tokenizer), &info);
        let lobby = Lobby::new(engine.capabilities().max_requests);
        let (metrics, phase) = (Arc::new(Metrics::new(&info.name, info.context_length)), watch::Sender::default());
        Self {
            engine,
            text,
            images,
            grammars,
            info,
            defaults,
            timeout,
            intake: Intake::new(metrics.refusals.clone()),
            lobby,
            metrics,
            phase,
        }
    }

    /// For a request that holds an image in `field`.
    pub(crate) fn images(&self, field: Field) -> Result<&Images, Error> {
        let problem = "holds an image, but this model takes only text; leave it out, or serve a vision model";
        self.images.as_ref().ok_or_else(|| Error::invalid(field, problem))
    }
}

/// A loaded model. Clones share it, and it is unloaded when the last of them and of its generations is dropped.
///
/// The async methods need a tokio runtime with timers enabled.
#[derive(Clone)]
pub struct Service(pub(crate) Arc<Loaded>);

impl Service {
    /// What is being served.
    pub fn info(&self) -> &ModelInfo {
        &self.0.info
    }

    /// The engine's totals and load.
    pub fn counters(&self) -> Counters {
        self.0.engine.counters()
    }

    /// Validates and admits a request. Every refusal, and a full queue, is reported here and not in the stream.
    pub async fn generate(&self, request: Request) -> Result<Generation, Error> {
        let log = RequestLog::current();
        log.rename(request.id.as_deref());
        let (size, timeout) = (Size::of(&request.prompts).with_params(&request.params), request.timeout);
        self.admit(&log, size, timeout, |_| Ok(request)).await.inspect_err(|error| log.set_error(error))
    }

    /// The ids that [`generate`](Self::generate) would give the model, however many they are.
    pub async fn tokenize(&self, prompt: Prompt, add_special_tokens: Option<bool>) -> Result<Vec<u32>, Error> {
        let (size, encoding) = (Size::of([&prompt]), Encoding { add_special_tokens, ..Encoding::default() });
        let encode = move |loaded: &Loaded, mut gallery| Ok(loaded.encode(&prompt, &encoding, &mut gallery)?.ids);
        self.convert(size, encode, Vec::len).await
    }

    /// The text of token ids.
    pub async fn detokenize(&self, tokens: Vec<u32>, skip_special_tokens: bool) -> Result<String, Error> {
        let count = tokens.len();
        let decode = move |loaded: &Loaded, _| {
            check_tokens(Field::Tokens.name(), &tokens, loaded.info.vocab_size)?;
            Ok(loaded.text.tokenizer.vocabulary().decode(&tokens, skip_special_tokens))
        };
        self.convert(Size::of_tokens(count, Field::Tokens), decode, |_| count).await
    }

    /// The bytes that a token adds to a text; none for an id that only pads the model's vocabulary.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.0.text.tokenizer.vocabulary().bytes(id)
    }

    /// A token by itself as text, with U+FFFD for a part of a character.
    pub fn token_text(&self, id: u32) -> Cow<'_, str> {
        self.0.text.tokenizer.vocabulary().text(id)
    }

    /// A token as the tokenizer's file spells it, such as `Ġthe`.
    pub fn token_name(&self, id: u32) -> String {
        self.0.text.tokenizer.token_name(id).unwrap_or_default()
    }

    /// Serves a request of `size` that needs no engine. `tokens` counts those in its reply.
    async fn convert<T: Send + 'static>(
        &self,
        size: Size,
        work: impl FnOnce(&Loaded, Gallery) -> Result<T, Error> + Send + 'static,
        tokens: impl FnOnce(&T) -> usize,
    ) -> Result<T, Error> {
        let log = RequestLog::current();
        let conversion = self.attend(&log, None, async {
            let mut preparation = Preparation::new(self, size)?;
            let gallery = preparation.gallery().await?;
            let converted = preparation.run(|loaded| work(loaded, gallery)).await?;
            preparation.reserve(tokens(&converted)).map(|room| (converted, room))
        });
        log.conclude(conversion.await.map(|(converted, ..)| converted))
    }
}
