//! The size of a request's prompts, before any work is done on them.

use russet_chat::{Conversation, ImageSource};
use serde_json::Value;

use crate::error::at_most;
use crate::{Constraint, Error, Field, Params, Prompt, limits};

/// The most bytes of text in a small request.
const SMALL_BYTES: usize = 16 << 10;
/// The bytes of text that take about as long to prepare as an empty message, and as an empty prompt.
const MESSAGE_BYTES: usize = 64;
const PROMPT_BYTES: usize = 256;

/// How much a request's prompts hold, measured without rendering or tokenizing them.
#[derive(Debug)]
pub(crate) struct Size {
    field: Field,
    prompts: usize,
    messages: usize,
    bytes: usize,
    /// The bytes of the longest prompt.
    longest: usize,
    tokens: usize,
    /// The field that holds the images.
    pub(crate) image_field: Field,
    /// How many images there are, counting one as often as it is shown.
    image_count: usize,
    pub(crate) images: Vec<ImageSource>,
    /// The bytes of its parameters.
    other_bytes: usize,
}

impl Size {
    pub(crate) fn of<'a>(prompts: impl IntoIterator<Item = &'a Prompt>) -> Self {
        let mut size = Self::of_tokens(0, Field::Prompt);
        for prompt in prompts {
            size.field = prompt.field();
            size.prompts += 1;
            let bytes_before = size.bytes;
            size.add(prompt);
            for image in prompt.images() {
                (size.image_field, size.image_count) = (prompt.image_field(), size.image_count + 1);
                size.images.push(image.clone());
            }
            size.longest = size.longest.max(size.bytes - bytes_before);
        }
        size
    }

    fn add(&mut self, prompt: &Prompt) {
        match prompt {
            Prompt::Text(text) => self.bytes += text.len(),
            Prompt::Tokens(ids) => self.tokens += ids.len(),
            Prompt::Chat(conversation) => {
                self.messages += conversation.messages.len();
                self.bytes += conversation_bytes(conversation);
            }
            Prompt::WithImages(prompt, _) => self.add(prompt),
        }
    }

    pub(crate) fn of_tokens(tokens: usize, field: Field) -> Self {
        let (prompts, messages, bytes, longest, image_count, images, other_bytes) = Default::default();
        let image_field = Field::Images;
        Self { field, prompts, messages, bytes, longest, tokens, image_field, image_count, images, other_bytes }
    }

    pub(crate) fn with_params(self, params: &[Params]) -> Self {
        Self { other_bytes: self.other_bytes + params.iter().map(params_bytes).sum::<usize>(), ..self }
    }

    /// The size once each prompt has been joined with `shared`.
    pub(crate) fn each_joined_with(self, shared: Self) -> Self {
        let grown = |own: usize, shared: usize| own.saturating_add(shared.saturating_mul(self.prompts));
        let (bytes, tokens) = (grown(self.bytes, shared.bytes), grown(self.tokens, shared.tokens));
        let (image_count, images) =
            (grown(self.image_count, shared.image_count), [self.images, shared.images].concat());
        Self { bytes, tokens, longest: self.longest + shared.bytes, image_count, images, ..self }
    }

    pub(crate) fn check(&self, context_length: usize) -> Result<(), Error> {
        let (longest, limit) = (self.longest, limits::prompt_bytes(context_length));
        if longest > limit {
            let problem = format!("has {longest} bytes of text, but the limit for one prompt is {limit}; shorten it");
            return Err(Error::too_long(self.field, problem));
        }
        at_most(self.field, self.prompts, limits::PROMPTS, "entries")?;
        at_most(self.field, self.messages, limits::MESSAGES, "messages")?;
        at_most(self.field, self.bytes, limits::TEXT_BYTES, "bytes of text in all")?;
        at_most(self.image_field, self.image_count, limits::IMAGES, "images in all")?;
        at_most(self.field, self.tokens, limits::TOKENS, "tokens in all")
    }

    /// Whether preparing takes about as long as handing the work to another thread would.
    pub(crate) fn is_small(&self) -> bool {
        let overhead = self.messages * MESSAGE_BYTES + self.prompts * PROMPT_BYTES;
        self.image_count == 0 && self.bytes + self.tokens + self.other_bytes + overhead <= SMALL_BYTES
    }
}

fn params_bytes(params: &Params) -> usize {
    let texts = |texts: &[String]| texts.iter().map(|text| text.len() + 1).sum::<usize>();
    let constraint = match &params.constraint {
        Some(Constraint::JsonSchema(schema)) => value_bytes(schema),
        Some(Constraint::Regex(source) | Constraint::Grammar(source)) => source.len(),
        Some(Constraint::Choice(choices)) => texts(choices),
        Some(Constraint::JsonObject) | None => 0,
    };
    let allowed = params.allowed_token_ids.as_deref().unwrap_or_default();
    let ids = [allowed, &params.stop_token_ids, &params.logprob_token_ids].map(size_of_val).iter().sum::<usize>();
    let salt = params.cache_salt.as_ref().map_or(0, String::len);
    constraint + texts(&params.stop) + size_of_val(&params.logit_bias[..]) + ids + salt
}

fn conversation_bytes(conversation: &Conversation) -> usize {
    let messages = conversation.messages.iter().flat_map(|message| {
        let calls = message.tool_calls.iter().flat_map(|call| [&call.id, &call.name, &call.arguments]);
        let fields = [&message.name, &message.reasoning, &message.tool_call_id].into_iter().flatten();
        message.content.texts().chain(calls.chain(fields).map(String::as_str))
    });
    let tools = conversation.tools.iter().flat_map(|tool| [Some(&*tool.name), tool.description.as_deref()]).flatten();
    let schemas = conversation.tools.iter().flat_map(|tool| &tool.parameters).map(value_bytes);
    // An empty text counts too, so that no list is free.
    messages.chain(tools).map(|text| text.len().max(1)).chain(schemas).sum::<usize>()
        + object_bytes(&conversation.template_kwargs)
}

fn object_bytes(object: &serde_json::Map<String, Value>) -> usize {
    object.iter().map(|(key, value)| key.len() + value_bytes(value)).sum()
}

fn value_bytes(value: &Value) -> usize {
    1 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(value_bytes).sum(),
        Value::Object(object) => object_bytes(object),
        _ => 0,
    }
}
