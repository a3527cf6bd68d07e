//! From settings to a loaded model.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use russet_chat::{ReasoningFormat, Tokenizer, ToolFormat};
use russet_checkpoint::{Checkpoint, Draft, OpenOptions};
use russet_config::Settings;
use russet_engine::{Engine, EngineOptions, Models, Mtp, Speculation};
use russet_kernels::Encoder;
use russet_kernels_cpu::{CpuBackend, CpuOptions, Isa};

use crate::images::Images;
use crate::service::Loaded;
use crate::text::Text;
use crate::{ModelInfo, Service};

/// Why the service did not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The settings choose MLX, and the program was built without it.
    #[error("this build has no MLX backend, which is for Macs with Apple Silicon; set `backend` to cpu")]
    NoMlx,
    /// The settings choose an instruction set that the processor lacks.
    #[error("this processor lacks the instruction set {0}; set `isa` to auto")]
    NoIsa(String),
    /// The settings allow image URLs that nothing would fetch.
    #[error("`allowed_media_domains` is set, but this model takes only text; remove it")]
    NoImages,
    /// The checkpoint cannot be fetched or read.
    #[error(transparent)]
    Checkpoint(#[from] russet_checkpoint::Error),
    /// The tokenizer cannot be read.
    #[error(transparent)]
    Tokenizer(#[from] russet_chat::LoadError),
    /// One parser is Harmony's, and the other is another format's.
    #[error("harmony frames a whole reply; set both `tool_call_parser` and `reasoning_parser` to it, or neither")]
    MixedParsers,
    /// The draft model's ids mean other text than the model's.
    #[error(
        "`draft_model` has another tokenizer than `model`: token {id} is {draft:?} in it and {model:?} in the model; \
         choose a smaller model of the same family"
    )]
    OtherTokenizer {
        /// The first id that differs.
        id: u32,
        /// Its text for the draft model.
        draft: String,
        /// Its text for the model.
        model: String,
    },
    /// The draft model cannot be fetched or read.
    #[error("`draft_model`: {0}")]
    Draft(russet_checkpoint::Error),
    /// The backend or the model did not load.
    #[error(transparent)]
    Engine(#[from] russet_engine::StartError),
}

impl Service {
    /// Fetches and loads the model, and blocks until it is ready to serve. It needs no async runtime.
    pub fn start(settings: &Settings) -> Result<Self, StartError> {
        if settings.backend.is_mlx() { start_on_mlx(settings) } else { start_on_cpu(settings) }
    }

    /// The same on a backend of the caller's, which `make_backend` makes on the engine's thread. It takes the place of
    /// the settings that choose and tune a backend.
    pub fn start_on<B: Encoder>(
        settings: &Settings,
        make_backend: impl FnOnce() -> russet_kernels::Result<B> + Send + 'static,
    ) -> Result<Self, StartError> {
        let options = OpenOptions {
            offline: settings.offline,
            quantize: settings.quantize.map(usize::from),
            progress: true,
            memory_bytes: Some(russet_engine::host_memory_bytes()),
        };
        let checkpoint = Checkpoint::open(&settings.model, &options)?;
        if checkpoint.vision().is_none() && !settings.allowed_media_domains.is_empty() {
            return Err(StartError::NoImages);
        }
        let draft = settings.draft_model.as_ref().map(|name| Draft::open(name, &options));
        let draft = draft.transpose().map_err(StartError::Draft)?;
        let draft_folder = match &draft {
            Some(Draft::Model(draft)) => Some(draft.folder().to_owned()),
            _ => None,
        };
        let (folder, defaults) = (checkpoint.folder().to_owned(), checkpoint.generation().clone());
        let (engine, text) = std::thread::scope(|scope| {
            let engine =
                scope.spawn(|| Engine::spawn(make_backend, Models { checkpoint, draft }, engine_options(settings)));
            let text = load_text(&folder, draft_folder.as_deref(), settings);
            (engine.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), text)
        });
        let (engine, text) = (engine?, text?);
        let vision = engine.capabilities().vision.clone();
        let images = vision.map(|vision| Images::new(vision, settings.allowed_media_domains.clone()));
        let info = describe(settings, &engine, &text, images.as_ref(), &defaults.end_tokens);
        Ok(Self(Arc::new(Loaded::new(engine, text, images, info, defaults, settings.request_timeout()))))
    }
}

/// The model's tokenizer and template. A draft model must have the same tokens.
fn load_text(folder: &Path, draft_folder: Option<&Path>, settings: &Settings) -> Result<Text, StartError> {
    let text = Text::load(folder, settings)?;
    if let Some(draft) = draft_folder.map(Tokenizer::load).transpose()? {
        let (draft, model) = (draft.vocabulary(), text.tokenizer.vocabulary());
        if let Some(id) = model.first_difference(draft) {
            return Err(StartError::OtherTokenizer { id, draft: draft.text(id).into(), model: model.text(id).into() });
        }
    }
    Ok(text)
}

/// The CPU backend's share of the settings.
pub fn cpu_options(settings: &Settings) -> CpuOptions {
    let isa = match settings.isa {
        russet_config::Isa::Auto => None,
        russet_config::Isa::Avx512 => Some(Isa::Avx512),
        russet_config::Isa::Avx2 => Some(Isa::Avx2),
        russet_config::Isa::Neon => Some(Isa::Neon),
        russet_config::Isa::Portable => Some(Isa::Portable),
    };
    CpuOptions { threads: settings.threads, isa }
}

fn start_on_cpu(settings: &Settings) -> Result<Service, StartError> {
    let options = cpu_options(settings);
    // Before the checkpoint, which may be a long download.
    if options.isa.is_some_and(|isa| !Isa::available().contains(&isa)) {
        return Err(StartError::NoIsa(format!("{:?}", settings.isa).to_lowercase()));
    }
    Service::start_on(settings, move || CpuBackend::new(options))
}

#[cfg(any(feature = "mlx", all(target_os = "macos", target_arch = "aarch64")))]
fn start_on_mlx(settings: &Settings) -> Result<Service, StartError> {
    use russet_kernels_mlx::{MlxBackend, MlxOptions};
    let options = MlxOptions { wired_limit_bytes: settings.mlx_wired_limit_bytes(), ..MlxOptions::default() };
    Service::start_on(settings, move || MlxBackend::new(options))
}

#[cfg(not(any(feature = "mlx", all(target_os = "macos", target_arch = "aarch64"))))]
fn start_on_mlx(_: &Settings) -> Result<Service, StartError> {
    Err(StartError::NoMlx)
}

fn engine_options(settings: &Settings) -> EngineOptions {
    EngineOptions {
        max_sequences: settings.max_num_seqs,
        max_queued: settings.max_queued_seqs.get(),
        step_tokens: settings.prefill_step_size,
        cache_bytes: settings.cache_memory_bytes().and_then(NonZeroUsize::new),
        prefix_cache: !settings.disable_prefix_cache,
        image_step_tokens: settings.mllm_prefill_step_size,
        speculation: speculation(settings),
    }
}

fn speculation(settings: &Settings) -> Speculation {
    let auto = Speculation::default();
    match settings.speculation {
        russet_config::Speculation::Off => Speculation::OFF,
        russet_config::Speculation::Auto => Speculation {
            mtp: if settings.enable_mtp { Mtp::Required } else { Mtp::Auto },
            max_drafts: settings.mtp_num_draft_tokens.map_or(auto.max_drafts, NonZeroUsize::get),
            ..auto
        },
    }
}

fn describe(
    settings: &Settings,
    engine: &Engine,
    text: &Text,
    images: Option<&Images>,
    configured_end_tokens: &[u32],
) -> ModelInfo {
    let capabilities = engine.capabilities();
    let mut end_token_ids =
        text.formats.end_tokens(configured_end_tokens.iter().copied().chain(text.tokenizer.end_token()));
    // The model cannot generate an id that it does not have.
    end_token_ids.retain(|&id| (id as usize) < capabilities.vocab_size);
    end_token_ids.sort_unstable();
    end_token_ids.dedup();
    let named = |name| text.tokenizer.named_token(name).map(str::to_owned);
    ModelInfo {
        name: settings.model_name().to_owned(),
        source: settings.model.clone(),
        backend: capabilities.backend.clone(),
        context_length: capabilities.max_sequence_tokens,
        default_max_tokens: settings.max_tokens.map(NonZeroUsize::get),
        vocab_size: capabilities.vocab_size,
        end_token_ids,
        bos_token: named("bos_token"),
        eos_token: named("eos_token"),
        pad_token: named("pad_token"),
        chat_template: text.template.as_ref().ok().map(|template| template.source().to_owned()),
        tool_call_parser: text.formats.tools().map(ToolFormat::name),
        reasoning_parser: text.formats.reasoning().map(ReasoningFormat::name),
        image_placeholder: images.map(|images| images.placeholder().to_owned()),
        drafters: capabilities.drafters.iter().map(ToString::to_string).collect(),
    }
}
