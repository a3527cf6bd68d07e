//! Prompts to token ids.

use std::path::Path;
use std::sync::Arc;

use russet_chat::{ChatTemplate, Formats, Opening, ReasoningFormat, Tokenizer, ToolFormat};
use russet_config::{ReasoningParser, Settings, ToolCallParser};

use crate::images::{Gallery, Inspected};
use crate::reply::check_tools;
use crate::service::Loaded;
use crate::{Error, Field, Prompt, StartError};

/// The checkpoint's tokenizer and template.
pub(crate) struct Text {
    pub(crate) tokenizer: Arc<Tokenizer>,
    /// The template, or why there is none. Raw prompts are served either way.
    pub(crate) template: Result<ChatTemplate, &'static str>,
    pub(crate) formats: Arc<Formats>,
}

/// How a prompt is to be encoded.
#[derive(Default)]
pub(crate) struct Encoding {
    pub(crate) add_special_tokens: Option<bool>,
    pub(crate) echo: bool,
    pub(crate) cache_salt: Option<Arc<str>>,
}

/// A prompt as the model reads it.
pub(crate) struct Encoded {
    pub(crate) ids: Vec<u32>,
    /// Its text, if it is to be echoed.
    pub(crate) echo: Option<String>,
    pub(crate) images: Vec<Arc<Inspected>>,
    /// Where other prompts are likely to part from it, if the engine has a use for that.
    pub(crate) turn_starts: Vec<usize>,
    /// Where it leaves the reply.
    pub(crate) opening: Opening,
}

impl Text {
    pub(crate) fn load(folder: &Path, settings: &Settings) -> Result<Self, StartError> {
        let tokenizer = Arc::new(Tokenizer::load(folder)?);
        let template = match ChatTemplate::load(folder, &tokenizer) {
            Ok(template) => template.ok_or("this model has none"),
            Err(error) => {
                tracing::warn!("chat requests will be refused: {error}");
                Err("this model's did not load, as the server's log explains")
            }
        };
        let source = template.as_ref().map_or("", ChatTemplate::tool_source);
        let (tools, reasoning) = formats(settings, source);
        let formats = Formats::new(tools, reasoning, source, tokenizer.vocabulary()).ok_or(StartError::MixedParsers)?;
        Ok(Self { tokenizer, template, formats: Arc::new(formats) })
    }

    fn template(&self) -> Result<&ChatTemplate, Error> {
        self.template.as_ref().map_err(|reason| {
            Error::invalid(Field::Messages, format!("needs a chat template, and {reason}; send a text prompt instead"))
        })
    }

    /// The ids, with one placeholder for each image, the text if it is to be echoed, and where it leaves the reply.
    fn encode(&self, prompt: &Prompt, encoding: &Encoding) -> Result<(Vec<u32>, Option<String>, Opening), Error> {
        let Encoding { add_special_tokens, echo, .. } = *encoding;
        let mut opening = Opening::default();
        let (ids, echo) = match prompt {
            Prompt::Tokens(ids) => (Ok(ids.clone()), echo.then(|| self.tokenizer.vocabulary().decode(ids, false))),
            Prompt::Text(text) => {
                (self.tokenizer.encode(text, add_special_tokens.unwrap_or(true)), echo.then(|| text.clone()))
            }
            Prompt::Chat(conversation) => {
                check_tools(conversation)?;
                let rendered = self.template()?.render(conversation, &self.tokenizer)?;
                opening = Opening::of(conversation, &rendered);
                let ids = self.tokenizer.encode_rendered(&rendered, add_special_tokens.unwrap_or(false));
                (ids, echo.then(|| rendered.text()))
            }
            Prompt::WithImages(raw, _) if matches!(**raw, Prompt::Text(_) | Prompt::Tokens(_)) => {
                return self.encode(raw, encoding);
            }
            Prompt::WithImages(..) => {
                let problem = "goes only with text or token ids; put a chat's images in its messages";
                return Err(Error::invalid(Field::Images, problem));
            }
        };
        Ok((ids.map_err(|error| Error::invalid(prompt.field(), error.to_string()))?, echo, opening))
    }
}

/// The formats that the settings name, or else that the template shows.
fn formats(settings: &Settings, template: &str) -> (Option<ToolFormat>, Option<ReasoningFormat>) {
    let tools = match settings.tool_call_parser {
        ToolCallParser::Auto => ToolFormat::detect(template),
        ToolCallParser::None => None,
        ToolCallParser::Hermes => Some(ToolFormat::Hermes),
        ToolCallParser::Qwen3Xml => Some(ToolFormat::Xml),
        ToolCallParser::Llama3Json => Some(ToolFormat::Llama),
        ToolCallParser::Mistral => Some(ToolFormat::Mistral),
        ToolCallParser::Harmony => Some(ToolFormat::Harmony),
    };
    let reasoning = match settings.reasoning_parser {
        ReasoningParser::Auto => ReasoningFormat::detect(template),
        ReasoningParser::None => None,
        ReasoningParser::Think => Some(ReasoningFormat::Think),
        ReasoningParser::Harmony => Some(ReasoningFormat::Harmony),
    };
    (tools, reasoning)
}

impl Loaded {
    pub(crate) fn encode(&self, prompt: &Prompt, encoding: &Encoding, gallery: &mut Gallery) -> Result<Encoded, Error> {
        let (tokenizer, field) = (&self.text.tokenizer, prompt.image_field());
        let (mut ids, echo, opening) = self.text.encode(prompt, encoding)?;
        let salt = &encoding.cache_salt;
        let inspected =
            prompt.images().map(|source| gallery.inspect(source, salt, field, self.images(field)?, tokenizer));
        let images = inspected.collect::<Result<Vec<_>, _>>()?;
        if !images.is_empty() {
            ids = self.images(field)?.place(ids, &images, prompt.field())?;
        }
        let turn_starts = match prompt {
            Prompt::Chat(conversation) if !self.engine.capabilities().resumes_anywhere => {
                self.text.template()?.turn_starts(conversation, &ids, tokenizer)
            }
            _ => Vec::new(),
        };
        Ok(Encoded { ids, echo, images, turn_starts, opening })
    }
}
