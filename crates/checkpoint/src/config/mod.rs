//! A model's shape, from `config.json` as transformers 4 or 5 writes it.

mod layer;
mod rope;

pub use self::layer::{Attention, Delta, ExpertKind, Experts, FeedForward, Layer, Mixer};
pub(crate) use self::rope::theta;
pub use self::rope::{Rope, RopeScaling};
use crate::error::Result;
use crate::family::Family;
use crate::fields::Fields;

/// Tables are sized by these before any tensor has vouched for them.
const MAX_HEAD_DIM: usize = 4096;
const MAX_LAYERS: usize = 4096;

/// A model's shape. Sizes are positive and consistent, and nothing is asked for that Russet does not implement.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The rows of the embedding table, which may outnumber the tokenizer's tokens.
    pub vocab_size: usize,
    /// The most positions that a sequence may have.
    pub context_length: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// The decoder layers; at least one.
    pub layers: Vec<Layer>,
    /// The layer of the family's MTP head, whether or not this checkpoint has its weights.
    pub head_layer: Option<Layer>,
    /// Query heads; a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The width of a head; even.
    pub head_dim: usize,
    /// The epsilon of every RMS norm.
    pub norm_epsilon: f32,
    /// Whether the publisher's norms multiply by one plus their weight. Conversions to MLX have the one added.
    pub centred_norms: bool,
    /// Whether the embedding table is also the output matrix.
    pub tied_embeddings: bool,
    /// Rotary positions.
    pub rope: Rope,
    /// How many layers, from the first on, are followed by a deeper level of images' features; fewer than all.
    pub deep_image_levels: usize,
}

impl Config {
    /// Absent keys take transformers' defaults, except the sizes that every real config states.
    pub(crate) fn parse(file: &Fields, family: &Family) -> Result<Self> {
        let defaults = &file.with_values(serde_json::from_str(family.defaults).expect("a family's defaults are JSON"));
        let fields = &file.overlaid("text_config")?.or(defaults);

        let hidden_size = fields.require("hidden_size", Fields::size)?;
        let heads = fields.require("num_attention_heads", Fields::size)?;
        let kv_heads = fields.size("num_key_value_heads")?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            return Err(fields.error("num_key_value_heads", format!("it must divide the {heads} attention heads")));
        }
        let head_dim = fields.size("head_dim")?.unwrap_or(hidden_size / heads);
        if !(2..=MAX_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(2) {
            let problem = format!("a head's width must be even and from 2 to {MAX_HEAD_DIM}, not {head_dim}");
            return Err(fields.error("head_dim", problem));
        }
        refuse_unimplemented(fields)?;

        let stated_context = fields.require("max_position_embeddings", Fields::length)?;
        let rope = Rope::parse(fields, defaults, head_dim, stated_context)?;
        let context_length = stated_context.max(rope.stretched_context().unwrap_or(0));
        let layers = layers(fields, family, context_length)?;
        // Where both levels say, transformers goes by the outer one.
        let tied_embeddings = file.get("tie_word_embeddings")?.or(fields.get("tie_word_embeddings")?);

        Ok(Self {
            vocab_size: fields.require("vocab_size", Fields::size)?,
            context_length,
            hidden_size,
            head_layer: family.head_layer.map(|layer| layer(fields)).transpose()?,
            heads,
            kv_heads,
            head_dim,
            norm_epsilon: fields.positive("rms_norm_eps")?.unwrap_or(1e-6),
            centred_norms: family.centred_norms,
            tied_embeddings: tied_embeddings.unwrap_or(false),
            rope,
            deep_image_levels: deep_image_levels(file, defaults, layers.len())?,
            layers,
        })
    }
}

fn layers(fields: &Fields, family: &Family, context_length: usize) -> Result<Vec<Layer>> {
    let count = fields.require("num_hidden_layers", |fields, key| fields.whole_number(key, MAX_LAYERS))?;
    let mut layers = (family.layers)(fields, count)?;
    for layer in &mut layers {
        if let Mixer::Attention(attention) = &mut layer.mixer {
            // A window that hides nothing would only limit where sequences can resume.
            attention.window.take_if(|window| *window >= context_length);
        }
    }
    Ok(layers)
}

/// Each of these would change the answers without any tensor's shape showing it.
fn refuse_unimplemented(fields: &Fields) -> Result<()> {
    fields.only("is_causal", true)?;
    fields.only("rope_traditional", false)?;
    if fields.get::<String>("hidden_act")?.is_some_and(|name| name != "silu" && name != "swish") {
        return Err(fields.error("hidden_act", "only \"silu\" is supported"));
    }
    if fields.has("dual_chunk_attention_config") {
        return Err(fields.error("dual_chunk_attention_config", "dual chunk attention is not supported"));
    }
    Ok(())
}

/// Only a family with a default for them has deeper levels.
fn deep_image_levels(file: &Fields, defaults: &Fields, layers: usize) -> Result<usize> {
    const KEY: &str = "deepstack_visual_indexes";
    let Some(vision) = file.object("vision_config")?.filter(|_| defaults.has(KEY)) else { return Ok(0) };
    let vision = vision.or(defaults);
    match vision.get::<Vec<usize>>(KEY)?.unwrap_or_default().len() {
        levels if levels < layers => Ok(levels),
        _ => Err(vision.error(KEY, format!("there must be fewer of them than the {layers} decoder layers"))),
    }
}
