//! Normalising and rotating queries and keys.
//!
//! Each kernel runs once over the whole stacked projection, and leaves values and gates as they are.

use mlx_rs::Array;
use mlx_rs::error::Exception;
use mlx_rs::fast::{rms_norm, rope_dynamic};
use russet_kernels::{AttentionSpec, Rope};

use crate::formulas::Formulas;
use crate::norms::Constant;
use crate::ops::{Result, dim, indices, shaped, size};
use crate::step::Step;

/// The heads in a row of the projection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Heads {
    /// Those of queries and keys, which come first.
    turning: usize,
    all: usize,
}

struct Norms {
    /// `[heads, 1, 1]`, true for queries and keys.
    applies: Array,
    weights: Constant,
    epsilon: f32,
}

pub(crate) struct Rotary {
    heads: Heads,
    width: usize,
    norms: Option<Norms>,
    /// The rope's gain, where it is not the same for a whole head.
    gains: Option<Constant>,
    /// The factor that scores need, for a gain that is.
    pub score_gain: f32,
    /// Positions per radian, which is how MLX takes frequencies.
    periods: Array,
    /// For each axis in use, the same with an infinite period for the frequencies of other axes.
    periods_by_axis: Vec<(usize, Array)>,
}

impl Rotary {
    pub fn new(spec: &AttentionSpec) -> Result<Self> {
        let (Rope { frequencies, axes, gain }, width) = (&*spec.rope, spec.head_dim);
        let heads = Heads { turning: spec.heads + spec.kv_heads, all: spec.input_width() / width };
        let table = |value: &dyn Fn(usize, usize) -> f32| {
            let values = (0..heads.all * width).map(|index| (index / width, index % width));
            let values = values.map(|(head, element)| if head < heads.turning { value(head, element) } else { 1.0 });
            Constant::new(&values.collect::<Vec<_>>(), &[heads.all, 1, width])
        };
        let norms = match &spec.qk_norms {
            Some([query, key]) if query.epsilon != key.epsilon => {
                return Err(Exception::custom("the norms of queries and keys must have the same epsilon"));
            }
            Some([query, key]) => Some(Norms {
                applies: Array::from_iter((0..heads.all).map(|head| head < heads.turning), &[dim(heads.all), 1, 1]),
                weights: table(&|head, element| if head < spec.heads { query } else { key }.weight[element]),
                epsilon: query.epsilon,
            }),
            None => None,
        };
        let turned = 2 * frequencies.len();
        let gains =
            (*gain != 1.0 && turned < width).then(|| table(&|_, element| if element < turned { *gain } else { 1.0 }));
        let periods = |only: Option<usize>| {
            let turns = |axis: &usize| only.is_none_or(|only| only == *axis);
            let periods =
                frequencies.iter().zip(axes).map(|(f, axis)| if turns(axis) { f.recip() } else { f32::INFINITY });
            Array::from_iter(periods, &[dim(frequencies.len())])
        };
        Ok(Self {
            heads,
            width,
            norms,
            score_gain: if gains.is_some() { 1.0 } else { gain * gain },
            gains,
            periods: periods(None),
            periods_by_axis: (0..3)
                .filter(|axis| axes.contains(axis))
                .map(|axis| (axis, periods(Some(axis))))
                .collect(),
        })
    }

    /// From the projection to `[rows, heads, 1, head_dim]`.
    pub fn apply(&self, projection: Array, step: &Step, formulas: &Formulas) -> Result<Array> {
        let (rows, &Self { heads, width, .. }) = (size(&projection, 0), self);
        let (mut x, by_head) = (projection, [rows, heads.all, 1, width]);
        if let Some(Norms { applies, weights, epsilon }) = &self.norms {
            x = shaped(x, by_head)?;
            x = formulas.scale_where.of([applies, &rms_norm(&x, None, *epsilon)?, weights.like(&x)?, &x])?;
        }
        // Each head is a sequence of its own, with its own offset. An offset of zero changes nothing.
        x = shaped(x, [rows * heads.all, 1, 1, width])?;
        let turn = |x: Array, axis: usize, periods: &Array| {
            let offsets = step.rotations.get((heads, axis), || {
                let row = |at: usize| (0..heads.all).map(move |head| if head < heads.turning { at } else { 0 });
                Ok(indices(step.coordinates.iter().flat_map(|at| row(at[axis] as usize))))
            })?;
            rope_dynamic(x, 2 * periods.dim(0), false, None, 1.0, &*offsets, periods)
        };
        x = match step.axes_agree {
            true => turn(x, 0, &self.periods)?,
            false => self.periods_by_axis.iter().try_fold(x, |x, (axis, periods)| turn(x, *axis, periods))?,
        };
        x = shaped(x, by_head)?;
        match &self.gains {
            Some(gains) => x.multiply(gains.like(&x)?),
            None => Ok(x),
        }
    }
}
