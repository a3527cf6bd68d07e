//! Gated blocks, alone and as routed experts.

use mlx_rs::error::Exception;
use mlx_rs::ops::{argsort_axis, softmax_axis};
use mlx_rs::{Array, Dtype};
use russet_kernels::{ExpertsSpec, Gating, MlpSpec};

use crate::formulas::Formulas;
use crate::matrix::Matrix;
use crate::norms::Constant;
use crate::ops::{Result, dim, join, narrow, shaped, size, split};

/// From this many uses of experts in a step, sorting them by expert pays: each one's weights are then read once.
const SORTED_USES: usize = 64;
/// On an M5, MLX 0.32.2 counts sorted uses in 16 bits, and skips rows beyond this many (ml-explore/mlx#3922).
const MOST_USES: usize = i16::MAX as usize;

/// A gated block, or one for each expert.
pub struct GatedMlp {
    gate_up: Matrix,
    down: Matrix,
    /// `alpha` and `limit`.
    clamp: Option<[Constant; 2]>,
}

impl GatedMlp {
    pub(crate) fn load(spec: &MlpSpec, dtype: Dtype) -> Result<Self> {
        Ok(Self::new(Matrix::load([&spec.gate, &spec.up], dtype)?, Matrix::load([&spec.down], dtype)?, spec.gating))
    }

    fn stack(specs: &[MlpSpec], dtype: Dtype) -> Result<Self> {
        let (gate_up, down): (Vec<_>, Vec<_>) =
            specs.iter().map(|spec| (vec![&spec.gate, &spec.up], vec![&spec.down])).unzip();
        Ok(Self::new(Matrix::stack(&gate_up, dtype)?, Matrix::stack(&down, dtype)?, specs[0].gating))
    }

    fn new(gate_up: Matrix, down: Matrix, gating: Gating) -> Self {
        let clamp = match gating {
            Gating::Silu => None,
            Gating::Clamped { alpha, limit } => Some([alpha, limit].map(|value| Constant::new(&[value], &[]))),
        };
        Self { gate_up, down, clamp }
    }

    pub(crate) fn apply(&self, x: &Array, formulas: &Formulas) -> Result<Array> {
        self.apply_with(x, formulas, Matrix::multiply)
    }

    fn apply_with(
        &self,
        x: &Array,
        formulas: &Formulas,
        multiply: impl Fn(&Matrix, &Array) -> Result<Array>,
    ) -> Result<Array> {
        let [gate, up] = split(&multiply(&self.gate_up, x)?, -1)?;
        let hidden = match &self.clamp {
            None => formulas.swiglu.of([&gate, &up])?,
            Some([alpha, limit]) => formulas.clamped_swiglu.of([&gate, &up, alpha.like(x)?, limit.like(x)?])?,
        };
        multiply(&self.down, &hidden)
    }
}

/// A router and its experts.
pub struct Experts {
    router: Matrix,
    experts: GatedMlp,
    top_k: usize,
    renormalise: bool,
    shared: Option<(GatedMlp, Matrix)>,
}

impl Experts {
    pub(crate) fn load(spec: &ExpertsSpec, dtype: Dtype) -> Result<Self> {
        let (logits, count, top_k) = (spec.router.rows, spec.experts.len(), spec.top_k);
        if logits != count || !(1..=count).contains(&top_k) {
            return Err(Exception::custom(format!("a router of {logits} cannot pick {top_k} of {count} experts")));
        }
        let shared = match &spec.shared {
            Some((mlp, gate)) => Some((GatedMlp::load(mlp, dtype)?, Matrix::load([gate], dtype)?)),
            None => None,
        };
        let (router, experts) = (Matrix::load([&spec.router], dtype)?, GatedMlp::stack(&spec.experts, dtype)?);
        Ok(Self { router, experts, top_k, renormalise: spec.renormalise, shared })
    }

    pub(crate) fn apply(&self, x: &Array, formulas: &Formulas) -> Result<Array> {
        let (rows, most) = (size(x, 0), (MOST_USES / self.top_k).max(1));
        let piece = |first: usize| self.apply_at_once(&narrow(x, 0, first..rows.min(first + most))?, formulas);
        join((0..rows).step_by(most).map(piece).collect::<Result<_>>()?, 0)
    }

    fn apply_at_once(&self, x: &Array, formulas: &Formulas) -> Result<Array> {
        let (rows, width) = (size(x, 0), size(x, 1));
        let (chosen, weights) = self.route(x)?;
        let results = shaped(self.run(x, &chosen, formulas)?, [rows, self.top_k, width])?;
        let routed = shaped(shaped(weights, [rows, 1, self.top_k])?.matmul(results)?, [rows, width])?;
        let Some((mlp, gate)) = &self.shared else { return Ok(routed) };
        routed.add(formulas.gate.of([&mlp.apply(x, formulas)?, &gate.multiply(x)?])?)
    }

    /// Each row's experts and their weights. The sort is stable, so among equal logits the lower index wins.
    fn route(&self, x: &Array) -> Result<(Array, Array)> {
        let logits = self.router.multiply(x)?;
        let chosen = narrow(&argsort_axis(logits.negative()?, 1)?, 1, 0..self.top_k)?;
        let weights = match self.renormalise {
            true => softmax_axis(logits.take_along_axis(&chosen, 1)?, 1, true)?,
            false => softmax_axis(logits, 1, true)?.take_along_axis(&chosen, 1)?,
        };
        Ok((chosen, weights))
    }

    /// The result of each use of an expert, in the order of `chosen`.
    fn run(&self, x: &Array, chosen: &Array, formulas: &Formulas) -> Result<Array> {
        let (rows, width) = (size(x, 0), size(x, 1));
        let run = |x: Array, experts: &Array, sorted| {
            self.experts.apply_with(&x, formulas, |matrices, x| matrices.multiply_by(x, experts, sorted))
        };
        if chosen.size() < SORTED_USES {
            return run(shaped(x.clone(), [rows, 1, 1, width])?, chosen, false);
        }
        let chosen = chosen.reshape(&[-1])?;
        let order = argsort_axis(&chosen, 0)?;
        let sources = order.floor_divide(Array::from_slice(&[dim(self.top_k).cast_unsigned()], &[]))?;
        let inputs = shaped(x.clone(), [rows, 1, width])?.take_axis(sources, 0)?;
        run(inputs, &chosen.take_axis(&order, 0)?, true)?.take_axis(argsort_axis(&order, 0)?, 0)
    }
}
