//! Rotary positions, as transformers 4 or 5 writes them.

use crate::error::Result;
use crate::fields::Fields;

/// How rotary frequencies are lowered for long contexts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    /// They are not.
    None,
    /// All are divided alike.
    Linear {
        /// The divisor.
        factor: f32,
    },
    /// Slow pairs are divided, fast ones kept, and those between blended by how often they turn.
    Llama3 {
        /// The divisor for slow pairs.
        factor: f32,
        /// A pair that turns fewer times than this over the original context is slow.
        low_freq_factor: f32,
        /// A pair that turns more times than this is fast. Above `low_freq_factor`.
        high_freq_factor: f32,
        /// The context length before scaling.
        original_context_length: usize,
    },
    /// Likewise, but blended by their place in the head, and with longer queries and keys.
    Yarn {
        /// The divisor for slow pairs.
        factor: f32,
        /// A pair that turns fewer times than this over the original context is slow.
        beta_slow: f32,
        /// A pair that turns more times than this is fast.
        beta_fast: f32,
        /// Whether the blend is widened to whole pairs.
        truncate: bool,
        /// The factor on queries and on keys.
        gain: f32,
        /// The context length before scaling.
        original_context_length: usize,
    },
}

/// Rotary positions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// The base of the frequencies.
    pub theta: f32,
    /// The change made to them.
    pub scaling: RopeScaling,
    /// How many of a head's elements turn; even and positive.
    pub dims: usize,
    /// How many pairs follow an image's rows, and its columns. They alternate with those that follow time.
    pub image_pairs: [usize; 2],
}

impl Rope {
    /// transformers 4 writes `rope_theta` and `rope_scaling`; 5 writes both into `rope_parameters`. `defaults` are the
    /// family's.
    pub(super) fn parse(model: &Fields, defaults: &Fields, head_dim: usize, context_length: usize) -> Result<Self> {
        let parameters = model.object("rope_parameters")?;
        let stated = model.object("rope_scaling")?.or(parameters.clone());
        let rope = stated.or(defaults.object("rope_scaling")?).unwrap_or_else(|| model.with_values(Default::default()));
        if let Some(layer_type) = rope.object_keys().next() {
            return Err(rope.error(layer_type, "RoPE that differs between layers is not supported"));
        }

        // transformers ignores these in the families that have no default for them.
        const PART: &str = "partial_rotary_factor";
        let source = if rope.has(PART) { &rope } else { model };
        if !defaults.has(PART) {
            source.only(PART, 1.0)?;
        }
        let dims = (head_dim as f64 * source.get(PART)?.unwrap_or(1.0)) as usize;
        if !(2..=head_dim).contains(&dims) || !dims.is_multiple_of(2) {
            return Err(source.error(PART, format!("an even number of a head's {head_dim} elements must turn")));
        }
        let sections = match defaults.get::<[usize; 3]>("mrope_section")? {
            Some(default) => rope.get("mrope_section")?.unwrap_or(default),
            None => [0; 3],
        };

        // Qwen has its users add `rope_scaling`, also to configs whose base is only in `rope_parameters`.
        let with_theta = [Some(&rope), parameters.as_ref()].into_iter().flatten().find(|from| from.has("rope_theta"));

        Ok(Self {
            theta: theta(with_theta.unwrap_or(model))?,
            scaling: scaling(&rope, context_length)?,
            dims,
            image_pairs: [sections[1], sections[2]],
        })
    }

    /// The context that YaRN makes room for. Qwen has its users add YaRN without raising `max_position_embeddings`.
    pub(super) fn stretched_context(&self) -> Option<usize> {
        let RopeScaling::Yarn { factor, original_context_length, .. } = self.scaling else { return None };
        Some((original_context_length as f64 * f64::from(factor)) as u32 as usize)
    }
}

/// The base of the frequencies.
pub(crate) fn theta(fields: &Fields) -> Result<f32> {
    Ok(fields.number("rope_theta", "above 1", |theta| theta > 1.0)?.unwrap_or(10_000.0))
}

fn scaling(rope: &Fields, context_length: usize) -> Result<RopeScaling> {
    let original_context_length = rope.length("original_max_position_embeddings")?.unwrap_or(context_length);
    let type_key = if rope.has("rope_type") { "rope_type" } else { "type" };
    Ok(match rope.get::<String>(type_key)?.as_deref() {
        None | Some("default") => RopeScaling::None,
        Some("linear") => RopeScaling::Linear { factor: rope.require("factor", Fields::positive)? },
        Some("llama3") => {
            let low_freq_factor = rope.require("low_freq_factor", Fields::positive)?;
            let high_freq_factor = rope.require("high_freq_factor", Fields::positive)?;
            if high_freq_factor <= low_freq_factor {
                return Err(rope.error("high_freq_factor", "it must be above `low_freq_factor`"));
            }
            let factor = rope.require("factor", Fields::positive)?;
            RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_context_length }
        }
        Some("yarn") => {
            let factor = rope.require("factor", Fields::positive)?;
            RopeScaling::Yarn {
                factor,
                beta_slow: rope.positive("beta_slow")?.unwrap_or(1.0),
                beta_fast: rope.positive("beta_fast")?.unwrap_or(32.0),
                truncate: rope.get("truncate")?.unwrap_or(true),
                gain: yarn_gain(rope, factor)?,
                original_context_length,
            }
        }
        Some(_) => return Err(rope.error(type_key, "the supported RoPE types are: default, linear, llama3, yarn")),
    })
}

fn yarn_gain(rope: &Fields, factor: f32) -> Result<f32> {
    let gain = |strength: f32| 1.0 + 0.1 * strength * factor.max(1.0).ln();
    let strength = |key| Ok(rope.number(key, "of at least 0", |value| value >= 0.0)?.filter(|&value| value > 0.0));
    let derived = match (strength("mscale")?, strength("mscale_all_dim")?) {
        (Some(turning), Some(all)) => gain(turning) / gain(all),
        _ => gain(1.0),
    };
    Ok(rope.positive("attention_factor")?.unwrap_or(derived))
}
