//! Handing a step to the device, and reading its result.

use mlx_rs::transforms::async_eval;
use mlx_rs::{Array, Dtype};
use russet_kernels::Output;

use crate::backend::Local;
use crate::ops::Result;
use crate::select::{Selected, select_tokens};
use crate::step::Step;

/// A step that is being evaluated.
pub struct Flight {
    /// The step's.
    pub(crate) number: u64,
    awaited: Awaited,
}

enum Awaited {
    Logits(Array),
    Tokens(Selected),
    Nothing { receipt: Array, selecting: bool },
}

/// Logits, read where MLX wrote them.
pub struct Logits(Local<Option<Array>>);

impl AsRef<[f32]> for Logits {
    fn as_ref(&self) -> &[f32] {
        self.0.0.as_ref().map_or(&[], Array::as_slice)
    }
}

impl Flight {
    /// Starts evaluating all that `step` has built. Every write to a buffer is part of it.
    pub(crate) fn start(step: &Step, logits: Option<Array>) -> Result<Self> {
        let awaited = match (logits, &step.selections) {
            (Some(logits), Some(selections)) => Awaited::Tokens(select_tokens(&logits, selections)?),
            (Some(logits), None) => Awaited::Logits(logits.as_dtype(Dtype::Float32)?),
            (None, selections) => Awaited::Nothing { receipt: step.receipt()?, selecting: selections.is_some() },
        };
        let flight = Self { number: step.number, awaited };
        async_eval(step.side_effects()?.iter().chain(flight.results()))?;
        Ok(flight)
    }

    fn results(&self) -> Vec<&Array> {
        match &self.awaited {
            Awaited::Logits(array) | Awaited::Nothing { receipt: array, .. } => vec![array],
            Awaited::Tokens(Selected { tokens, greatest }) => vec![tokens, greatest],
        }
    }

    /// The tokens that it selects. Each is within the vocabulary, whatever the logits.
    pub(crate) fn tokens(&self) -> Option<Array> {
        if let Awaited::Tokens(selected) = &self.awaited { Some(selected.tokens.clone()) } else { None }
    }

    pub(crate) fn wait(self) -> Result<Output<Logits>> {
        self.results().into_iter().try_for_each(Array::eval)?;
        Ok(match self.awaited {
            Awaited::Logits(logits) => Output::Logits(Logits(Local::new(Some(logits)))),
            Awaited::Tokens(selected) => Output::Tokens(selected.read()),
            Awaited::Nothing { selecting: true, .. } => Output::Tokens(Vec::new()),
            Awaited::Nothing { selecting: false, .. } => Output::Logits(Logits(Local::new(None))),
        })
    }
}
