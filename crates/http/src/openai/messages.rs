//! Chat messages and tools.

use russet_service::{Content, Conversation, Error, Field, Message, Part, Tool, ToolCall, limits};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::error::{ApiError, Result};
use crate::images;
use crate::input::TextOrList;
use crate::object::{groups, shorten};
use crate::turns::Rendering;

groups! {
    pub struct Chat {
        input: Input,
        rendering: Rendering,
    }
}

#[derive(Deserialize, JsonSchema)]
struct Input {
    #[schemars(length(min = 1, max = limits::MESSAGES))]
    messages: Option<Vec<WireMessage>>,
    #[schemars(length(max = limits::TOOLS))]
    tools: Option<Vec<WireTool>>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "ChatTool")]
struct WireTool {
    #[schemars(required)]
    function: Option<Function>,
}

#[derive(Deserialize, JsonSchema)]
struct Function {
    name: String,
    description: Option<String>,
    /// The JSON Schema of an object.
    parameters: Option<Value>,
    /// Whether the arguments are forced to match `parameters`.
    strict: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "ChatMessage")]
struct WireMessage {
    #[schemars(extend("enum" = ["system", "developer", "user", "assistant", "tool"]))]
    role: String,
    content: Option<TextOrList<WirePart>>,
    name: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<WireCall>>,
    tool_call_id: Option<String>,
    #[schemars(skip)]
    function_call: Option<IgnoredAny>,
    #[schemars(skip)]
    audio: Option<IgnoredAny>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "EarlierCall")]
struct WireCall {
    id: Option<String>,
    function: CalledFunction,
}

#[derive(Deserialize, JsonSchema)]
struct CalledFunction {
    name: String,
    /// JSON text, or the object itself as transformers' conversations have it.
    arguments: Option<Value>,
}

/// A text or an image.
#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "ContentPart")]
pub struct WirePart {
    #[serde(rename = "type")]
    #[schemars(extend("examples" = ["text", "image_url", "input_text", "input_image"]))]
    kind: String,
    #[serde(alias = "refusal")]
    pub text: Option<String>,
    /// A URL, or an object with one in `url`.
    image_url: Option<Value>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Chat {
    /// The conversation, if there are `messages`.
    pub fn conversation(self) -> Result<Option<Conversation>> {
        let Some(messages) = self.input.messages else { return Ok(None) };
        let messages = messages.into_iter().enumerate().map(message).collect::<Result<_>>()?;
        let tools = self.input.tools.into_iter().flatten().enumerate().map(tool).collect::<Result<_>>()?;
        self.rendering.conversation(messages, tools, None).map(Some)
    }
}

fn tool((index, tool): (usize, WireTool)) -> Result<Tool> {
    let problem = "has no `function`, and this server takes no other kind of tool";
    let Function { name, description, parameters, strict } =
        tool.function.ok_or_else(|| ApiError::invalid(format!("tools[{index}]"), problem))?;
    Ok(Tool { name, description, parameters, strict })
}

fn call(WireCall { id, function }: WireCall) -> ToolCall {
    let arguments = match function.arguments {
        Some(Value::String(text)) => text,
        Some(object) => object.to_string(),
        None => String::new(),
    };
    ToolCall { id: id.unwrap_or_default(), name: function.name, arguments }
}

fn message((index, message): (usize, WireMessage)) -> Result<Message> {
    let unimplemented = [
        ("function_call", "the API that `tool_calls` replaced", message.function_call.is_some()),
        ("audio", "audio", message.audio.is_some()),
    ];
    if let Some((name, feature, _)) = unimplemented.into_iter().find(|&(_, _, present)| present) {
        return Err(Error::unsupported(Field::Other(name), feature).into());
    }
    let content = match message.content {
        None => Content::Text(String::new()),
        Some(TextOrList::Text(text)) => Content::Text(text),
        list => Content::Parts(parts(list, &format!("messages[{index}].content"))?),
    };
    Ok(Message {
        role: message.role.parse().map_err(Error::from)?,
        content,
        name: message.name,
        reasoning: [message.reasoning, message.reasoning_content].into_iter().flatten().find(|text| !text.is_empty()),
        tool_calls: message.tool_calls.into_iter().flatten().map(call).collect(),
        tool_call_id: message.tool_call_id,
    })
}

/// The parts of the content at `path`, in chat's spelling or that of Responses.
pub fn parts(content: Option<TextOrList<WirePart>>, path: &str) -> Result<Vec<Part>> {
    match content {
        Some(TextOrList::List(list)) => {
            list.into_iter().enumerate().map(|(place, wire)| part(wire, || format!("{path}[{place}]"))).collect()
        }
        Some(TextOrList::Text(text)) => Ok(vec![Part::Text(text)]),
        None => Ok(Vec::new()),
    }
}

fn part(WirePart { kind, text, image_url, rest }: WirePart, field: impl Fn() -> String) -> Result<Part> {
    match kind.as_str() {
        "text" | "input_text" | "output_text" | "refusal" => {
            text.map(Part::Text).ok_or_else(|| ApiError::invalid(field(), "has no `text`"))
        }
        "image_url" | "input_image" | "image" => {
            images::refuse_resizing(&rest, &field)?;
            let given = [("image_url", image_url.as_ref()), ("image", rest.get("image")), ("url", rest.get("url"))];
            let given = given.into_iter().find_map(|(key, image)| Some((key, image?)));
            let (key, image) = given.ok_or_else(|| ApiError::invalid(field(), "has no `image_url`"))?;
            images::source(image, || format!("{}.{key}", field())).map(Part::Image)
        }
        _ => {
            let problem = format!("has the type {:?}, but this server reads only text and images", shorten(&kind));
            Err(ApiError::invalid(field(), &problem))
        }
    }
}
