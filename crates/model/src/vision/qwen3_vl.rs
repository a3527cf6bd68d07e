//! The encoder of `qwen3_vl`, and of `qwen3_5`, which is the same without deep-stack levels.

use russet_checkpoint::{Grid, Loader, Vision, Whole};
use russet_kernels::Encoder;

use super::blocks::{self, Layer, LayerNames, Merger, Network};
use super::embedding::Embedding;
use crate::Loaded;

const LAYER: LayerNames = LayerNames {
    attention_norm: "norm1",
    qkv: &["attn.qkv"],
    attention_output: "attn.proj",
    mlp_norm: "norm2",
    mlp_up: "mlp.linear_fc1",
    mlp_down: "mlp.linear_fc2",
};

pub fn load<B: Encoder>(vision: &Vision, whole: &Whole, weights: &Loader<'_>, backend: &mut B) -> Loaded<Network<B>> {
    let tower = blocks::locate(weights, &["model.visual", "model.language_model.visual", "vision_tower"], "pos_embed");
    let frames = Some(whole.temporal_patch_size);
    let embedding = Embedding::load(vision, &tower, "patch_embed.proj", frames, "pos_embed", backend)?;
    let layers = (0..vision.layers)
        .map(|index| Layer::load(vision, &LAYER, &tower.at("blocks").at(index), backend))
        .collect::<Loaded<_>>()?;
    let mut levels = vec![(vision.layers - 1, merger(vision, &tower.at("merger"), false, backend)?)];
    for (index, &layer) in whole.deep_stack.iter().enumerate() {
        levels.push((layer, merger(vision, &tower.at("deepstack_merger_list").at(index), true, backend)?));
    }
    Ok(Network { embedding, layers, levels })
}

fn merger<B: Encoder>(vision: &Vision, weights: &Loader<'_>, norms_merged: bool, backend: &mut B) -> Loaded<Merger<B>> {
    let width = Merger::<B>::width(vision);
    let norm_width = if norms_merged { width } else { vision.hidden_size };
    Ok(Merger {
        norm: blocks::layer_norm(vision, weights, "norm", norm_width, backend)?,
        norms_merged,
        hidden: Some(blocks::linear(weights, "linear_fc1", width, width, backend)?),
        output: blocks::linear(weights, "linear_fc2", vision.output_size, width, backend)?,
    })
}

/// `[patches, head_dim / 2]` radians: half of a head's pairs turn with the patch's row, and half with its column.
pub fn angles(vision: &Vision, whole: &Whole, grid: Grid) -> Vec<f32> {
    let pairs = vision.hidden_size / vision.heads / 4;
    let frequencies: Vec<_> =
        (0..pairs).map(|pair| whole.rope_theta.powf(pair as f32 / pairs as f32).recip()).collect();
    let places = (0..grid.frame_tokens() * vision.merge.pow(2)).map(|patch| grid.patch_place(patch, vision.merge));
    let positions = places.flat_map(|(row, column)| [row as f32, column as f32]);
    positions.flat_map(|position| frequencies.iter().map(move |frequency| position * frequency)).collect()
}
