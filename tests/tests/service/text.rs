//! Token ids, decoded text and rendered prompts against transformers', as `tests/reference/chat*.py` recorded them.

use std::fs;
use std::path::Path;

use russet_chat::{
    ChatTemplate, Content, Conversation, ImageSource, Message, Part, RenderError, Role, Tokenizer, Tool, ToolCall,
};
use russet_tests::models::{self, fixture};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

#[derive(Deserialize)]
struct Record {
    tokenizer: Option<String>,
    model_type: Option<String>,
    config: Option<Value>,
    texts: Vec<Text>,
    chats: Vec<Chat>,
}

#[derive(Deserialize)]
struct Text {
    text: String,
    ids: Vec<u32>,
    bare_ids: Vec<u32>,
    names: Vec<String>,
    decoded: String,
    decoded_without_special: String,
}

#[derive(Deserialize)]
struct Chat {
    template: Option<String>,
    messages: Vec<Value>,
    options: Map<String, Value>,
    text: Option<String>,
    ids: Option<Vec<u32>>,
    error: Option<String>,
}

impl Chat {
    fn conversation(&self) -> Conversation {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let image = || Part::Image(ImageSource::Url("unread".into()));
        let part = |part: &Value| text(&part["text"]).map_or_else(image, Part::Text);
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default().into_iter();
        let call = |call: Value| ToolCall {
            id: text(&call["id"]).unwrap(),
            name: text(&call["function"]["name"]).unwrap(),
            arguments: call["function"]["arguments"].to_string(),
        };
        let tool = |tool: Value| Tool {
            name: text(&tool["function"]["name"]).unwrap(),
            description: text(&tool["function"]["description"]),
            parameters: tool["function"].get("parameters").cloned(),
            strict: tool["function"]["strict"].as_bool(),
        };
        let messages = self.messages.iter().map(|message| Message {
            role: message["role"].as_str().unwrap().parse().unwrap(),
            content: match &message["content"] {
                Value::Array(parts) => Content::Parts(parts.iter().map(part).collect()),
                content => Content::Text(text(content).unwrap()),
            },
            name: text(&message["name"]),
            reasoning: text(&message["reasoning_content"]),
            tool_calls: list(&message["tool_calls"]).map(call).collect(),
            tool_call_id: text(&message["tool_call_id"]),
        });
        let mut template_kwargs = self.options.clone();
        let tools = list(&template_kwargs.shift_remove("tools").unwrap_or_default()).map(tool).collect();
        let mut flag = |name| template_kwargs.shift_remove(name).and_then(|value| value.as_bool());
        Conversation {
            messages: messages.collect(),
            add_generation_prompt: flag("add_generation_prompt"),
            continue_final_message: flag("continue_final_message").unwrap_or(false),
            template_kwargs,
            tools,
            reasoning_effort: None,
        }
    }
}

fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

fn read(name: &str) -> String {
    fs::read_to_string(fixture("chat").join(name)).unwrap()
}

fn small_tokenizer(file: &str, config: &Value) -> Tokenizer {
    family_tokenizer(file, config, "llama")
}

fn family_tokenizer(file: &str, config: &Value, model_type: &str) -> Tokenizer {
    let (file, model) = (read(&format!("tokenizers/{file}")), json!({"model_type": model_type}).to_string());
    let files = [("tokenizer.json", &*file), ("tokenizer_config.json", &config.to_string()), ("config.json", &model)];
    Tokenizer::load(folder_with(&files).path()).unwrap()
}

fn template(source: &str, tokenizer: &Tokenizer) -> ChatTemplate {
    ChatTemplate::load(folder_with(&[("chat_template.jinja", source)]).path(), tokenizer).unwrap().unwrap()
}

/// `folder` is the checkpoint of a record that has no small tokenizer of its own.
fn assert_matches_record(name: &str, folder: Option<&Path>) {
    let record: Record = serde_json::from_str(&read(&format!("{name}.json"))).unwrap();
    let tokenizer = match folder {
        Some(folder) => Tokenizer::load(folder).unwrap(),
        None => family_tokenizer(&record.tokenizer.unwrap(), &record.config.unwrap(), &record.model_type.unwrap()),
    };
    assert!(!record.texts.is_empty());
    for Text { text, ids, bare_ids, names, decoded, decoded_without_special } in record.texts {
        assert_eq!(tokenizer.encode(&text, true).unwrap(), ids, "{text:?}");
        assert_eq!(tokenizer.encode(&text, false).unwrap(), bare_ids, "{text:?}");
        assert_eq!(ids.iter().filter_map(|&id| tokenizer.token_name(id)).collect::<Vec<_>>(), names);
        assert_eq!(tokenizer.vocabulary().decode(&ids, false), decoded);
        assert_eq!(tokenizer.vocabulary().decode(&ids, true), decoded_without_special);
    }
    for chat in record.chats {
        let template = match &chat.template {
            Some(file) => template(&read(&format!("templates/{file}")), &tokenizer),
            None => ChatTemplate::load(folder.unwrap(), &tokenizer).unwrap().unwrap(),
        };
        let case = format!("{:?} with {:?}", chat.template, chat.messages);
        match template.render(&chat.conversation(), &tokenizer) {
            Ok(rendered) => {
                assert_eq!(Some(rendered.text()), chat.text, "{case}");
                assert_eq!(tokenizer.encode_rendered(&rendered, false).ok(), chat.ids, "{case}");
            }
            Err(RenderError::Template(message)) => assert_eq!(Some(message), chat.error, "{case}"),
            Err(error) => panic!("{case}: {error}"),
        }
    }
}

#[test]
fn the_real_model_matches_transformers() {
    assert_matches_record("smollm2", Some(models::open(models::REAL).folder()));
}

#[test]
fn a_byte_level_tokenizer_and_every_template_match_transformers() {
    assert_matches_record("byte-level", None);
}

#[test]
fn tools_calls_results_and_reasoning_match_transformers() {
    assert_matches_record("tools", None);
}

#[test]
fn a_sentencepiece_tokenizer_matches_transformers_as_saved() {
    assert_matches_record("as-saved", None);
}

#[test]
fn a_sentencepiece_tokenizer_matches_transformers_under_the_llama_class() {
    assert_matches_record("llama", None);
    assert_matches_record("llama-legacy", None);
}

#[test]
fn each_family_splits_text_as_transformers_does() {
    for family in ["mistral", "gpt_oss", "qwen2", "qwen3", "qwen3_5"] {
        assert_matches_record(family, None);
    }
}

#[test]
fn turns_start_where_other_prompts_part_from_this_one() {
    let plain = "{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n\n{% endfor %}Assistant:";
    let chat = |system: &str, turns: &[&str]| {
        let turns = turns.iter().zip([Role::User, Role::Assistant].into_iter().cycle());
        let turns = turns.map(|(text, role)| Message::new(role, *text));
        Conversation::new([Message::new(Role::System, system)].into_iter().chain(turns).collect())
    };
    let (system, reply) = ("Be brief.\n\nCafe\u{301} talk only.", "<think>hm</think>Yes");
    let others = [
        chat(system, &["Other"]),
        chat(system, &["Hi", "No", "And?"]),
        chat(system, &["Hi", reply, "Edited"]),
        chat(system, &["Hi", reply, "And?", reply, "Next"]),
    ];
    let byte_level = small_tokenizer("byte-level.json", &json!({}));
    let pieces = small_tokenizer("sentencepiece.json", &json!({"bos_token": "<s>", "eos_token": "</s>"}));
    let [reasoning, channels, strict] =
        ["reasoning", "channels", "strict"].map(|name| read(&format!("templates/{name}.jinja")));
    for (source, tokenizer) in [
        (&*reasoning, &byte_level),
        (&channels, &byte_level),
        (plain, &byte_level),
        (plain, &pieces),
        (&strict, &pieces),
    ] {
        let template = template(source, tokenizer);
        let encode = |chat| tokenizer.encode_rendered(&template.render(chat, tokenizer).unwrap(), false).unwrap();
        let own = chat(system, &["Hi", reply, "And?"]);
        let ids = encode(&own);
        let starts = template.turn_starts(&own, &ids, tokenizer);
        assert_eq!(starts.len(), others.len(), "{starts:?} in {source}");
        for (start, other) in starts.into_iter().zip(&others) {
            let shared = ids.iter().zip(encode(other)).take_while(|(own, other)| *own == other).count();
            // The channel of an earlier reply takes a few tokens.
            assert!((start..start + 8).contains(&shared), "{start} and {shared} in {source}");
        }
    }
}

fn render(source: &str, conversation: &Conversation) -> Result<String, RenderError> {
    let tokenizer = small_tokenizer("byte-level.json", &json!({}));
    template(source, &tokenizer).render(conversation, &tokenizer).map(|rendered| rendered.text())
}

fn hi() -> Conversation {
    Conversation::new(vec![Message::new(Role::User, "hi")])
}

#[test]
fn templates_are_found_in_all_three_files_in_order() {
    let tokenizer = small_tokenizer("byte-level.json", &json!({}));
    let source = |files: &[(&str, &str)]| {
        let template = ChatTemplate::load(folder_with(files).path(), &tokenizer).unwrap();
        template.map(|template| template.source().to_owned())
    };
    let named = r#"{"chat_template": [{"name": "tool_use", "template": "x"}, {"name": "default", "template": "c"}]}"#;
    let files = [
        ("chat_template.jinja", "a"),
        ("chat_template.json", r#"{"chat_template": "b"}"#),
        ("tokenizer_config.json", named),
    ];
    let found: Vec<_> = (0..=3).map(|first| source(&files[first..])).collect();
    assert_eq!(found, [Some("a".into()), Some("b".into()), Some("c".into()), None]);
}

#[test]
fn a_template_named_tool_use_renders_only_chats_with_tools() {
    let (tokenizer, tool_use) = (small_tokenizer("byte-level.json", &json!({})), read("templates/tools.jinja"));
    let listed = json!([{"name": "default", "template": "plain"}, {"name": "tool_use", "template": tool_use}]);
    let in_config = folder_with(&[("tokenizer_config.json", &json!({"chat_template": listed}).to_string())]);
    let in_files = folder_with(&[("chat_template.jinja", "plain")]);
    fs::create_dir(in_files.path().join("additional_chat_templates")).unwrap();
    fs::write(in_files.path().join("additional_chat_templates/tool_use.jinja"), &tool_use).unwrap();
    let with_tools = Conversation { tools: vec![Tool { name: "clock".into(), ..Tool::default() }], ..hi() };
    for folder in [in_config, in_files] {
        let template = ChatTemplate::load(folder.path(), &tokenizer).unwrap().unwrap();
        let text = |conversation: &Conversation| template.render(conversation, &tokenizer).unwrap().text();
        assert_eq!((text(&hi()), text(&with_tools)), ("plain".into(), render(&tool_use, &with_tools).unwrap()));
        assert_eq!((template.source(), template.tool_source()), ("plain", &*tool_use));
    }
}

#[test]
fn a_template_saved_on_windows_renders_plain_line_breaks() {
    assert_eq!(render("{% if true %}\r\na\r\n{% endif %}\r\nb\r\n", &hi()).unwrap(), "a\nb");
}

#[test]
fn strftime_now_reads_the_clock() {
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (before, rendered, after) = (now(), render("{{ strftime_now('%s') }}", &hi()).unwrap(), now());
    assert!((before..=after).contains(&rendered.parse().unwrap()));
}

#[test]
fn tojson_writes_floats_as_python_does() {
    let rendered = render("{{ [1e16, 1.5e-7, 1e15, 0.0001, 2.5e100] | tojson }}", &hi()).unwrap();
    assert_eq!(rendered, "[1e+16, 1.5e-07, 1000000000000000.0, 0.0001, 2.5e+100]");
}

#[test]
fn a_template_that_never_ends_is_stopped() {
    let endless = "{% if messages[0].content == 'hi' %}{% for a in range(99999) %}{% for b in range(99999) %}\
                   {% set c = 'x' * 99999 %}{% endfor %}{% endfor %}{% endif %}";
    let error = render(endless, &hi()).unwrap_err().to_string();
    assert!(error.contains("fuel"), "{error}");
}

#[test]
fn a_hidden_final_message_cannot_be_continued() {
    let continued = Conversation { continue_final_message: true, ..hi() };
    assert!(matches!(render("nothing", &continued), Err(RenderError::FinalMessageHidden)));
}

#[test]
fn unusable_files_are_named() {
    let problem = |files: &[(&str, &str)]| Tokenizer::load(folder_with(files).path()).err().unwrap().to_string();
    let file = read("tokenizers/byte-level.json");
    assert!(problem(&[]).contains("tokenizer.json: the file is missing"));
    assert!(problem(&[("tokenizer.json", &file[..100])]).contains("tokenizer.json: EOF"));
    assert!(
        problem(&[("tokenizer.json", &file), ("tokenizer_config.json", "{")]).contains("tokenizer_config.json: EOF")
    );
    assert!(problem(&[("tokenizer.json", r#"{"model": {"type": "Unigram", "vocab": []}}"#)]).contains("only BPE"));
}

#[test]
fn tokens_that_only_the_settings_declare_are_known() {
    let declared = json!({"900": {"content": "<|b|>", "special": true}, "80": {"content": "<|a|>", "special": false}});
    let tokenizer =
        small_tokenizer("byte-level.json", &json!({"added_tokens_decoder": declared, "eos_token": "<|b|>"}));
    let ids = tokenizer.encode("</think><|a|><|b|>", false).unwrap();
    assert_eq!(ids, [ids[0], ids[0] + 1, ids[0] + 2]);
    assert_eq!(tokenizer.end_token(), Some(ids[2]));
    assert_eq!(tokenizer.vocabulary().decode(&[ids[1], ids[2], ids[2] + 1, u32::MAX], true), "<|a|>");
}
