//! A hub id or a folder, as a normalised config and named weights.
//!
//! Start at [`Checkpoint::open`]. `cargo run -p russet-checkpoint --example inspect -- MODEL` shows it at work.

mod config;
mod error;
mod family;
mod fields;
mod generation;
mod head;
#[cfg(feature = "hub")]
mod hub;
mod layout;
mod loader;
mod parts;
mod quantize;
mod rows;
mod scheme;
mod source;
mod tensors;
mod vision;
mod weight;
mod weights;
mod widen;

use std::path::{Path, PathBuf};

pub use config::{Attention, Config, Delta, ExpertKind, Experts, FeedForward, Layer, Mixer, Rope, RopeScaling};
pub use error::{Error, Result};
pub use generation::Generation;
pub use head::{Draft, Head};
#[cfg(feature = "hub")]
pub use hub::http_agent_config;
pub use loader::Loader;
pub use vision::{Design, Filter, Grid, Image, Pixels, Tiled, Vision, Whole};
pub use weight::{Affine, Dtype, Encoding, Floats, Mxfp4, Weight};

use crate::family::Family;
use crate::fields::Fields;
use crate::scheme::Schemes;
use crate::weights::Weights;

/// How to open a checkpoint.
#[derive(Clone, Debug, Default)]
pub struct OpenOptions {
    /// Never use the network. `HF_HUB_OFFLINE=1` does the same.
    pub offline: bool,
    /// Quantize matrices to 4 or 8 bits as they are loaded.
    pub quantize: Option<usize>,
    /// Draw a bar for each download, if standard error is a terminal.
    pub progress: bool,
    /// Refuse to download weights that are sure to need more than this many bytes of memory.
    pub memory_bytes: Option<usize>,
}

/// A model's files, with their configs and headers read and checked. Weights are read when a [`Loader`] asks for them.
#[derive(Debug)]
pub struct Checkpoint {
    config: Config,
    generation: Generation,
    vision: Option<Box<Vision>>,
    weights: Weights,
}

impl Checkpoint {
    /// Opens a folder, or a hub id such as `HuggingFaceTB/SmolLM2-135M-Instruct`, which is downloaded unless it is in
    /// the hub cache. A model that cannot be run is refused before its weights are downloaded.
    pub fn open(model: &str, options: &OpenOptions) -> Result<Self> {
        Self::read(source::locate(model, options, true, |folder| describe(folder, options).map(drop))?, options)
    }

    fn read(folder: PathBuf, options: &OpenOptions) -> Result<Self> {
        let (mut config, generation, schemes, vision) = describe(&folder, options)?;
        let tensors = tensors::open(&folder)?;
        config.tied_embeddings = config.tied_embeddings && !parts::has_own_output(&tensors)?;
        let vision = vision.filter(|_| tensors.keys().any(|name| parts::is_in_tower(name))).map(Box::new);
        let weights = Weights { origin: folder, tensors, schemes: Some(schemes), quantize: options.quantize };
        Ok(Self { config, generation, vision, weights })
    }

    /// The folder that holds the files, including the tokenizer's.
    pub fn folder(&self) -> &Path {
        &self.weights.origin
    }

    /// The model's shape.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The sampling defaults and end tokens.
    pub fn generation(&self) -> &Generation {
        &self.generation
    }

    /// The image encoder, if the model has one and was saved with its weights and its image processor.
    pub fn vision(&self) -> Option<&Vision> {
        self.vision.as_deref()
    }

    /// Starts loading the decoder. The tensors of a vision tower or an MTP head need not be used.
    pub fn loader(&self) -> Loader<'_> {
        Loader::new(&self.weights, String::new(), |name| !parts::is_in_tower(name) && !parts::is_in_head(name))
    }

    /// Starts loading the vision tower, which is never quantized while loading. Only its tensors need be used.
    pub fn vision_loader(&self) -> Loader<'_> {
        Loader::new(&self.weights, String::new(), parts::is_in_tower).as_stored()
    }

    /// The prefix of the decoder's embeddings, layers and final norm, such as `model`.
    pub fn decoder_prefix(&self) -> &'static str {
        parts::decoder(&self.weights.tensors)
    }

    /// The name of the output matrix, such as `lm_head`, whether or not it is stored.
    pub fn output_name(&self) -> &'static str {
        parts::output(&self.weights.tensors)
    }

    /// What is still to be added to the weights of the decoder's norms.
    pub fn norm_offset(&self) -> f32 {
        f32::from(self.config.centred_norms && !parts::is_converted(&self.weights.tensors))
    }

    /// About the bytes that the weights take once loaded, without any MTP head. A backend with `widened` codes keeps
    /// those of 2 and 3 bits in 4, and those of 5 and 6 in 8.
    pub fn weight_bytes(&self, widened: bool) -> usize {
        let tied = self.config.tied_embeddings && self.loader().at(self.decoder_prefix()).has("embed_tokens");
        let output = [self.output_name()];
        self.weights.loaded_bytes(widened, |name| !(parts::is_in_head(name) || tied && parts::is_under(&output, name)))
    }
}

/// Reads all that is known without the weights.
fn describe(folder: &Path, options: &OpenOptions) -> Result<(Config, Generation, Schemes, Option<Vision>)> {
    let fields = Fields::read(&folder.join(layout::CONFIG))?;
    let family = Family::of(&fields)?;
    if family.is_head() {
        return Err(fields.error("model_type", "this is only an MTP head; give it as --draft-model, beside its model"));
    }
    let config = Config::parse(&fields, &family)?;
    let schemes = Schemes::parse(&fields)?;
    if let Some(bits) = options.quantize {
        schemes.check_target(bits)?;
    }
    let generation = Fields::read_if_present(&folder.join(layout::GENERATION_CONFIG))?;
    let generation = Generation::parse(&fields, generation.as_ref(), config.vocab_size)?;
    let vision = Vision::read(folder, &fields, &config)?;
    Ok((config, generation, schemes, vision))
}
