//! The three shapes of logprobs: chat's, completions' and vLLM's `prompt_logprobs`.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::hash::Hash;

use russet_service::{Candidate, Logprobs, Service, Token};
use schemars::JsonSchema;
use serde::{Serialize, Serializer};

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum ChoiceLogprobs<'a> {
    Chat {
        content: Vec<ChatToken<'a>>,
        refusal: (),
    },
    Completions {
        tokens: Vec<Cow<'a, str>>,
        token_logprobs: Vec<Option<f32>>,
        top_logprobs: Vec<Option<Entries<Cow<'a, str>, f32>>>,
        text_offset: Vec<usize>,
    },
}

#[derive(Serialize, JsonSchema)]
pub struct ChatToken<'a> {
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<ChatToken<'a>>>,
}

/// One entry for each prompt token, by token id; the first is null.
pub type PromptLogprobs<'a> = Vec<Option<Entries<u32, Ranked<'a>>>>;

#[derive(Serialize, JsonSchema)]
pub struct Ranked<'a> {
    logprob: f32,
    rank: u32,
    decoded_token: Cow<'a, str>,
}

/// A JSON object in a given order. The first of equal keys stays, so that the best token always does.
#[derive(JsonSchema)]
#[schemars(with = "BTreeMap<K, V>", inline, bound = "K: JsonSchema, V: JsonSchema", description = "")]
pub struct Entries<K, V>(Vec<(K, V)>);

impl<K: Serialize + Eq + Hash, V: Serialize> Serialize for Entries<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut seen = HashSet::with_capacity(self.0.len());
        serializer.collect_map(self.0.iter().filter(|(key, _)| seen.insert(key)).map(|(key, value)| (key, value)))
    }
}

/// Writes logprobs with `count` alternatives at each position.
#[derive(Clone, Copy)]
pub struct Speller<'a> {
    pub service: &'a Service,
    pub tokens_as_ids: bool,
    pub count: usize,
}

impl<'a> Speller<'a> {
    pub fn chat(self, tokens: &[Token]) -> ChoiceLogprobs<'a> {
        let entry = |id, logprob, top_logprobs| ChatToken {
            token: self.name(id),
            logprob,
            bytes: self.service.token_bytes(id),
            top_logprobs,
        };
        let content = tokens.iter().filter_map(|token| {
            let at = token.logprobs.as_ref()?;
            let top = self.alternatives(at).iter().map(|other| entry(other.id, other.logprob, None));
            Some(entry(token.id, at.logprob, Some(top.collect())))
        });
        ChoiceLogprobs::Chat { content: content.collect(), refusal: () }
    }

    /// `offset` counts the characters of the choice's earlier tokens, and is advanced past these.
    pub fn completions<'t>(
        self,
        tokens: impl Iterator<Item = &'t Token> + Clone,
        offset: &mut usize,
    ) -> ChoiceLogprobs<'a> {
        let top = |token: &Token| {
            let candidates = self.with_actual(token.id, token.logprobs.as_ref()?);
            Some(Entries(candidates.map(|candidate| (self.name(candidate.id), candidate.logprob)).collect()))
        };
        let start = |token: &Token| {
            let starts_character = |byte: &&u8| **byte & 0xc0 != 0x80;
            let characters = self.service.token_bytes(token.id).iter().filter(starts_character).count();
            std::mem::replace(offset, *offset + characters)
        };
        ChoiceLogprobs::Completions {
            tokens: tokens.clone().map(|token| self.name(token.id)).collect(),
            token_logprobs: tokens.clone().map(|token| token.logprobs.as_ref().map(|at| at.logprob)).collect(),
            top_logprobs: tokens.clone().map(top).collect(),
            text_offset: tokens.map(start).collect(),
        }
    }

    pub fn prompt(self, tokens: &[Token]) -> PromptLogprobs<'a> {
        let ranked = |Candidate { id, logprob, rank }| (id, Ranked { logprob, rank, decoded_token: self.name(id) });
        let entries =
            |token: &Token| Some(Entries(self.with_actual(token.id, token.logprobs.as_ref()?).map(ranked).collect()));
        tokens.iter().map(entries).collect()
    }

    /// The ids that were asked for replace the likeliest ones.
    fn alternatives(self, at: &Logprobs) -> &[Candidate] {
        if at.requested.is_empty() { &at.top[..self.count.min(at.top.len())] } else { &at.requested }
    }

    fn with_actual(self, id: u32, at: &Logprobs) -> impl Iterator<Item = Candidate> {
        self.alternatives(at).iter().copied().chain([Candidate { id, logprob: at.logprob, rank: at.rank }])
    }

    /// Part of a character is spelled as OpenAI does, `bytes:\xe2\x80`, so that such tokens remain distinct as keys.
    fn name(self, id: u32) -> Cow<'a, str> {
        if self.tokens_as_ids {
            return format!("token_id:{id}").into();
        }
        let bytes = self.service.token_bytes(id);
        str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()).into(), Cow::Borrowed)
    }
}
