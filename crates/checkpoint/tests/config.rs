//! Configs as they are really published, and the ones that must be refused.

use std::fs;

use russet_checkpoint::{
    Attention, Checkpoint, Config, Delta, ExpertKind, Experts, FeedForward, Generation, Layer, Mixer, OpenOptions,
    Rope, RopeScaling,
};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A safetensors file without tensors.
const NO_WEIGHTS: &[u8] = b"\x02\0\0\0\0\0\0\0{}";

/// The least that a config may say, with `changes`.
fn llama(changes: Value) -> Value {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 100, "hidden_size": 48, "intermediate_size": 80,
        "num_hidden_layers": 2, "num_attention_heads": 6,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn open_files(files: &[(&str, String)], quantize: Option<usize>) -> Result<Checkpoint, String> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("model.safetensors"), NO_WEIGHTS).unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let options = OpenOptions { quantize, ..OpenOptions::default() };
    Checkpoint::open(folder.path().to_str().unwrap(), &options).map_err(|error| error.to_string())
}

fn open(config: &Value) -> Result<Checkpoint, String> {
    open_files(&[("config.json", config.to_string())], None)
}

fn generation(config: Value, generation: Value) -> Result<Generation, String> {
    let files = [("config.json", llama(config).to_string()), ("generation_config.json", generation.to_string())];
    open_files(&files, None).map(|checkpoint| checkpoint.generation().clone())
}

#[test]
fn absent_and_null_keys_take_the_defaults_of_transformers() {
    let feed_forward = FeedForward::Mlp { width: 80, bias: false };
    let expected = Config {
        vocab_size: 100,
        context_length: 2048,
        hidden_size: 48,
        layers: vec![Layer { mixer: Mixer::Attention(Attention::default()), feed_forward }; 2],
        head_layer: None,
        heads: 6,
        kv_heads: 6,
        head_dim: 8,
        norm_epsilon: 1e-6,
        centred_norms: false,
        tied_embeddings: false,
        rope: Rope { theta: 10_000.0, scaling: RopeScaling::None, dims: 8, image_pairs: [0, 0] },
        deep_image_levels: 0,
    };
    let nulls = json!({"head_dim": null, "num_key_value_heads": null, "rope_scaling": null, "sliding_window": null});
    for changes in [json!({}), nulls] {
        assert_eq!(open(&llama(changes)).unwrap().config(), &expected);
    }
    let nested = json!({"model_type": "llama", "hidden_size": 7, "text_config": llama(json!({}))});
    assert_eq!(open(&nested).unwrap().config(), &expected);
    let saved_on_windows = format!("\u{feff}{:#}", llama(json!({}))).replace('\n', "\r\n");
    assert_eq!(open_files(&[("config.json", saved_on_windows)], None).unwrap().config(), &expected);
}

#[test]
fn rope_is_read_as_transformers_4_and_5_write_it() {
    let llama3 = |type_key: &str| {
        json!({
            type_key: "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        })
    };
    let mut with_theta = llama3("rope_type");
    with_theta["rope_theta"] = json!(500_000.0);
    let scaled = RopeScaling::Llama3 {
        factor: 32.0,
        low_freq_factor: 1.0,
        high_freq_factor: 4.0,
        original_context_length: 8192,
    };
    let linear = RopeScaling::Linear { factor: 2.0 };
    for (changes, scaling) in [
        (json!({"rope_theta": 500_000, "rope_scaling": llama3("rope_type")}), scaled),
        (json!({"rope_theta": 500_000, "rope_scaling": llama3("type")}), scaled),
        (json!({"rope_parameters": with_theta}), scaled),
        (json!({"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2}}), linear),
        (json!({"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": {"type": "linear", "factor": 2}}), linear),
        (
            json!({"rope_scaling": null, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
            RopeScaling::None,
        ),
    ] {
        assert_eq!(
            open(&llama(changes)).unwrap().config().rope,
            Rope { theta: 500_000.0, scaling, dims: 8, image_pairs: [0, 0] }
        );
    }
}

fn windows(changes: Value) -> Vec<Option<usize>> {
    let window = |layer: &Layer| if let Mixer::Attention(attention) = layer.mixer { attention.window } else { None };
    open(&llama(changes)).unwrap().config().layers.iter().map(window).collect()
}

#[test]
fn windows_follow_each_familys_rules() {
    let mistral = |window: Value| json!({"model_type": "mistral", "num_key_value_heads": 2, "sliding_window": window});
    assert_eq!(windows(json!({"model_type": "mistral", "num_key_value_heads": 2})), [Some(4096); 2]);
    assert_eq!(windows(mistral(json!(null))), [None; 2]);
    assert_eq!(windows(mistral(json!(131_072))), [None; 2]);
    let qwen = |name, used| json!({"model_type": name, "use_sliding_window": used, "max_window_layers": 1});
    assert_eq!(windows(qwen("qwen2", false)), [None; 2]);
    assert_eq!(windows(qwen("qwen3", true)), [None, Some(4096)]);
}

#[test]
fn yarn_stretches_the_context() {
    let yarn = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768.0});
    let checkpoint = open(&llama(json!({"model_type": "qwen2", "rope_scaling": yarn}))).unwrap();
    assert_eq!(checkpoint.config().context_length, 131_072);
}

#[test]
fn gpt_oss_takes_the_defaults_of_transformers() {
    let changes = json!({"model_type": "gpt_oss", "num_attention_heads": 64, "num_local_experts": 32});
    assert_eq!(windows(changes.clone()), [Some(128), None]);
    let config = open(&llama(changes)).unwrap().config().clone();
    let kind = ExpertKind::GptOss { alpha: 1.702, limit: 7.0 };
    assert_eq!(config.layers[1].feed_forward, FeedForward::Experts(Experts { count: 32, top_k: 4, width: 80, kind }));
    let RopeScaling::Yarn { gain, truncate: false, .. } = config.rope.scaling else { panic!("{config:?}") };
    assert!((gain - 1.346_573_6).abs() < 1e-6 && config.rope.theta == 150_000.0, "{config:?}");
}

#[test]
fn qwen3_5_is_read_nested_or_by_itself() {
    let text = llama(json!({"model_type": "qwen3_5_text", "num_hidden_layers": 8, "tie_word_embeddings": true}));
    let config = open(&text).unwrap().config().clone();
    assert_eq!(open(&json!({"model_type": "qwen3_5", "text_config": text})).unwrap().config(), &config);
    let delta = Mixer::Delta(Delta { key_heads: 16, value_heads: 32, key_dim: 128, value_dim: 128, taps: 4 });
    let attending = (0..8).filter(|&index| config.layers[index].mixer != delta);
    assert_eq!(attending.collect::<Vec<_>>(), [3, 7]);
    assert_eq!((config.rope.dims, config.rope.image_pairs, config.head_layer), (64, [11, 10], Some(config.layers[3])));

    let untied = json!({"model_type": "qwen3_5", "tie_word_embeddings": false, "text_config": text});
    assert!(!open(&untied).unwrap().config().tied_embeddings);
}

#[test]
fn what_cannot_be_run_is_refused_by_name() {
    let one_layer = |scheme: Value| json!({"quantization": {"bits": 4, "group_size": 64, "lm_head": scheme}});
    for (changes, expected) in [
        (json!({"model_type": "mamba"}), r#"`model_type` is "mamba""#),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "LlamaForSequenceClassification"),
        (json!({"model_type": "gemma3"}), "llama, mistral, qwen2, qwen3, qwen3_moe, qwen3_5, qwen3_5_moe, gpt_oss"),
        (json!({"model_type": "qwen3_5_mtp"}), "--draft-model"),
        (json!({"model_type": "qwen2", "layer_types": ["full_attention"]}), "each of the 2 layers"),
        (json!({"model_type": "qwen3", "layer_types": ["full_attention", "linear_attention"]}), "`layer_types`"),
        (json!({"model_type": "qwen3", "dual_chunk_attention_config": {"chunk_size": 8}}), "dual chunk"),
        (json!({"model_type": "qwen3_5", "attn_output_gate": false}), "`attn_output_gate` is false"),
        (json!({"model_type": "qwen3_5", "linear_num_key_heads": 5}), "`linear_num_key_heads` is 5"),
        (json!({"model_type": "qwen3_5", "partial_rotary_factor": 2}), "`partial_rotary_factor` is 2"),
        (json!({"model_type": "gpt_oss", "num_attention_heads": 8, "num_local_experts": 3}), "only 3 experts"),
        (json!({"num_hidden_layers": 4_000_000_000_u32}), "`num_hidden_layers` is 4000000000"),
        (json!({"is_causal": false}), "`is_causal` is false"),
        (json!({"hidden_act": "gelu"}), r#"`hidden_act` is "gelu""#),
        (json!({"sliding_window": 512}), "`sliding_window` is 512"),
        (json!({"layer_types": ["full_attention", "sliding_attention"]}), "sliding_attention"),
        (json!({"rope_traditional": true}), "`rope_traditional` is true"),
        (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor` is 0.5"),
        (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "`rope_parameters.partial_rotary_factor`"),
        (json!({"rope_parameters": {"rope_type": "longrope"}}), r#"`rope_parameters.rope_type` is "longrope""#),
        (json!({"rope_parameters": {"full_attention": {"rope_theta": 1}}}), "`rope_parameters.full_attention`"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), r#"`rope_scaling.type` is "dynamic""#),
        (json!({"rope_scaling": {"type": "linear"}}), "`rope_scaling.factor` is missing"),
        (json!({"rope_theta": 1e300}), "`rope_theta`"),
        (json!({"rope_theta": 1}), "`rope_theta` is 1"),
        (json!({"hidden_size": 47.5}), "`hidden_size` is 47.5"),
        (json!({"model_type": "qwen3_5", "linear_key_head_dim": u32::MAX}), "`linear_key_head_dim` is 4294967295"),
        (json!({"num_hidden_layers": 0}), "`num_hidden_layers` is 0"),
        (json!({"hidden_size": "48"}), r#"`hidden_size` is "48""#),
        (json!({"vocab_size": null}), "`vocab_size` is null"),
        (json!({"num_key_value_heads": 4}), "`num_key_value_heads` is 4"),
        (json!({"head_dim": 7}), "`head_dim` is 7"),
        (json!({"head_dim": 4_000_000_000_u32}), "`head_dim` is 4000000000"),
        (json!({"quantization_config": {"quant_method": "gptq", "bits": 4}}), r#"quant_method` is "gptq""#),
        (json!({"quantization": {"bits": 7, "group_size": 64}}), "`quantization.bits` is 7"),
        (one_layer(json!({"group_size": 16})), "`quantization.lm_head.group_size` is 16"),
        (one_layer(json!({"mode": "nvfp4", "group_size": 16})), r#"`quantization.lm_head.mode` is "nvfp4""#),
    ] {
        let error = open(&llama(changes)).unwrap_err();
        assert!(error.contains("config.json: ") && error.contains(expected), "{error}");
    }
}

#[test]
fn malformed_json_is_quoted() {
    let error = open_files(&[("config.json", "{\n  \"limit\": Infinity\n}".to_owned())], None).unwrap_err();
    assert!(error.contains("line 2") && error.ends_with("`\"limit\": Infinity`"), "{error}");
}

#[test]
fn quantizing_never_happens_twice_or_to_an_unknown_width() {
    let quantize = |changes, bits| open_files(&[("config.json", llama(changes).to_string())], Some(bits));
    let mixed = json!({"quantization": {"bits": 4, "lm_head": {"bits": 8}}});
    assert!(quantize(json!({"quantization": {"bits": 4}}), 4).is_ok());
    assert!(quantize(json!({"quantization": {"bits": 4}}), 8).unwrap_err().contains("already holds 4-bit"));
    assert!(quantize(mixed, 4).unwrap_err().contains("already holds 8-bit"));
    assert!(quantize(json!({}), 5).unwrap_err().contains("cannot quantize to 5 bits"));
}

#[test]
fn end_tokens_are_gathered_from_every_file() {
    let config = json!({"eos_token_id": 7, "text_config": {"eos_token_id": [9, -1]}});
    assert_eq!(generation(config, json!({"eos_token_id": [3, 7, 100]})).unwrap().end_tokens, [3, 7, 9]);
}

#[test]
fn sampling_defaults_are_normalised_and_checked() {
    let stated = json!({"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.05});
    let expected = Generation {
        temperature: Some(0.6),
        top_k: Some(20),
        top_p: Some(0.9),
        min_p: Some(0.1),
        repetition_penalty: Some(1.05),
        end_tokens: Vec::new(),
    };
    assert_eq!(generation(json!({"temperature": 2}), stated.clone()).unwrap(), expected);
    assert_eq!(open(&llama(stated)).unwrap().generation(), &expected);

    let greedy = generation(json!({}), json!({"do_sample": false, "temperature": 0.6, "top_k": 0})).unwrap();
    assert_eq!(greedy, Generation { temperature: Some(0.0), ..Generation::default() });
    let error = generation(json!({}), json!({"top_p": 1.5})).unwrap_err();
    assert!(error.contains("generation_config.json: `top_p` is 1.5"), "{error}");
}

#[test]
fn an_argument_that_is_no_checkpoint_says_why() {
    let folder = TempDir::new().unwrap();
    let path = |name| folder.path().join(name).display().to_string();
    fs::write(path("model.gguf"), "").unwrap();
    for (argument, expected) in [
        (path("absent"), "no such folder"),
        ("./absent".to_owned(), "no such folder"),
        ("../absent".to_owned(), "no such folder"),
        ("~/absent".to_owned(), "no such folder"),
        ("models/llama/absent".to_owned(), "no such folder"),
        ("SmolLM2-135M-Instruct".to_owned(), "OWNER/NAME"),
        ("https://huggingface.co/owner/name".to_owned(), "this is a URL"),
        (path("model.gguf"), "give the folder"),
        (path(""), "no config.json"),
    ] {
        let options = OpenOptions { offline: true, ..OpenOptions::default() };
        let error = Checkpoint::open(&argument, &options).unwrap_err().to_string();
        assert!(error.starts_with(&argument) && error.contains(expected), "{error}");
    }
}
