//! Requests and replies apart from any protocol, and what makes a reply right.

use fastrand::Rng;
use serde_json::{Value, json};

const WORDS: [&str; 16] = [
    "apple", "lamp", "the", "of", "ripens", "in", "autumn", "and", "keeps", "well", "été", "林檎", "42", "x<y", "\n",
    "?",
];
const COLOURS: [&str; 2] = ["russet", "green"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Chat,
    Completions,
    Responses,
    Messages,
    Generate,
    Score,
    Grpc,
}

impl Route {
    pub const ALL: [Self; 7] =
        [Self::Chat, Self::Completions, Self::Responses, Self::Messages, Self::Generate, Self::Score, Self::Grpc];
}

#[derive(Clone, Debug)]
pub struct Question {
    pub route: Route,
    pub stream: bool,
    /// Chooses the text, and seeds the sampling.
    pub seed: u64,
    /// The number of choices, or of items to score.
    pub n: usize,
    pub max_tokens: usize,
    pub temperature: f64,
    /// The number of alternatives, if logprobs are wanted.
    pub logprobs: Option<usize>,
    pub has_schema: bool,
    pub stop: Option<&'static str>,
    /// If not empty, the only tokens. So few make the reply repeat itself, which prompt lookup then drafts.
    pub allowed_tokens: Vec<u32>,
    pub salt: Salt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Salt {
    None,
    Shared,
    /// No other request has it.
    Own,
}

impl Question {
    pub fn random(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let route = random.choice(Route::ALL.into_iter().chain([Route::Grpc]).collect::<Vec<_>>()).unwrap();
        let is_rich = !matches!(route, Route::Responses | Route::Messages);
        let kind = if route == Route::Score { u8::MAX } else { random.u8(..6) };
        Self {
            route,
            stream: route != Route::Score && random.bool(),
            seed,
            n: if is_rich && random.u8(..4) == 0 { random.usize(2..=3) } else { 1 },
            max_tokens: if kind == 0 { 64 } else { random.usize(1..=48) },
            temperature: random.choice([0.0, 0.7, 1.0]).unwrap(),
            logprobs: (is_rich && random.u8(..3) == 0).then(|| random.usize(..=5)),
            has_schema: kind == 0,
            stop: (kind == 1).then(|| random.choice(["a", "e", " t"]).unwrap()),
            allowed_tokens: if kind == 2 { vec![70, 71] } else { Vec::new() },
            salt: random.choice([Salt::None, Salt::None, Salt::None, Salt::Shared, Salt::Own]).unwrap(),
        }
    }

    /// A short request that takes `places` in the queue.
    pub fn filling(places: usize) -> Self {
        let (route, salt) = (Route::Grpc, Salt::None);
        let (stream, seed, temperature, logprobs, has_schema, stop, allowed_tokens) = Default::default();
        Self {
            route,
            stream,
            seed,
            n: places,
            max_tokens: 1,
            temperature,
            logprobs,
            has_schema,
            stop,
            allowed_tokens,
            salt,
        }
    }

    /// A stream of more than the buffers hold, so that the engine has to pause it for a slow reader.
    pub fn flood(seed: u64) -> Self {
        Self { stream: true, seed, max_tokens: 400, temperature: 1.0, logprobs: Some(128), ..Self::filling(3) }
    }

    /// One of four texts, so that prompts share prefixes.
    pub fn system(&self) -> String {
        words(self.seed % 4, 10 + 8 * (self.seed as usize % 4))
    }

    pub fn user(&self) -> String {
        words(self.seed, 1 + self.seed as usize % 17)
    }

    pub fn prompt(&self) -> String {
        format!("{} {}", self.system(), self.user())
    }

    pub fn schema(&self) -> Option<String> {
        let properties = json!({"is_ripe": {"type": "boolean"}, "colour": {"enum": COLOURS}});
        let schema = json!({"type": "object", "properties": properties, "required": ["is_ripe", "colour"],
            "additionalProperties": false});
        self.has_schema.then(|| schema.to_string())
    }

    pub fn cache_salt(&self) -> Option<String> {
        match self.salt {
            Salt::None => None,
            Salt::Shared => Some("shared".into()),
            Salt::Own => Some(self.seed.to_string()),
        }
    }
}

fn words(seed: u64, count: usize) -> String {
    let mut random = Rng::with_seed(seed);
    (0..count).map(|_| random.choice(WORDS).unwrap()).collect::<Vec<_>>().join(" ")
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice {
    pub text: String,
    /// In its protocol's own word.
    pub finish: Option<String>,
    pub logprobs: Vec<f64>,
    /// Where a protocol has only the total, the first choice holds that.
    pub tokens: usize,
}

#[derive(Debug)]
pub struct Answer {
    pub choices: Vec<Choice>,
    /// Of the first choice's prompt.
    pub cached_tokens: usize,
}

impl Answer {
    pub fn empty(question: &Question) -> Self {
        Self { choices: vec![Choice::default(); question.n], cached_tokens: 0 }
    }

    /// Asserts all that can be known without a second run.
    pub fn check(&self, question: &Question) {
        let require = |holds: bool, rule: &str| assert!(holds, "{rule}: {question:?} got {self:?}");
        let is_cut = |choice: &Choice| matches!(choice.finish.as_deref(), Some("length" | "max_tokens" | "incomplete"));
        for choice in &self.choices {
            require(choice.finish.is_some(), "each choice finishes");
            require(choice.logprobs.iter().all(|&logprob| logprob <= 0.0), "logprobs are not positive");
            require(question.stop.is_none_or(|stop| !choice.text.contains(stop)), "a stop string stops");
            if question.has_schema && !is_cut(choice) {
                let object: Value = serde_json::from_str(&choice.text).unwrap_or_default();
                require(object["is_ripe"].is_boolean() && COLOURS.iter().any(|&it| object["colour"] == it), "schema");
            }
        }
        require(question.salt != Salt::Own || self.cached_tokens == 0, "nothing is reused across salts");
        if question.route != Route::Score {
            let (tokens, most) = (self.choices.iter().map(|it| it.tokens).sum(), question.n * question.max_tokens);
            require(if self.choices.iter().all(is_cut) { tokens == most } else { tokens <= most }, "the token limit");
            let logprobs: usize = self.choices.iter().map(|choice| choice.logprobs.len()).sum();
            require(logprobs == question.logprobs.map_or(0, |_| tokens), "one logprob for each token");
        }
    }

    /// The mean difference of the logprobs, if all else is equal.
    pub fn mean_error(&self, other: &Self) -> Option<f64> {
        let pairs = || self.choices.iter().zip(&other.choices);
        let alike = pairs().all(|(a, b)| (&a.text, &a.finish, a.tokens) == (&b.text, &b.finish, b.tokens));
        let logprobs = pairs().flat_map(|(a, b)| a.logprobs.iter().zip(&b.logprobs));
        let errors: Vec<_> = logprobs.map(|(a, b)| (a - b).abs()).collect();
        alike.then(|| errors.iter().sum::<f64>() / errors.len().max(1) as f64)
    }
}
