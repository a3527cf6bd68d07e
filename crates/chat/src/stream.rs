//! Generated tokens to text, reasoning and calls, as they come.

use std::sync::Arc;

use crate::reply::{Output, Parser};
use crate::stop::StopSearch;
use crate::{Piece, Reply, StopStrings, Vocabulary};

/// What a [`TextStream`] shows and where it ends.
#[derive(Clone, Debug, Default)]
pub struct StreamOptions {
    /// Whether special tokens add no text. One that is itself a stop string still stops, and a marker still marks.
    pub skip_special_tokens: bool,
    /// The answer ends where the first of these is complete. They are not looked for in reasoning or calls.
    pub stop: StopStrings,
    /// Whether the text keeps the stop string.
    pub include_stop: bool,
    /// A stop string that is complete within this many tokens is passed over.
    pub min_tokens: usize,
    /// What the output may hold besides text.
    pub reply: Reply,
}

/// Why a [`TextStream`] ended by itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    /// This stop string is complete.
    String(String),
    /// A second call started, where one is allowed.
    SecondCall,
}

/// What tokens add to a prompt. It is released as soon as it is certain: only an unfinished character and a possible
/// start of a stop string or a call are held back. Each token takes time in proportion to its own length.
#[derive(Debug)]
pub struct TextStream {
    vocabulary: Arc<Vocabulary>,
    parser: Parser,
    search: StopSearch,
    skip_special_tokens: bool,
    include_stop: bool,
    min_tokens: usize,
    tokens: usize,
    reasoning_tokens: usize,
    calls_left: usize,
    /// The first bytes of a character.
    unfinished: Vec<u8>,
    /// Text that has been searched but not released.
    held: String,
}

impl TextStream {
    /// A stream with no text yet.
    pub fn new(vocabulary: Arc<Vocabulary>, options: StreamOptions) -> Self {
        let StreamOptions { skip_special_tokens, stop, include_stop, min_tokens, reply } = options;
        Self {
            vocabulary,
            calls_left: if reply.single_call { 1 } else { usize::MAX },
            parser: Parser::new(reply),
            search: StopSearch::new(stop),
            skip_special_tokens,
            include_stop,
            min_tokens,
            tokens: 0,
            reasoning_tokens: 0,
            unfinished: Vec::new(),
            held: String::new(),
        }
    }

    /// Adds a token, and returns what became certain. After a [`Stop`] the stream is over, and nothing is left to
    /// [`finish`](Self::finish).
    pub fn push(&mut self, token: u32) -> (Vec<Piece>, Option<Stop>) {
        self.tokens += 1;
        let (mut parsed, was_reasoning) = (Output::default(), self.parser.is_reasoning());
        let hidden = self.skip_special_tokens && self.vocabulary.is_special(token);
        let bytes = self.vocabulary.bytes(token);
        let may_stop = hidden && !was_reasoning && self.tokens > self.min_tokens;
        if may_stop && let Some(stop) = self.search.exactly(bytes) {
            let (pieces, earlier) = self.finish(true);
            return (pieces, earlier.or(Some(Stop::String(stop))));
        }
        if self.parser.is_marker(token) {
            self.parse(self.unfinished.len(), &mut parsed);
            self.parser.push_marker(token, hidden, &mut parsed);
        } else if !hidden {
            self.unfinished.extend_from_slice(bytes);
            self.parse(self.unfinished.len() - unfinished_bytes(&self.unfinished), &mut parsed);
        }
        self.reasoning_tokens += usize::from(was_reasoning || self.parser.is_reasoning());
        self.release(parsed, false)
    }

    /// Ends the output, and returns all that was held back. An unfinished character becomes U+FFFD, which may complete
    /// a stop string. If the output was `cut` short, a call that is open is left as it is.
    pub fn finish(&mut self, cut: bool) -> (Vec<Piece>, Option<Stop>) {
        let mut parsed = Output::default();
        self.parse(self.unfinished.len(), &mut parsed);
        self.parser.finish(cut, &mut parsed);
        self.release(parsed, true)
    }

    /// How many of the tokens were reasoning, or the markers that open and close it.
    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    fn parse(&mut self, bytes: usize, parsed: &mut Output) {
        self.parser.push(&String::from_utf8_lossy(&self.unfinished[..bytes]), parsed);
        self.unfinished.drain(..bytes);
    }

    /// Cuts `parsed` at a stop, and holds back text that may start one unless this `is_last`.
    fn release(&mut self, parsed: Output, is_last: bool) -> (Vec<Piece>, Option<Stop>) {
        let mut out = Output::default();
        for piece in parsed.0 {
            let Piece::Text(text) = piece else {
                out.text(self.held.drain(..));
                self.search.restart();
                if matches!(piece, Piece::Call(_)) {
                    let Some(left) = self.calls_left.checked_sub(1) else { return (out.0, Some(Stop::SecondCall)) };
                    self.calls_left = left;
                }
                out.add(piece);
                continue;
            };
            let searched = self.held.len();
            self.held.push_str(&text);
            if let Some((end, stop)) = self.search.feed(&text, self.tokens > self.min_tokens) {
                out.text(self.held[..searched + end - if self.include_stop { 0 } else { stop.len() }].chars());
                return (out.0, Some(Stop::String(stop)));
            }
        }
        let undecided = if self.include_stop || is_last { 0 } else { self.search.undecided() };
        out.text(self.held.drain(..self.held.len().saturating_sub(undecided)));
        (out.0, None)
    }
}

/// How many bytes at the end start a character that more bytes could finish.
fn unfinished_bytes(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    if std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) { tail.len() } else { 0 }
}
