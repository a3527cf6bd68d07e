//! The model's own log-probabilities, before any penalty, bias, temperature or filter.

use fearless_simd::{Level, dispatch};

use crate::pile::Pile;
use crate::row::{Draft, Row};
use crate::weights::Weights;
use crate::{LogprobParams, NotFinite, Scratch};

/// Up to this many requested tokens are ranked by a pass each.
const FEW_TOKENS: usize = 16;

/// A token's standing at one position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Logprob {
    /// The token.
    pub token: u32,
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// One more than the number of likelier tokens.
    pub rank: u32,
}

/// The tokens that [`LogprobParams`] asked about, at one position.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Alternatives {
    /// The likeliest tokens, best first; ties go to the lower id.
    pub top: Vec<Logprob>,
    /// One entry for each of `token_ids`, in their order.
    pub requested: Vec<Logprob>,
}

/// The report on a position at which a token stands.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    /// The token that stands there. It equals its entry among the alternatives, if it has one.
    pub actual: Logprob,
    /// The other tokens asked about.
    pub alternatives: Alternatives,
}

impl LogprobParams {
    /// The report on the position that `logits` predict, where `token` stands.
    pub fn score(&self, logits: &[f32], token: u32, scratch: &mut Scratch) -> Result<TokenLogprobs, NotFinite> {
        let softmax = LogSoftmax::new(logits, Draft::new(logits, None, &mut scratch.row).finish()?);
        Ok(TokenLogprobs { actual: softmax.of(token), alternatives: softmax.alternatives(self, &mut scratch.pile) })
    }

    /// The report on the position that `logits` predict, where no token stands yet.
    pub fn alternatives(&self, logits: &[f32], scratch: &mut Scratch) -> Result<Alternatives, NotFinite> {
        let softmax = LogSoftmax::new(logits, Draft::new(logits, None, &mut scratch.row).finish()?);
        Ok(softmax.alternatives(self, &mut scratch.pile))
    }
}

struct LogSoftmax<'a> {
    logits: &'a [f32],
    row: Row<'a>,
    log_total: f32,
}

impl<'a> LogSoftmax<'a> {
    fn new(logits: &'a [f32], row: Row<'a>) -> Self {
        Self { logits, row, log_total: Weights::new(row, 1.0).total().ln() as f32 }
    }

    fn alternatives(&self, params: &LogprobParams, pile: &mut Pile) -> Alternatives {
        let requested = match params.token_ids.len() {
            ..=FEW_TOKENS => params.token_ids.iter().map(|&token| self.of(token)).collect(),
            _ => self.of_many(&params.token_ids, pile),
        };
        Alternatives { top: self.top(params.top.min(self.logits.len()), pile), requested }
    }

    fn of(&self, token: u32) -> Logprob {
        self.ranked(token, self.row.count_above(self.logits[token as usize]) + 1)
    }

    /// Splits the logits at the tokens' median, and then each half at its own: passes in the logarithm of their number.
    fn of_many(&self, tokens: &[u32], pile: &mut Pile) -> Vec<Logprob> {
        let mut entries: Vec<_> = tokens.iter().map(|&token| self.ranked(token, 0)).collect();
        let logit = |entry: &Logprob| self.logits[entry.token as usize];
        let mut best_first: Vec<_> = entries.iter_mut().collect();
        best_first.sort_unstable_by(|a, b| logit(b).total_cmp(&logit(a)));
        let mut logits = self.logits.to_vec();
        // Some entries, the logits that may exceed theirs, and how many others exceed them all.
        let mut parts = vec![(&mut best_first[..], &mut logits[..], 0)];
        pile.reset(self.row);
        while let Some((entries, logits, outside)) = parts.pop() {
            let (better, rest) = entries.split_at_mut(entries.len() / 2);
            let Some((median, worse)) = rest.split_first_mut() else { continue };
            let above = dispatch!(Level::new(), simd => pile.partition(simd, logits, logit(median)));
            median.rank = (outside + above + 1) as u32;
            let (greater, lesser) = logits.split_at_mut(above);
            parts.extend([(better, greater, outside), (worse, lesser, outside + above)]);
        }
        entries
    }

    fn ranked(&self, token: u32, rank: u32) -> Logprob {
        Logprob { token, logprob: (self.logits[token as usize] - self.row.max) - self.log_total, rank }
    }

    fn top(&self, count: usize, pile: &mut Pile) -> Vec<Logprob> {
        if count == 0 {
            return Vec::new();
        }
        let mut best: Vec<_> = self.row.tokens_from(pile.kth_greatest(self.row, count)).collect();
        best.sort_by(|a, b| b.1.partial_cmp(&a.1).expect("a row has no NaN"));
        let rank = |logit| best.partition_point(|&(_, other)| other > logit) as u32 + 1;
        best[..count].iter().map(|&(token, logit)| self.ranked(token, rank(logit))).collect()
    }
}
