//! How a template takes tools, calls, results and reasoning, learnt by rendering small conversations once.

use std::borrow::Cow;
use std::collections::HashMap;

use minijinja::Value;
use serde_json::json;

use super::dialect::Turn;
use super::engine::Engine;
use super::protected;
use crate::spelling::Spellings;
use crate::{Message, Role, Tool, ToolCall};

/// The length of the ids that Mistral's templates insist on.
const SHORT_ID: usize = 9;

/// The keys under which templates look for a message's reasoning.
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

#[derive(Clone, Copy)]
pub(super) struct ToolDialect {
    /// Whether a tool, a call and its result all appear in the prompt.
    pub(super) shows_tools: bool,
    pub(super) results_take_lists: bool,
    needs_short_ids: bool,
    needs_description: bool,
    shows_parallel_calls: bool,
    reasoning_key: Option<&'static str>,
    /// Whether a message with calls may have both reasoning and text.
    takes_text_with_reasoning: bool,
}

impl ToolDialect {
    pub(super) fn probe(engine: &Engine, spellings: &Spellings, needs_lists: bool) -> Self {
        // The most cautious dialect, which is relaxed in one respect at a time.
        let mut dialect = Self {
            shows_tools: false,
            results_take_lists: false,
            needs_short_ids: true,
            needs_description: true,
            shows_parallel_calls: true,
            reasoning_key: None,
            takes_text_with_reasoning: true,
        };
        let tool = Tool { name: "probe_tool".into(), parameters: Some(json!({"type": "object"})), ..Tool::default() };
        // The prompt for `calls` calls and their results, after `reply` has filled in the message that makes them.
        let render = |dialect: Self, calls: usize, reply: Message| {
            let id = |index| format!("probe_call_{index}");
            let call = |index| ToolCall { id: id(index), name: format!("probe_name{index}"), arguments: "{}".into() };
            let result = |index| Message { tool_call_id: Some(id(index)), ..Message::new(Role::Tool, "probe_result") };
            let reply = Message { tool_calls: (0..calls).map(call).collect(), ..reply };
            let messages = [Message::new(Role::User, "probe"), reply].into_iter().chain((0..calls).map(result));
            let turns = messages.map(|message| {
                let as_list = needs_lists || (message.role == Role::Tool && dialect.results_take_lists);
                let parts = message.content.texts().map(|text| Some(text.into())).collect();
                Turn { role: message.role, parts, as_list, fields: dialect.fields(&message, spellings) }.into_value()
            });
            let tools = dialect.tools(std::slice::from_ref(&tool), spellings);
            engine.render(turns.collect(), true, tools.into_iter()).unwrap_or_default()
        };
        let reply = |text| Message::new(Role::Assistant, text);
        let thoughtful = |text| Message { reasoning: Some("probe_thought".into()), ..reply(text) };
        let works = |dialect| {
            let prompt = render(dialect, 1, reply(""));
            let printed_list = ["'text': 'probe", "\"text\": \"probe"].iter().any(|dump| prompt.contains(dump));
            ["probe_tool", "probe_name0", "probe_result"].iter().all(|text| prompt.contains(text))
                && !(dialect.results_take_lists && printed_list)
        };
        dialect.shows_tools = works(dialect);
        dialect.needs_short_ids = !works(Self { needs_short_ids: false, ..dialect });
        dialect.needs_description = !works(Self { needs_description: false, ..dialect });
        dialect.results_take_lists = works(Self { results_take_lists: true, ..dialect });
        dialect.reasoning_key = REASONING_KEYS.into_iter().find(|&key| {
            let keyed = Self { reasoning_key: Some(key), ..dialect };
            render(keyed, usize::from(dialect.shows_tools), thoughtful("")).contains("probe_thought")
        });
        dialect.takes_text_with_reasoning = !render(dialect, 1, thoughtful("probe")).is_empty();
        let parallel = render(dialect, 2, reply(""));
        dialect.shows_parallel_calls = parallel.contains("probe_name0") && parallel.contains("probe_name1");
        dialect
    }

    /// The variable `tools`, if there are any, in the shape of OpenAI's chat requests.
    pub(super) fn tools(self, tools: &[Tool], spellings: &Spellings) -> Option<(&'static str, Value)> {
        let described = tools.iter().map(|Tool { name, description, parameters, strict }| {
            let description = description.as_deref().or(self.needs_description.then_some(""));
            let text = |text: &str| Value::from(spellings.protect(text));
            let keys = [
                ("name", Some(text(name))),
                ("description", description.map(text)),
                (
                    "parameters",
                    parameters.as_ref().filter(|schema| !schema.is_null()).map(|it| protected(it, spellings)),
                ),
                ("strict", strict.map(Value::from)),
            ];
            let function = Value::from_pairs(keys.into_iter().filter_map(|(key, value)| Some((key, value?))));
            Value::from_pairs([("type", "function".into()), ("function", function)])
        });
        (!tools.is_empty()).then(|| ("tools", described.collect()))
    }

    /// What a message holds besides its role and content.
    pub(super) fn fields(self, message: &Message, spellings: &Spellings) -> Vec<(&'static str, Value)> {
        let text = |text: &str| Value::from(spellings.protect(text));
        let calls = message.tool_calls.iter().map(|ToolCall { id, name, arguments }| {
            let function = json!({"name": name, "arguments": parsed(arguments)});
            protected(&json!({"id": self.id(id), "type": "function", "function": function}), spellings)
        });
        let reasoning = message.reasoning.as_deref().filter(|text| !text.is_empty());
        let fields = [
            message.name.as_deref().map(|name| ("name", text(name))),
            self.reasoning_key.zip(reasoning.map(text)),
            (!message.tool_calls.is_empty()).then(|| ("tool_calls", calls.collect())),
            message.tool_call_id.as_deref().map(|id| ("tool_call_id", text(&self.id(id)))),
        ];
        fields.into_iter().flatten().collect()
    }

    /// An id that the template takes. Equal ids stay equal, from one request to the next too.
    fn id(self, id: &str) -> Cow<'_, str> {
        if !self.needs_short_ids || (id.len() == SHORT_ID && id.bytes().all(|byte| byte.is_ascii_alphanumeric())) {
            return id.into();
        }
        let digest = ring::digest::digest(&ring::digest::SHA256, id.as_bytes());
        digest.as_ref()[..SHORT_ID].iter().filter_map(|&byte| char::from_digit(u32::from(byte) % 36, 36)).collect()
    }

    /// The messages, with calls that the template would drop or reject arranged so that it shows them.
    pub(super) fn arrange(self, messages: &[Message]) -> Vec<Cow<'_, Message>> {
        let mut arranged = Vec::with_capacity(messages.len());
        for run in messages.chunk_by(|_, next| next.role == Role::Tool) {
            let (mut reply, results) = (Cow::Borrowed(&run[0]), &run[1..]);
            if let Some(reasoning) = &run[0].reasoning
                && !(self.takes_text_with_reasoning || reply.tool_calls.is_empty())
            {
                let texts = [reasoning.as_str()].into_iter().chain(run[0].content.texts());
                let reasoning = Some(texts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n"));
                reply = Cow::Owned(Message { reasoning, content: String::new().into(), ..run[0].clone() });
            }
            if self.shows_parallel_calls || reply.tool_calls.len() < 2 {
                arranged.extend([reply].into_iter().chain(results.iter().map(Cow::Borrowed)));
            } else {
                one_call_at_a_time(reply.into_owned(), results, &mut arranged);
            }
        }
        arranged
    }
}

/// Gives each call a message of its own, followed by its result. The results keep their order, as their images must.
fn one_call_at_a_time<'a>(mut reply: Message, results: &'a [Message], arranged: &mut Vec<Cow<'a, Message>>) {
    let mut unanswered = HashMap::<_, Vec<_>>::new();
    for (index, call) in reply.tool_calls.iter().enumerate().rev() {
        unanswered.entry(call.id.clone()).or_default().push(index);
    }
    let mut calls: Vec<_> = std::mem::take(&mut reply.tool_calls).into_iter().map(Some).collect();
    let mut reply = Some(reply);
    let mut message_for = |call: ToolCall| {
        let message = reply.take().unwrap_or_else(|| Message::new(Role::Assistant, ""));
        Cow::Owned(Message { tool_calls: vec![call], ..message })
    };
    for (position, result) in results.iter().enumerate() {
        let index = result.tool_call_id.as_ref().and_then(|id| unanswered.get_mut(id)?.pop()).unwrap_or(position);
        arranged.extend(calls.get_mut(index).and_then(Option::take).map(&mut message_for));
        arranged.push(Cow::Borrowed(result));
    }
    arranged.extend(calls.into_iter().flatten().map(message_for));
}

/// Templates expect an object. Anything else, such as a call that was cut short, stays the text that it is.
fn parsed(arguments: &str) -> serde_json::Value {
    match serde_json::from_str(arguments) {
        Ok(object @ serde_json::Value::Object(_)) => object,
        _ if arguments.trim().is_empty() => json!({}),
        _ => arguments.into(),
    }
}
