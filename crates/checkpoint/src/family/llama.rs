//! Llama 1 to 3 and SmolLM, also as the text part of Idefics3 and SmolVLM: full attention and SwiGLU.

use super::{Family, attention, mlp};
use crate::config::{Layer, Mixer};
use crate::error::Result;
use crate::fields::Fields;

pub(super) const LLAMA: Family = Family::new("llama", r#"{"max_position_embeddings": 2048}"#, layers);
pub(super) const IDEFICS3: Family = Family { name: "idefics3", ..LLAMA };
pub(super) const SMOLVLM: Family = Family { name: "smolvlm", ..LLAMA };

fn layers(fields: &Fields, count: usize) -> Result<Vec<Layer>> {
    // transformers ignores these keys in a Llama, and mlx-lm obeys them.
    let context_length = fields.require("max_position_embeddings", Fields::length)?;
    if fields.length("sliding_window")?.is_some_and(|window| window < context_length) {
        return Err(fields.error("sliding_window", "this architecture has only full attention"));
    }
    if fields.get::<Vec<String>>("layer_types")?.iter().flatten().any(|kind| kind != "full_attention") {
        return Err(fields.error("layer_types", "this architecture has only \"full_attention\""));
    }
    Ok(vec![Layer { mixer: Mixer::Attention(attention(fields)?), feed_forward: mlp(fields)? }; count])
}
