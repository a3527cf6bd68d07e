//! The families of models. Each says which blocks its layers are made of, and `russet-model` runs any such layers.

mod gpt_oss;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod qwen3_5;

use crate::config::{Attention, ExpertKind, Experts, FeedForward, Layer};
use crate::error::Result;
use crate::fields::Fields;

const FAMILIES: [Family; 12] = [
    llama::LLAMA,
    mistral::MISTRAL,
    qwen2::QWEN2,
    qwen3::QWEN3,
    qwen3::QWEN3_MOE,
    qwen3_5::QWEN3_5,
    qwen3_5::QWEN3_5_MOE,
    gpt_oss::GPT_OSS,
    llama::IDEFICS3,
    llama::SMOLVLM,
    qwen3::QWEN3_VL,
    qwen3_5::HEAD,
];

/// How to read the configs of one `model_type`.
#[derive(Clone, Copy)]
pub(crate) struct Family {
    /// The `model_type`.
    pub name: &'static str,
    /// A JSON object with transformers' values for keys that a config may leave out.
    pub defaults: &'static str,
    /// Describes the given number of layers.
    pub layers: fn(&Fields, usize) -> Result<Vec<Layer>>,
    /// Describes the layer of an MTP head.
    pub head_layer: Option<fn(&Fields) -> Result<Layer>>,
    pub centred_norms: bool,
}

impl Family {
    const fn new(name: &'static str, defaults: &'static str, layers: fn(&Fields, usize) -> Result<Vec<Layer>>) -> Self {
        Self { name, defaults, layers, head_layer: None, centred_norms: false }
    }

    /// The family that a `config.json` names.
    pub fn of(file: &Fields) -> Result<Self> {
        let model_type = file.get::<String>("model_type")?.unwrap_or_default();
        // transformers saves the text part of a Qwen3.5 model under a type of its own.
        let name = model_type.strip_suffix("_text").filter(|name| name.starts_with("qwen3_5")).unwrap_or(&model_type);
        let Some(family) = FAMILIES.into_iter().find(|family| family.name == name) else {
            let names: Vec<_> = FAMILIES.iter().filter(|family| !family.is_head()).map(|family| family.name).collect();
            return Err(file.error("model_type", format!("the supported architectures are: {}", names.join(", "))));
        };
        let classes: Vec<String> = file.get("architectures")?.unwrap_or_default();
        let generates = |class: &String| class.ends_with("ForCausalLM") || class.ends_with("ForConditionalGeneration");
        if !classes.is_empty() && !classes.iter().any(generates) && !family.is_head() {
            let problem = "only models that generate text (…ForCausalLM, …ForConditionalGeneration) are supported";
            return Err(file.error("architectures", problem));
        }
        Ok(family)
    }

    /// Whether its checkpoints hold an MTP head and nothing else.
    pub fn is_head(&self) -> bool {
        self.name == qwen3_5::HEAD.name
    }
}

/// For each layer, whether it is of the family's `special` type rather than full attention. `by_default` says so for a
/// config without `layer_types`.
fn special_layers(
    fields: &Fields,
    count: usize,
    special: &str,
    by_default: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    match fields.get::<Vec<String>>("layer_types")? {
        None => Ok((0..count).map(by_default).collect()),
        Some(types) if types.iter().any(|kind| kind != "full_attention" && kind != special) => {
            Err(fields.error("layer_types", format!("this architecture has \"full_attention\" and \"{special}\"")))
        }
        Some(types) if types.len() != count => {
            Err(fields.error("layer_types", format!("it must have an entry for each of the {count} layers")))
        }
        Some(types) => Ok(types.iter().map(|kind| kind == special).collect()),
    }
}

/// Each layer's window. Without `layer_types`, those that slide `by_default` have one if the config gives a size.
fn windows(fields: &Fields, count: usize, by_default: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
    let sliding =
        special_layers(fields, count, "sliding_attention", |i| fields.has("sliding_window") && by_default(i))?;
    let window = |slides: bool| slides.then(|| fields.require("sliding_window", Fields::length)).transpose();
    sliding.into_iter().map(window).collect()
}

/// Attention in which `attention_bias` governs all four projections.
fn attention(fields: &Fields) -> Result<Attention> {
    let bias = fields.flag("attention_bias")?;
    Ok(Attention { input_bias: bias, output_bias: bias, ..Attention::default() })
}

fn mlp(fields: &Fields) -> Result<FeedForward> {
    Ok(FeedForward::Mlp { width: fields.require("intermediate_size", Fields::size)?, bias: fields.flag("mlp_bias")? })
}

/// Experts whose width is under `width_key`.
fn experts(fields: &Fields, width_key: &str, kind: ExpertKind) -> Result<FeedForward> {
    let count_key = if fields.has("num_local_experts") { "num_local_experts" } else { "num_experts" };
    let count = fields.require(count_key, Fields::size)?;
    let top_k = fields.require("num_experts_per_tok", Fields::size)?;
    if top_k > count {
        return Err(fields.error("num_experts_per_tok", format!("there are only {count} experts")));
    }
    Ok(FeedForward::Experts(Experts { count, top_k, width: fields.require(width_key, Fields::size)?, kind }))
}
