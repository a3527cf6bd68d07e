//! The settings that lie beside `tokenizer.json`.

use std::io::ErrorKind;
use std::path::Path;

use serde_json::{Map, Value};

use crate::LoadError;

/// The tokens that `tokenizer_config.json` can name, which templates see as variables.
const NAMED_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// `tokenizer_config.json`, with what only the older `special_tokens_map.json` says.
pub(crate) struct TokenizerConfig(Map<String, Value>);

impl TokenizerConfig {
    pub(crate) fn read(folder: &Path) -> Result<Self, LoadError> {
        let mut config = read_object(&folder.join("special_tokens_map.json"))?;
        let newer = read_object(&folder.join("tokenizer_config.json"))?;
        config.extend(newer.into_iter().filter(|(_, value)| !value.is_null()));
        // For these families transformers overrides the class that the file declares.
        let class = match read_object(&folder.join("config.json"))?.get("model_type").and_then(Value::as_str) {
            Some("qwen2") => Some("Qwen2Tokenizer"),
            Some("qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text") => Some("Qwen3_5Tokenizer"),
            Some("mistral" | "smolvlm") => Some("TokenizersBackend"),
            _ => None,
        };
        config.extend(class.map(|class| ("tokenizer_class".into(), class.into())));
        Ok(Self(config))
    }

    pub(crate) fn get(&self, key: &str) -> &Value {
        self.0.get(key).unwrap_or(&Value::Null)
    }

    /// Pairs such as `("eos_token", "</s>")`.
    pub(crate) fn named_tokens(&self) -> impl Iterator<Item = (&'static str, &str)> {
        NAMED_TOKENS.into_iter().filter_map(|name| Some((name, token_text(self.get(name))?)))
    }

    /// Every token that the files call special by naming or listing it.
    pub(crate) fn special_tokens(&self) -> impl Iterator<Item = &str> {
        let lists = ["additional_special_tokens", "extra_special_tokens"];
        let listed = lists.into_iter().filter_map(|key| self.get(key).as_array()).flatten().filter_map(token_text);
        self.named_tokens().map(|(_, text)| text).chain(listed)
    }
}

/// A token is saved as its text, or as an object that holds it.
fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str()).filter(|text| !text.is_empty())
}

/// The source of the template for every chat, from the first of the three files that holds one.
pub(crate) fn read_template(folder: &Path) -> Result<Option<String>, LoadError> {
    if let Some(source) = read_optional(&folder.join("chat_template.jinja"))? {
        return Ok(Some(source));
    }
    // The first belongs to a vision model's processor. Its tokenizer's template may know nothing of images.
    for file in ["chat_template.json", "tokenizer_config.json"] {
        let path = folder.join(file);
        match read_object(&path)?.remove("chat_template") {
            None | Some(Value::Null) => {}
            Some(Value::String(source)) => return Ok(Some(source)),
            Some(templates) => {
                let problem = "`chat_template` holds no template named \"default\"";
                return named(&templates, "default").map(Some).ok_or_else(|| LoadError::new(&path, problem));
            }
        }
    }
    Ok(None)
}

/// The source of the template for chats with tools, if they have one of their own.
pub(crate) fn read_tool_template(folder: &Path) -> Result<Option<String>, LoadError> {
    // Separate files replace all the templates of the config.
    if folder.join("chat_template.jinja").exists() {
        return read_optional(&folder.join("additional_chat_templates/tool_use.jinja"));
    }
    let config = read_object(&folder.join("tokenizer_config.json"))?;
    Ok(config.get("chat_template").and_then(|templates| named(templates, "tool_use")))
}

/// Several templates are saved as a list of names and templates, or as an object.
fn named(templates: &Value, name: &str) -> Option<String> {
    let entry = templates.as_array().into_iter().flatten().find(|entry| entry["name"] == name);
    entry.map_or(&templates[name], |entry| &entry["template"]).as_str().map(str::to_owned)
}

/// A file that does not exist is an empty object.
fn read_object(path: &Path) -> Result<Map<String, Value>, LoadError> {
    let Some(text) = read_optional(path)? else { return Ok(Map::new()) };
    serde_json::from_str(without_byte_order_mark(&text)).map_err(|error| LoadError::new(path, error))
}

pub(crate) fn read_optional(path: &Path) -> Result<Option<String>, LoadError> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(LoadError::new(path, error)),
    }
}

pub(crate) fn without_byte_order_mark(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}
