//! Where a checkpoint keeps its decoder, its MTP head and its vision tower, which differs between converters.

use crate::error::Result;
use crate::tensors::Tensors;

/// The prefixes of a decoder's tensors: transformers' for text and for vision models, then those of MLX.
const DECODERS: [&str; 5] =
    ["model", "model.language_model", "model.text_model", "language_model.model", "language_model"];

/// The prefixes of a vision tower's tensors.
const TOWERS: [&str; 7] = [
    "model.vision_model",
    "model.connector",
    "model.visual",
    "model.language_model.visual",
    "vision_model",
    "connector",
    "vision_tower",
];

/// The names of the output matrix in transformers and in MLX's vision models.
const OUTPUTS: [&str; 2] = ["lm_head", "language_model.lm_head"];

/// The prefix of the embeddings, the layers and the final norm.
pub(crate) fn decoder(tensors: &Tensors) -> &'static str {
    let holds = |prefix: &&str| tensors.contains_key(&format!("{prefix}.layers.0.input_layernorm.weight"));
    DECODERS.into_iter().find(holds).unwrap_or(DECODERS[0])
}

/// The name of the output matrix, whether or not it is there.
pub(crate) fn output(tensors: &Tensors) -> &'static str {
    let stored = OUTPUTS.into_iter().find(|name| tensors.contains_key(&format!("{name}.weight")));
    stored.unwrap_or(OUTPUTS[usize::from(decoder(tensors).starts_with("language_model"))])
}

/// Whether an output matrix is stored that is no copy of the embeddings. Fine-tuning can leave one under a config that
/// still ties them, and transformers then uses it.
pub(crate) fn has_own_output(tensors: &Tensors) -> Result<bool> {
    let names = [format!("{}.weight", output(tensors)), format!("{}.embed_tokens.weight", decoder(tensors))];
    match names.map(|name| tensors.get(&name)) {
        [Some(output), Some(embeddings)] => output.differs_in_values(embeddings),
        _ => Ok(false),
    }
}

/// The prefix of an MTP head with its dot, such as `mtp.`; empty in some files that hold nothing else.
pub(crate) fn head(tensors: &Tensors) -> Option<&str> {
    tensors.keys().find_map(|name| name.strip_suffix("pre_fc_norm_hidden.weight"))
}

/// Whether a tensor that is stored beside a decoder belongs to an MTP head.
pub(crate) fn is_in_head(name: &str) -> bool {
    name.split('.').any(|part| part == "mtp")
}

pub(crate) fn is_in_tower(name: &str) -> bool {
    is_under(&TOWERS, name)
}

/// Whether a decoder with centred norms has been converted to MLX, which also turns its convolutions. Having a head says
/// nothing about it.
pub(crate) fn is_converted(tensors: &Tensors) -> bool {
    match tensors.iter().find(|(name, _)| name.ends_with(".conv1d.weight")) {
        Some((_, convolution)) => convolution.shape().last() == Some(&1),
        None => decoder(tensors).starts_with("language_model"),
    }
}

/// Whether the tensor `name` is under one of `prefixes`.
pub(crate) fn is_under(prefixes: &[&str], name: &str) -> bool {
    prefixes.iter().any(|prefix| name.strip_prefix(prefix).is_some_and(|rest| rest.starts_with('.')))
}
