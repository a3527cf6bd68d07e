//! Weights as they are really published: each edit of a tiny checkpoint either changes nothing or is refused by name.

mod families;
mod heads;
mod mutations;

use std::fs;
use std::path::Path;

use russet_checkpoint::{Checkpoint, Encoding, OpenOptions};
use russet_kernels_cpu::{CpuBackend, CpuOptions};
use russet_model::Model;
use russet_tests::models::{self, TINY, TINY_F16, TINY_F32, TINY_MIXED, TINY_Q4, edit_json, edit_tensors};
use russet_tests::teacher::Teacher;
use serde_json::{Value, json};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 3] =
    ["model-00001-of-00003.safetensors", "model-00002-of-00003.safetensors", "model-00003-of-00003.safetensors"];
const EMBEDDINGS: &str = "model.embed_tokens.weight";

/// Adds the tensor `name`, with the contents of `source`.
fn duplicate(file: &Path, source: &str, name: &str) {
    edit_tensors(file, |tensors| drop(tensors.insert(name.to_owned(), tensors[source].clone())));
}

fn remove(file: &Path, name: &str) {
    edit_tensors(file, |tensors| drop(tensors.remove(name).unwrap()));
}

fn edit_index(folder: &Path, edit: impl FnOnce(&mut serde_json::Map<String, Value>)) {
    edit_json(&folder.join(INDEX), |index| edit(index["weight_map"].as_object_mut().unwrap()));
}

fn backend() -> CpuBackend {
    CpuBackend::new(CpuOptions::default()).unwrap()
}

#[track_caller]
fn assert_unchanged(name: &str, edit: impl FnOnce(&Path)) {
    let copy = models::scratch_copy(name);
    edit(copy.path());
    let edited = Checkpoint::open(copy.path().to_str().unwrap(), &OpenOptions::default()).unwrap();
    let logits = |checkpoint| Teacher::new(checkpoint, backend()).logits(&[5, 300, 77, 396, 120], 5, 0);
    assert!(logits(&edited) == logits(&models::open(name)), "the logits changed");
}

#[track_caller]
fn assert_refused(name: &str, expected: &[&str], edit: impl FnOnce(&Path)) {
    let copy = models::scratch_copy(name);
    edit(copy.path());
    let error = match Checkpoint::open(copy.path().to_str().unwrap(), &OpenOptions::default()) {
        Ok(checkpoint) => Model::load(&checkpoint, &mut backend()).err().expect("it loaded").to_string(),
        Err(error) => error.to_string(),
    };
    assert!(expected.iter().all(|part| error.contains(part)), "{error}");
}

#[test]
fn tied_embeddings_load_under_either_name_or_both() {
    assert_unchanged(TINY_F16, |folder| duplicate(&folder.join(SHARDS[0]), EMBEDDINGS, "lm_head.weight"));
    assert_unchanged(TINY_F16, |folder| {
        duplicate(&folder.join(SHARDS[0]), EMBEDDINGS, "lm_head.weight");
        remove(&folder.join(SHARDS[0]), EMBEDDINGS);
    });
    assert_refused(TINY_F16, &[EMBEDDINGS, "missing"], |folder| remove(&folder.join(SHARDS[0]), EMBEDDINGS));
}

#[test]
fn an_output_matrix_of_its_own_wins_over_a_config_that_ties_it() {
    assert_unchanged(TINY, |folder| {
        edit_json(&folder.join("config.json"), |config| config["tie_word_embeddings"] = json!(true));
    });
}

#[test]
fn untied_embeddings_need_their_head() {
    assert_refused(TINY, &["`lm_head.weight` is missing"], |folder| remove(&folder.join(WEIGHTS), "lm_head.weight"));
}

#[test]
fn every_tensor_is_used_or_knowingly_skipped() {
    let add = |name| move |folder: &Path| duplicate(&folder.join(WEIGHTS), "model.norm.weight", name);
    assert_unchanged(TINY, add("model.layers.1.self_attn.rotary_emb.inv_freq"));
    let bias = "model.layers.1.self_attn.q_proj.bias";
    assert_refused(TINY, &[WEIGHTS, bias], add(bias));
    assert_refused(TINY, &["`model.layers.1.", "9 unused"], |folder| {
        edit_json(&folder.join("config.json"), |config| config["num_hidden_layers"] = json!(1));
    });
}

#[test]
fn each_tensor_is_checked_against_its_shape_and_type() {
    let config = |edit: fn(&mut Value)| move |folder: &Path| edit_json(&folder.join("config.json"), edit);
    let wider = config(|config| config["intermediate_size"] = json!(256));
    assert_refused(TINY, &[WEIGHTS, "layers.0.mlp.gate_proj.weight", "[128, 192]", "[256, 192]"], wider);
    let wrong_bits = config(|config| config["quantization"]["model.layers.0.self_attn.k_proj"]["bits"] = json!(4));
    assert_refused(TINY_MIXED, &["layers.0.self_attn.k_proj.weight", "shape"], wrong_bits);
    let wrong_group = config(|config| config["quantization"]["model.layers.0.mlp.up_proj"]["group_size"] = json!(64));
    assert_refused(TINY_MIXED, &["layers.0.mlp.up_proj.scales", "shape"], wrong_group);
    let no_scheme = config(|config| config.as_object_mut().unwrap().retain(|key, _| !key.starts_with("quantization")));
    assert_refused(TINY_Q4, &["model.embed_tokens.weight", "no `quantization`"], no_scheme);
    assert_refused(TINY_Q4, &["lm_head.weight", "U32"], |folder| remove(&folder.join(WEIGHTS), "lm_head.scales"));
    assert_refused(TINY_Q4, &["lm_head.biases", "missing"], |folder| remove(&folder.join(WEIGHTS), "lm_head.biases"));
}

#[test]
fn mixed_quantization_is_resolved_for_each_tensor() {
    let checkpoint = models::open(TINY_MIXED);
    let attention = checkpoint.loader().at("model.layers.0.self_attn");
    let scheme = |name, rows| match attention.matrix(name, rows, 192).unwrap().encoding {
        Encoding::Affine(affine) => Some((affine.bits, affine.group)),
        _ => None,
    };
    assert_eq!(
        [scheme("q_proj", 192), scheme("k_proj", 64), scheme("v_proj", 64)],
        [Some((4, 64)), Some((8, 64)), None]
    );
}

#[test]
fn a_missing_or_truncated_shard_is_named() {
    assert_refused(TINY_F16, &[SHARDS[1], "missing"], |folder| fs::remove_file(folder.join(SHARDS[1])).unwrap());
    assert_refused(TINY_F16, &[SHARDS[2], "missing"], |folder| {
        fs::remove_file(folder.join(SHARDS[2])).unwrap();
        fs::remove_file(folder.join(INDEX)).unwrap();
    });
    let whole = fs::read(models::fixture(TINY_F16).join(SHARDS[1])).unwrap();
    for length in [0, 5, 100, whole.len() - 1] {
        let cut = |folder: &Path| fs::write(folder.join(SHARDS[1]), &whole[..length]).unwrap();
        assert_refused(TINY_F16, &[SHARDS[1], "truncated"], cut);
    }
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    assert_refused(TINY, &[WEIGHTS, "git lfs pull"], |folder| fs::write(folder.join(WEIGHTS), pointer).unwrap());
}

#[test]
fn imperfect_indexes_change_nothing() {
    assert_unchanged(TINY_F16, |folder| fs::remove_file(folder.join(INDEX)).unwrap());
    assert_unchanged(TINY_F16, |folder| edit_index(folder, |index| index.retain(|_, file| file != SHARDS[1])));
    assert_unchanged(TINY_F16, |folder| edit_index(folder, |index| index[EMBEDDINGS] = json!(SHARDS[2])));
    assert_unchanged(TINY_F16, |folder| {
        edit_index(folder, |index| drop(index.insert("lm_head.weight".to_owned(), json!(SHARDS[2]))));
    });
    // A converter that copies the original's index leaves one that names shards which do not exist.
    for name in [TINY_F16, TINY_Q4] {
        let stale = json!("model-00001-of-00009.safetensors");
        assert_unchanged(name, |folder| {
            edit_index(folder, |index| index.values_mut().for_each(|file| *file = stale.clone()))
        });
    }
}

#[test]
fn shards_are_found_under_the_names_of_openai_and_qwen() {
    let openai = |index| format!("model-0000{index}-of-00002.safetensors");
    let qwen = |index| format!("model.safetensors-0000{}-of-00003.safetensors", index + 1);
    for name in [openai as fn(usize) -> String, qwen] {
        assert_unchanged(TINY_F16, |folder| {
            for (index, shard) in SHARDS.iter().enumerate() {
                fs::rename(folder.join(shard), folder.join(name(index))).unwrap();
            }
        });
    }
}

#[test]
fn of_two_tensors_with_one_name_the_index_picks() {
    let add_decoy = |folder: &Path| {
        duplicate(&folder.join(SHARDS[2]), "model.norm.weight", "model.layers.0.input_layernorm.weight");
    };
    assert_unchanged(TINY_F16, add_decoy);
    assert_refused(TINY_F16, &["input_layernorm", "is also in"], |folder| {
        add_decoy(folder);
        fs::remove_file(folder.join(INDEX)).unwrap();
    });
}

#[test]
fn unaligned_weights_change_nothing() {
    for name in [TINY_MIXED, TINY_F32] {
        assert_unchanged(name, |folder| {
            let mut bytes = fs::read(folder.join(WEIGHTS)).unwrap();
            let header = u64::from_le_bytes(*bytes.first_chunk().unwrap());
            let padding = 1 + header % 2;
            bytes.splice(..8, (header + padding).to_le_bytes().into_iter().chain((0..padding).map(|_| b' ')));
            fs::write(folder.join(WEIGHTS), bytes).unwrap();
        });
    }
}

#[test]
fn quantizing_that_would_do_nothing_is_refused() {
    let error = Model::load(&models::open_with(TINY_F32, Some(4)), &mut backend()).err().unwrap().to_string();
    assert!(error.contains("cannot quantize to 4 bits") && error.contains("multiple of 64"), "{error}");
}
