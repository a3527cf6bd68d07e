//! The body of `/generate`, translated for the service.

use russet_service::{Field, Params, Prompt, Request, limits};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::constraint::Constraints;
use crate::error::{ApiError, Result};
use crate::input::{OneOrMany, TokenLists};
use crate::object::{Fields, Object, groups};
use crate::params::{self, Parameters, Spelling, check_id, default_limit};
use crate::{body, images, unsupported};

const MAX_NEW_TOKENS: i64 = 128;

groups! {
    /// One of `text` and `input_ids`. A field that takes a list takes one value for all prompts, or one for each.
    #[schemars(example = json!({"text": "Three apples:", "sampling_params": {"max_new_tokens": 8}}))]
    pub struct GenerateRequest {
        own: Own,
        #[schemars(skip)]
        misplaced: Constraints,
    }
}

#[derive(Deserialize, JsonSchema)]
struct Own {
    text: Option<OneOrMany<String>>,
    input_ids: Option<TokenLists>,
    /// An image's URL, a list of them, or a list with either for each prompt.
    #[serde(default)]
    image_data: Value,
    rid: Option<OneOrMany<String>>,
    stream: Option<bool>,
    /// Whether a stream reports `prompt_progress` during prefill.
    return_progress: Option<bool>,
    #[schemars(with = "Option<OneOrMany<Parameters>>")]
    sampling_params: Option<OneOrMany<Box<RawValue>>>,
    return_logprob: Option<OneOrMany<bool>>,
    /// The first prompt token that is reported; -1 for none.
    logprob_start_len: Option<OneOrMany<i64>>,
    top_logprobs_num: Option<OneOrMany<i64>>,
    token_ids_logprob: Option<TokenLists>,
    return_text_in_logprobs: Option<bool>,
    /// Only prompts with the same `cache_salt` and `extra_key` share the prefix cache.
    cache_salt: Option<OneOrMany<String>>,
    extra_key: Option<OneOrMany<String>>,
}

/// What a request says about its reply.
pub struct Format {
    pub stream: bool,
    /// Whether the prompts came as a list.
    pub batch: bool,
    pub token_text: bool,
    pub prompts: Vec<PromptFormat>,
    prompt_field: &'static str,
    constraint_field: &'static str,
}

/// What is reported about one prompt.
pub struct PromptFormat {
    pub id: Option<String>,
    pub logprobs: bool,
    pub top: bool,
    pub requested: bool,
}

impl body::Format for Format {
    fn spell(&self, field: Field) -> Option<&'static str> {
        match field {
            Field::Prompt => Some(self.prompt_field),
            Field::Images => Some("image_data"),
            Field::Constraint => Some(self.constraint_field),
            Field::MaxTokens => Some("max_new_tokens"),
            Field::MinTokens => Some("min_new_tokens"),
            Field::Logprobs if !self.prompts.iter().any(|prompt| prompt.top) => Some("return_logprob"),
            Field::Logprobs | Field::PromptLogprobs => Some("top_logprobs_num"),
            Field::LogprobTokenIds => Some("token_ids_logprob"),
            _ => None,
        }
    }
}

/// A field that holds one value for all prompts, or one for each.
struct PerPrompt<T>(Vec<T>);

impl<T> PerPrompt<T> {
    fn new<const DEPTH: usize>(field: &str, given: Option<OneOrMany<T, DEPTH>>, prompts: usize) -> Result<Self> {
        match given {
            Some(OneOrMany::Many(values)) if values.len() != prompts => {
                let problem =
                    format!("has {} entries for {prompts} prompts; send one value, or one for each", values.len());
                Err(ApiError::invalid(field, &problem))
            }
            given => Ok(Self(given.map(OneOrMany::into_vec).unwrap_or_default())),
        }
    }

    /// Refuses one value whose copies, one for each prompt, would be larger than any request.
    fn check_copies(&self, field: &str, prompts: usize, bytes: impl Fn(&T) -> usize) -> Result<()> {
        match &self.0[..] {
            [value] if bytes(value).saturating_mul(prompts) > limits::request_bytes(false) => Err(ApiError::invalid(
                field,
                "is too large to repeat for each prompt; shorten it, or send fewer prompts",
            )),
            _ => Ok(()),
        }
    }

    fn get(&self, prompt: usize) -> Option<&T> {
        self.0.get(prompt).or(self.0.first())
    }
}

pub fn translate(request: GenerateRequest, body: &Object, server_limit: Option<usize>) -> Result<(Request, Format)> {
    unsupported::refuse(body, &[unsupported::GENERATION, unsupported::RAW])?;
    if let Some((field, _)) = request.misplaced.only(body, None)? {
        return Err(ApiError::invalid(field, "belongs in `sampling_params`"));
    }
    let fields = request.own;
    let (prompt_field, batch, prompts): (_, _, Vec<_>) = match (fields.text, fields.input_ids) {
        (Some(text), None) => ("text", text.is_many(), text.into_vec().into_iter().map(Prompt::Text).collect()),
        (None, Some(ids)) => ("input_ids", ids.is_many(), ids.into_vec().into_iter().map(Prompt::Tokens).collect()),
        _ => return Err(ApiError::invalid("text", "or `input_ids` is required, but not both")),
    };
    let count = prompts.len();
    let images = images::per_prompt(&fields.image_data, count)?;
    let prompts = prompts.into_iter().zip(images).map(|(prompt, images)| Prompt::with_images(prompt, images)).collect();
    let ids = PerPrompt::new("rid", fields.rid, count)?;
    ids.0.iter().try_for_each(|id| check_id("rid", id))?;
    let stream = fields.stream == Some(true);
    let wishes = Wishes {
        sampling: PerPrompt::new("sampling_params", fields.sampling_params, count)?,
        salts: PerPrompt::new("cache_salt", fields.cache_salt, count)?,
        keys: PerPrompt::new("extra_key", fields.extra_key, count)?,
        logprobs: PerPrompt::new("return_logprob", fields.return_logprob, count)?,
        start: PerPrompt::new("logprob_start_len", fields.logprob_start_len, count)?,
        top: PerPrompt::new("top_logprobs_num", fields.top_logprobs_num, count)?,
        token_ids: PerPrompt::new("token_ids_logprob", fields.token_ids_logprob, count)?,
        progress: stream && fields.return_progress == Some(true),
    };
    wishes.check()?;
    let each = (0..wishes.variants()).map(|prompt| wishes.params(prompt, body, server_limit));
    let (params, spellings): (Vec<_>, Vec<_>) = each.collect::<Result<_>>()?;
    let mut constraint_fields: Vec<_> =
        spellings.iter().filter_map(|spelling| spelling.of(Field::Constraint)).collect();
    constraint_fields.dedup();

    let format_of = |(prompt, params): (usize, &Params)| PromptFormat {
        id: ids.get(prompt).map(|id| if ids.0.len() == count { id.clone() } else { format!("{id}_{prompt}") }),
        logprobs: params.logprobs.is_some(),
        top: params.logprobs.is_some_and(|count| count != 0),
        requested: !params.logprob_token_ids.is_empty(),
    };
    let format = Format {
        stream,
        batch,
        token_text: fields.return_text_in_logprobs == Some(true),
        prompts: params.iter().cycle().take(count).enumerate().map(format_of).collect(),
        prompt_field,
        constraint_field: if let [only] = constraint_fields[..] { only } else { "sampling_params" },
    };
    let id = Some(ids.0.join(",")).filter(|id| !id.is_empty());
    Ok((Request { prompts, params, timeout: None, id }, format))
}

/// This API states its own defaults, which take the place of the model's.
fn sampling_params(object: &Object, server_limit: Option<usize>) -> Result<(Params, Spelling)> {
    unsupported::refuse(object, &[unsupported::GENERATION, unsupported::IMAGE_DATA, unsupported::RAW])?;
    let (mut params, spelling) = Parameters::read(object)?.translate(object, None)?;
    if params.top_k == Some(0) {
        return Err(ApiError::invalid("top_k", "must be at least 1, or -1 to keep every token"));
    }
    params.temperature.get_or_insert(1.0);
    params.top_k.get_or_insert(-1);
    params.top_p.get_or_insert(1.0);
    params.min_p.get_or_insert(0.0);
    params.repetition_penalty.get_or_insert(1.0);
    default_limit(&mut params, server_limit, MAX_NEW_TOKENS);
    Ok((params, spelling))
}

/// The fields that make up each prompt's parameters.
struct Wishes {
    sampling: PerPrompt<Box<RawValue>>,
    salts: PerPrompt<String>,
    keys: PerPrompt<String>,
    logprobs: PerPrompt<bool>,
    start: PerPrompt<i64>,
    top: PerPrompt<i64>,
    token_ids: PerPrompt<Vec<u32>>,
    progress: bool,
}

impl Wishes {
    /// One if all prompts have the same parameters, and otherwise one for each.
    fn variants(&self) -> usize {
        let Self { sampling, salts, keys, logprobs, start, top, token_ids, .. } = self;
        let lengths = [
            sampling.0.len(),
            salts.0.len(),
            keys.0.len(),
            logprobs.0.len(),
            start.0.len(),
            top.0.len(),
            token_ids.0.len(),
        ];
        lengths.into_iter().fold(1, usize::max)
    }

    fn check(&self) -> Result<()> {
        let copies = self.variants();
        if copies > 1 {
            self.sampling.check_copies("sampling_params", copies, |json| json.get().len())?;
            self.salts.check_copies("cache_salt", copies, String::len)?;
            self.keys.check_copies("extra_key", copies, String::len)?;
            self.token_ids.check_copies("token_ids_logprob", copies, |ids| size_of_val(&ids[..]))?;
        }
        // Without `return_logprob` these would silently report nothing.
        let asked = [
            ("logprob_start_len", self.start.0.iter().any(|&start| start != -1)),
            ("top_logprobs_num", self.top.0.iter().any(|&top| top != 0)),
            ("token_ids_logprob", self.token_ids.0.iter().any(|ids| !ids.is_empty())),
        ];
        match asked.into_iter().find(|&(_, asked)| asked) {
            Some((field, _)) if !self.logprobs.0.contains(&true) => {
                Err(ApiError::invalid(field, "needs `return_logprob` to be true"))
            }
            _ => Ok(()),
        }
    }

    fn params(&self, prompt: usize, body: &Object, server_limit: Option<usize>) -> Result<(Params, Spelling)> {
        let json = self.sampling.get(prompt).map_or("{}", |json| json.get());
        if prompt >= self.sampling.0.len() {
            body.count("sampling_params", json)?;
        }
        let (mut params, spelling) = sampling_params(&body.within("sampling_params.", json)?, server_limit)?;
        let salt = params::salt(self.salts.get(prompt).cloned(), self.keys.get(prompt).cloned());
        (params.cache_salt, params.progress) = (params::salt(salt, params.cache_salt.take()), self.progress);
        if self.logprobs.get(prompt) == Some(&true) {
            let top = self.top.get(prompt).copied().unwrap_or(0);
            let start = self.start.get(prompt).copied().filter(|&start| start != -1);
            (params.logprobs, params.prompt_logprobs, params.prompt_logprobs_start) =
                (Some(top), start.map(|_| top), start);
            params.logprob_token_ids = self.token_ids.get(prompt).cloned().unwrap_or_default();
        }
        Ok((params, spelling))
    }
}
