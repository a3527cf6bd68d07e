//! Fields of the APIs that would change the output and are not implemented.
//!
//! Each is refused by name unless it is null or has a value that changes nothing, since routers and client libraries
//! fill those in. A field that is listed nowhere is tolerated.

use russet_service::{Error, Field};
use serde_json::Value;

use crate::error::Result;
use crate::object::Object;

/// A feature, and the fields that ask for it, each with its neutral values as JSON.
pub type Feature = (&'static str, &'static [(&'static str, &'static [&'static str])]);

const EMPTY: &[&str] = &["[]", "{}", r#""""#];
const FALSE: &[&str] = &["false"];

const NO_CALL: &[&str] = &[r#""none""#, r#""auto""#];

const TOOLS: Feature = ("the API that `tools` replaced", &[("functions", EMPTY), ("function_call", NO_CALL)]);
const PROCESSING: Feature = (
    "other processing of images than the model's own",
    &[
        ("mm_processor_kwargs", EMPTY),
        ("images_config", EMPTY),
        ("max_dynamic_patch", &[]),
        ("min_dynamic_patch", &[]),
        ("image_max_dynamic_patch", &[]),
    ],
);
const TEMPLATES: Feature = ("a template other than the model's own", &[("chat_template", EMPTY), ("documents", EMPTY)]);

/// For every request that generates, and for SGLang's `sampling_params`.
pub const GENERATION: &[Feature] = &[
    TOOLS,
    TEMPLATES,
    PROCESSING,
    ("hosted tools", &[("web_search_options", &[])]),
    ("structural tags", &[("structural_tag", EMPTY)]),
    (
        "the API that `structured_outputs` replaced",
        &[("guided_json", &[]), ("guided_regex", &[]), ("guided_choice", &[]), ("guided_grammar", &[])],
    ),
    ("moderation", &[("moderation", &[])]),
    ("control of verbosity", &[("verbosity", &[r#""medium""#])]),
    (
        "video, audio or generating images",
        &[("modalities", &["[]", r#"["text"]"#]), ("audio", &[]), ("video_data", EMPTY), ("audio_data", EMPTY)],
    ),
    ("filling in the middle", &[("suffix", EMPTY)]),
    (
        "a search over sequences",
        &[("best_of", &["1"]), ("use_beam_search", FALSE), ("beam_width", &["1"]), ("length_penalty", &["1"])],
    ),
    ("watermarking", &[("watermark", FALSE), ("watermarking", FALSE)]),
    ("banning words", &[("bad_words", EMPTY)]),
    (
        "another sampler",
        &[
            ("logits_processors", EMPTY),
            ("custom_logit_processor", EMPTY),
            ("typical_p", &["1"]),
            ("mirostat", &["0"]),
            ("repeat_penalty", &["1"]),
            ("dry_multiplier", &["0"]),
            ("xtc_probability", &["0"]),
            ("dynatemp_range", &["0"]),
            ("top_n_sigma", &["-1", "0"]),
        ],
    ),
    ("stopping on a pattern", &[("stop_regex", EMPTY), ("repetition_detection", &[])]),
    ("truncating prompts", &[("truncate_prompt_tokens", &[])]),
    ("embeddings", &[("prompt_embeds", EMPTY), ("input_embeds", EMPTY), ("positional_embed_overrides", EMPTY)]),
    (
        "a further report",
        &[
            ("return_hidden_states", FALSE),
            ("return_routed_experts", FALSE),
            ("return_entropy", FALSE),
            ("return_sampling_mask", FALSE),
            ("return_flat_raw_top_logprobs", FALSE),
            ("return_flat_raw_output_top_logprobs", FALSE),
            ("return_prompt_token_ids", FALSE),
            ("return_prompt_text", FALSE),
            ("return_token_offsets", FALSE),
        ],
    ),
    ("LoRA adapters", &[("lora_path", EMPTY), ("lora", EMPTY)]),
    ("sessions", &[("session_params", EMPTY)]),
    ("priority scheduling", &[("priority", &["0"])]),
];

/// For chat completions, besides [`GENERATION`].
pub const CHAT: &[Feature] = &[
    ("echoing a chat", &[("echo", FALSE)]),
    ("a switch for parsing reasoning", &[("separate_reasoning", &["true"])]),
    ("token ids in place of a chat's messages", &[("input_ids", EMPTY)]),
];

/// For prompts that no template renders.
pub const RAW: &[Feature] = &[
    ("tools outside a chat", &[("tools", EMPTY), ("tool_choice", NO_CALL)]),
    (
        "reasoning outside a chat",
        &[("reasoning_effort", &[r#""none""#]), ("require_reasoning", FALSE), ("max_thinking_tokens", &[])],
    ),
];

/// For Messages and Responses, whose replies have no place for these.
pub const BLOCKS: &[Feature] = &[
    ("several choices on this route", &[("n", &["1"])]),
    ("logprobs on this route", &[("logprobs", FALSE), ("top_logprobs", &["0"]), ("prompt_logprobs", &[])]),
];

pub const MESSAGES: &[Feature] = &[
    ("hosted tools", &[("mcp_servers", EMPTY), ("container", &[])]),
    (
        "editing conversations",
        &[(
            "context_management",
            &["{}", r#"{"edits": []}"#, r#"{"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}"#],
        )],
    ),
];

pub const RESPONSES: &[Feature] = &[
    ("stored state", &[("previous_response_id", &[]), ("conversation", &[]), ("prompt", &[]), ("background", FALSE)]),
    ("editing conversations", &[("context_management", EMPTY), ("truncation", &[r#""disabled""#])]),
];

/// For every route but `/generate`.
pub const IMAGE_DATA: &[Feature] = &[("an image beside the prompt on this route", &[("image_data", EMPTY)])];

pub const TOKENIZE: &[Feature] = &[TOOLS, TEMPLATES, PROCESSING];

pub const SCORE: &[Feature] = &[
    ("a model that compares texts", &[("text_1", &[]), ("text_2", &[]), ("queries", &[]), ("documents", &[])]),
    (
        "embeddings",
        &[("return_pooled_hidden_states", FALSE), ("query_embed_overrides", EMPTY), ("item_embed_overrides", EMPTY)],
    ),
    ("a classifier", &[("score_extraction_token", EMPTY)]),
];

/// No neutral value is longer than this, however it is indented.
const NEUTRAL_BYTES: usize = 256;

/// Refuses `object` if it asks for any of `features`.
pub fn refuse(object: &Object, features: &[&[Feature]]) -> Result<()> {
    for (feature, fields) in features.iter().copied().flatten() {
        for (name, neutral) in *fields {
            if object.get(name).is_some_and(|value| !is_among(value.get(), neutral)) {
                return Err(Error::unsupported(Field::Other(name), feature).into());
            }
        }
    }
    Ok(())
}

fn is_among(json: &str, values: &[&str]) -> bool {
    // Numbers become floats, so that 1 equals 1.0.
    let parse = |json| serde_json::from_str(json).ok().map(|value: Value| value.as_f64().map_or(value, Value::from));
    json.len() <= NEUTRAL_BYTES && values.iter().any(|value| parse(value) == parse(json))
}
