//! The unstreamed reply, which is the stream collected.

use std::sync::Arc;

use futures_util::TryStreamExt;

use crate::{Error, Event, EventKind, Finish, Generation, Passage, ToolCall, Usage};

/// A whole, unstreamed reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Completion {
    /// Every choice, in order.
    pub choices: Vec<Choice>,
    /// The sum over choices, with each prompt counted once.
    pub usage: Usage,
}

impl Completion {
    /// The sum of its events' [`numbers`](Event::numbers).
    pub fn numbers(&self) -> usize {
        let passages = self.choices.iter().flat_map(|choice| choice.prompt.iter().chain([&choice.output]));
        passages.map(Passage::numbers).chain(self.choices.iter().map(|choice| choice.finish.next_logprobs.len())).sum()
    }
}

/// The collected events of one choice.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// The prompt's token ids.
    pub prompt_token_ids: Arc<[u32]>,
    /// The prompt, when `echo` or `prompt_logprobs` asked for it.
    pub prompt: Option<Passage>,
    /// The answer's text, and all tokens.
    pub output: Passage,
    /// The reasoning.
    pub reasoning: String,
    /// The tool calls.
    pub tool_calls: Vec<ToolCall>,
    /// How it ended.
    pub finish: Finish,
}

/// A [`Choice`] so far.
#[derive(Clone, Default)]
struct Collected {
    prompt: Option<Passage>,
    output: Passage,
    reasoning: String,
    tool_calls: Vec<ToolCall>,
    finish: Option<Finish>,
}

impl Generation {
    /// Collects a stream from which nothing has been taken into the unstreamed reply.
    pub async fn complete(mut self) -> Result<Completion, Error> {
        let mut collected = vec![Collected::default(); self.choices()];
        while let Some(Event { choice, kind }) = self.try_next().await? {
            collected[choice].add(kind)?;
        }
        let choices = collected.into_iter().enumerate().map(|(choice, own)| own.whole(self.prompt_token_ids(choice)));
        Ok(Completion { choices: choices.collect::<Result<_, _>>()?, usage: self.usage() })
    }
}

impl Collected {
    fn add(&mut self, event: EventKind) -> Result<(), Error> {
        match event {
            EventKind::Progress(_) => {}
            EventKind::Prompt(passage) => self.prompt = Some(passage),
            EventKind::Delta(delta) => {
                self.output.text.push_str(&delta.text);
                self.output.tokens.extend(delta.tokens);
            }
            EventKind::Reasoning(text) => self.reasoning.push_str(&text),
            EventKind::Call { id, name, .. } => self.tool_calls.push(ToolCall { id, name, arguments: String::new() }),
            EventKind::Arguments { index, text } => {
                let problem = "the start of a call was taken from the stream";
                self.tool_calls.get_mut(index).ok_or_else(|| Error::internal(problem))?.arguments.push_str(&text);
            }
            EventKind::Finish(finish) => self.finish = Some(finish),
        }
        Ok(())
    }

    fn whole(self, prompt_token_ids: &Arc<[u32]>) -> Result<Choice, Error> {
        let Self { prompt, output, reasoning, tool_calls, finish } = self;
        let finish = finish.ok_or_else(|| Error::internal("the end of a choice was taken from the stream"))?;
        Ok(Choice { prompt_token_ids: Arc::clone(prompt_token_ids), prompt, output, reasoning, tool_calls, finish })
    }
}
