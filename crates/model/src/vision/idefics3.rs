//! The encoder of `idefics3` and `smolvlm`: SigLIP, and one matrix over each block of patches.

use russet_checkpoint::{Loader, Vision};
use russet_kernels::Encoder;

use super::blocks::{self, Layer, LayerNames, Merger, Network};
use super::embedding::Embedding;
use crate::Loaded;

const PROJECTION: &str = "modality_projection.proj";

const LAYER: LayerNames = LayerNames {
    attention_norm: "layer_norm1",
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    attention_output: "self_attn.out_proj",
    mlp_norm: "layer_norm2",
    mlp_up: "mlp.fc1",
    mlp_down: "mlp.fc2",
};

pub fn load<B: Encoder>(vision: &Vision, weights: &Loader<'_>, backend: &mut B) -> Loaded<Network<B>> {
    let tower = blocks::locate(weights, &["model.vision_model", "vision_model"], "post_layernorm");
    let connector = blocks::locate(weights, &["model.connector", "connector"], PROJECTION);
    let embedding =
        Embedding::load(vision, &tower.at("embeddings"), "patch_embedding", None, "position_embedding", backend)?;
    let layers = (0..vision.layers)
        .map(|index| Layer::load(vision, &LAYER, &tower.at("encoder.layers").at(index), backend))
        .collect::<Loaded<_>>()?;
    let projection = connector.matrix(PROJECTION, vision.output_size, Merger::<B>::width(vision))?;
    let merger = Merger {
        norm: blocks::layer_norm(vision, &tower, "post_layernorm", vision.hidden_size, backend)?,
        norms_merged: false,
        hidden: None,
        output: backend.load_matrix(&[projection])?,
    };
    Ok(Network { embedding, layers, levels: vec![(vision.layers - 1, merger)] })
}
