//! Requests that follow real grammars, and suit any tiny checkpoint.

use russet_engine::{Reasoning, Request, SamplingParams};
use russet_grammar::{Compiler, Constraint, Lexicon};
use serde_json::json;

use super::{greedy, prompt};

/// Each ASCII character is the token of its code.
struct Ascii(Vec<u8>);

impl Lexicon for Ascii {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn bytes(&self, token: u32) -> &[u8] {
        std::slice::from_ref(&self.0[token as usize])
    }

    fn is_control(&self, _: u32) -> bool {
        false
    }

    fn encode(&self, text: &str) -> Vec<u32> {
        text.bytes().map(u32::from).collect()
    }
}

/// Requests to go with [`mixed_requests`](super::mixed_requests): a schema, a grammar and a regular expression, with
/// penalties, two choices, stop tokens and reasoning.
pub fn grammar_requests(max_tokens: usize) -> Vec<Request> {
    let compiler = Compiler::new(Ascii((0..128).collect()));
    let pet = json!({"type": "object", "required": ["name", "is tame"], "additionalProperties": false,
        "properties": {"name": {"type": "string", "maxLength": 3}, "is tame": {"type": "boolean"}}});
    let pets = Constraint::JsonSchema(json!({"type": "array", "items": pet, "minItems": 3}));
    let sums = Constraint::Grammar("root ::= [0-9] | \"sum(\" root \", \" root \")\"".into());
    let request = |constraint, length, sampling| Request {
        grammar: Some(compiler.compile(constraint, None).unwrap()),
        sampling,
        ..greedy(prompt(0, length), max_tokens)
    };
    let (plain, words) = (SamplingParams::default, Constraint::Regex("([a-c]{2} and )+".into()));
    let reasoning = Some(Reasoning { start: Vec::new(), end: 200, then: vec![10, 10], budget: Some(3) });
    let stopping =
        SamplingParams { stop_token_ids: vec![300], min_tokens: 9, logit_bias: vec![(300, 50.0)], ..plain() };
    vec![
        request(&pets, 60, SamplingParams { temperature: 0.0, ..plain() }),
        request(&pets, 55, SamplingParams { frequency_penalty: 0.5, ..plain() }),
        request(&pets, 55, SamplingParams { frequency_penalty: 0.5, choice: 1, ..plain() }),
        request(&sums, 62, SamplingParams { logit_bias: vec![(b's'.into(), 2.0)], ..plain() }),
        request(&words, 58, stopping),
        Request { reasoning: reasoning.clone(), ..request(&pets, 17, plain()) },
        Request { reasoning, ..greedy(prompt(0, 61), max_tokens) },
    ]
}
