//! The body of `/v1/responses`, translated for the service.

use russet_service::{Error, Field, Params, Prompt, Request};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::echo::Echo;
use super::items::{self, Item};
use super::tools::{self, Offered, WireTool};
use crate::constraint::{self, OutputFormat};
use crate::error::Result;
use crate::input::TextOrList;
use crate::object::{Object, groups, required};
use crate::params::{Parameters, Spelling};
use crate::turns::Rendering;
use crate::{body, openai, unsupported};

groups! {
    /// OpenAI's request, with the sampling, stopping and constraint fields of chat completions. Nothing is stored.
    #[schemars(example = json!({"input": "Name three apples.", "max_output_tokens": 8}))]
    pub struct ResponseRequest {
        // It comes first, so that the others describe the fields that they share with it.
        echo: Echo,
        own: Own,
        rendering: Rendering,
        parameters: Parameters,
    }
}

#[derive(Deserialize, JsonSchema)]
struct Own {
    #[schemars(required)]
    input: Option<TextOrList<Item>>,
    instructions: Option<String>,
    tools: Option<Vec<WireTool>>,
    /// `auto`, `none`, `required`, or an object with a tool's `name`.
    #[serde(default)]
    #[schemars(example = &"required")]
    tool_choice: Value,
    text: Option<TextOptions>,
    include: Option<Vec<String>>,
    stream: Option<bool>,
    /// Whether a stream reports `prompt_progress` during prefill.
    return_progress: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct TextOptions {
    format: Option<OutputFormat>,
    #[schemars(extend("enum" = ["medium", null]))]
    verbosity: Option<String>,
}

/// What a request says about its reply.
pub struct Format {
    pub stream: bool,
    pub echo: Echo,
    pub offered: Offered,
    spelling: Spelling,
}

impl body::Format for Format {
    fn spell(&self, field: Field) -> Option<&'static str> {
        match field {
            Field::Prompt | Field::Messages => Some("input"),
            _ => self.spelling.of(field),
        }
    }
}

/// `echo_limit` bounds the bytes of each field that the reply repeats.
pub fn translate(request: ResponseRequest, body: &Object, echo_limit: usize) -> Result<(Request, Format)> {
    let lacking = [unsupported::GENERATION, unsupported::IMAGE_DATA, unsupported::BLOCKS, unsupported::RESPONSES];
    unsupported::refuse(body, &lacking)?;
    let ResponseRequest { echo, own, rendering, parameters } = request;
    echo.check(echo_limit)?;
    let text = own.text.unwrap_or_default();
    if text.verbosity.is_some_and(|verbosity| verbosity != "medium") {
        return Err(Error::unsupported(Field::Other("text.verbosity"), "control of verbosity").into());
    }
    if own.include.iter().flatten().any(|wanted| wanted == "message.output_text.logprobs") {
        return Err(Error::unsupported(Field::Other("include"), "logprobs on this route").into());
    }
    let messages = items::messages(own.instructions, required("input", own.input)?)?;
    let (tools, offered) = tools::flatten(own.tools.unwrap_or_default())?;
    let conversation = rendering.conversation(messages, tools, None)?;

    let (params, spelling) = parameters.translate(body, constraint::format(body, "text.format", text.format)?)?;
    let (stream, choice) = (own.stream == Some(true), &own.tool_choice);
    let named = choice["name"].as_str().map(|name| tools::full_name(choice["namespace"].as_str(), name));
    let params = Params {
        tool_choice: openai::tool_choice(choice, named)?,
        progress: stream && own.return_progress == Some(true),
        ..params
    };
    Ok((Request::new(Prompt::Chat(conversation), params), Format { stream, echo, offered, spelling }))
}
