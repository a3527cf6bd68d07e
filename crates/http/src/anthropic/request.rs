//! The body of `/v1/messages`, translated for the service.

use russet_service::{Conversation, Field, Params, Prompt, Request, Role, Tool, ToolChoice, limits};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::content::{self, Blocks, WireMessage};
use crate::constraint::{self, OutputFormat};
use crate::error::{ApiError, Result};
use crate::object::{Object, groups, required, shorten};
use crate::params::{Parameters, Spelling};
use crate::turns::{self, EFFORTS, Rendering, Thinking};
use crate::{body, unsupported};

groups! {
    /// Anthropic's request, with the sampling, stopping and constraint fields of chat completions.
    #[schemars(example = json!({"messages": [{"role": "user", "content": "Name three apples."}], "max_tokens": 8}))]
    pub struct MessagesRequest {
        prompt: CountTokensRequest,
        options: Options,
        parameters: Parameters,
    }
}

groups! {
    /// What the model reads.
    #[schemars(example = json!({"messages": [{"role": "user", "content": "Name three apples."}]}))]
    pub struct CountTokensRequest {
        input: Input,
        rendering: Rendering,
    }
}

/// What a request says about its reply.
pub struct Format {
    pub stream: bool,
    pub shows_thinking: bool,
    spelling: Spelling,
}

impl body::Format for Format {
    fn spell(&self, field: Field) -> Option<&'static str> {
        match field {
            Field::Prompt | Field::ContinueFinalMessage => Some("messages"),
            Field::Stop => Some("stop_sequences"),
            Field::ThinkingBudget => Some("thinking.budget_tokens"),
            _ => self.spelling.of(field),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
struct Input {
    system: Option<Blocks>,
    #[schemars(required, length(min = 1, max = limits::MESSAGES))]
    messages: Option<Vec<WireMessage>>,
    #[schemars(length(max = limits::TOOLS))]
    tools: Option<Vec<WireTool>>,
    output_config: Option<OutputConfig>,
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "MessagesTool")]
struct WireTool {
    #[serde(rename = "type")]
    #[schemars(extend("enum" = ["custom", null]))]
    kind: Option<String>,
    #[schemars(required)]
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Value>,
    input_examples: Option<Vec<Value>>,
    strict: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct Options {
    stream: Option<bool>,
    return_progress: Option<bool>,
    tool_choice: Option<WireToolChoice>,
    thinking: Option<Thinking>,
    /// The older place of `output_config.format`.
    output_format: Option<OutputFormat>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[schemars(rename = "MessagesToolChoice")]
struct WireToolChoice {
    #[serde(rename = "type")]
    mode: ToolMode,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum ToolMode {
    #[default]
    Auto,
    None,
    Any,
    Tool,
}

#[derive(Deserialize, JsonSchema)]
struct OutputConfig {
    #[schemars(extend("enum" = EFFORTS))]
    effort: Option<String>,
    format: Option<OutputFormat>,
}

/// A final message of the assistant's is the start of the reply.
pub fn conversation(
    CountTokensRequest { input, rendering }: CountTokensRequest,
    body: &Object,
) -> Result<Conversation> {
    unsupported::refuse(body, &[unsupported::TOKENIZE, unsupported::IMAGE_DATA, unsupported::MESSAGES])?;
    let sent = required("messages", input.messages)?;
    if sent.is_empty() {
        return Err(ApiError::invalid("messages", "is empty; send at least one"));
    }
    let messages = content::messages(input.system, sent)?;
    let is_prefilled = messages.last().is_some_and(|last| {
        last.role == Role::Assistant && last.tool_calls.is_empty() && last.content.texts().any(|text| !text.is_empty())
    });
    let tools = input.tools.into_iter().flatten().enumerate().map(tool).collect::<Result<_>>()?;
    let level = turns::effort("output_config.effort", input.output_config.and_then(|config| config.effort))?;
    let mut conversation = rendering.conversation(messages, tools, level)?;
    conversation.continue_final_message |= is_prefilled && conversation.add_generation_prompt != Some(true);
    Ok(conversation)
}

fn tool((index, tool): (usize, WireTool)) -> Result<Tool> {
    if let Some(kind) = tool.kind.filter(|kind| kind != "custom") {
        let problem = format!("is Anthropic's own {:?}; define a tool with an `input_schema` instead", shorten(&kind));
        return Err(ApiError::invalid(format!("tools[{index}]"), &problem));
    }
    let mut description = tool.description;
    for example in tool.input_examples.into_iter().flatten() {
        description.get_or_insert_default().push_str(&format!("\nExample input: {example}"));
    }
    let name = required(&format!("tools[{index}].name"), tool.name)?;
    Ok(Tool { name, description, parameters: tool.input_schema, strict: tool.strict })
}

pub fn translate(request: MessagesRequest, body: &Object) -> Result<(Request, Format)> {
    unsupported::refuse(body, &[unsupported::GENERATION, unsupported::BLOCKS])?;
    let MessagesRequest { mut prompt, options, parameters } = request;
    let format = prompt.input.output_config.as_mut().and_then(|config| config.format.take());
    let formats = [
        constraint::format(body, "output_config.format", format)?,
        constraint::format(body, "output_format", options.output_format)?,
    ];
    let (params, spelling) = parameters.translate(body, formats.into_iter().flatten())?;
    let (choice, stream) = (options.tool_choice.unwrap_or_default(), options.stream == Some(true));
    let shows_thinking = options.thinking.and_then(|thinking| thinking.display).as_deref() != Some("omitted");
    let params = Params {
        tool_choice: match choice.mode {
            ToolMode::Auto => ToolChoice::Auto,
            ToolMode::None => ToolChoice::None,
            ToolMode::Any => ToolChoice::Required,
            ToolMode::Tool => ToolChoice::Named(required("tool_choice.name", choice.name)?),
        },
        parallel_tool_calls: choice.disable_parallel_tool_use.map(|disable| !disable).or(params.parallel_tool_calls),
        progress: stream && options.return_progress == Some(true),
        ..params
    };
    let request = Request::new(Prompt::Chat(conversation(prompt, body)?), params);
    Ok((request, Format { stream, shows_thinking, spelling }))
}
