//! The gated delta rule in matrix form, in f32. Arrays are `[lanes, heads, tokens, width]`.
//!
//! With `G` the running sum of log decays and `S` the state before a lane, the state after its token `t` is
//!
//! ```text
//! exp(G[t]) S + sum over i <= t of exp(G[t] - G[i]) outer(k[i], u[i])
//! ```
//!
//! where each change `u[t]` depends linearly on the earlier ones. So a lane reads the state once, solves a triangular
//! system, and writes the state once. A lane of one token is the plain recurrence.

use mlx_rs::Array;
use mlx_rs::ops::select;

use crate::formulas::Formulas;
use crate::ops::{Result, dim, join, narrow, size, split};

/// Square masks for lanes of one depth.
pub(super) struct Triangle {
    identity: Array,
    /// The diagonal and all below it.
    lower: Array,
    /// For blocks of 1, 2, 4 and so on along the diagonal: the block below the first of each pair.
    corners: Vec<Array>,
}

impl Triangle {
    pub fn new(depth: usize) -> Self {
        let mask = |holds: &dyn Fn(usize, usize) -> bool| {
            Array::from_iter((0..depth * depth).map(|index| holds(index / depth, index % depth)), &[dim(depth); 2])
        };
        let corner = |level| mask(&|row, column| row > column && (row ^ column) >> level == 1);
        Self {
            identity: mask(&|row, column| row == column),
            lower: mask(&|row, column| row >= column),
            corners: (0..depth.next_power_of_two().ilog2()).map(corner).collect(),
        }
    }

    /// The inverse of one plus what lies below the diagonal of `matrix`, from those of ever larger blocks.
    ///
    /// A power series would take as many products, but its terms grow huge and cancel when keys repeat.
    fn invert(&self, matrix: &Array) -> Result<Array> {
        let mut inverse = self.identity.subtract(matrix.multiply(&self.corners[0])?)?;
        for corner in &self.corners[1..] {
            inverse = inverse.subtract(inverse.matmul(matrix.multiply(corner)?)?.matmul(&inverse)?)?;
        }
        Ok(inverse)
    }
}

/// All that lanes need and that does not depend on the state.
pub(super) struct Tokens {
    /// Each lane's queries, then its keys.
    probes: Array,
    values: Array,
    log_decays: Array,
    /// `G`.
    running: Array,
    strengths: Array,
    /// How much of each change each query reads.
    overlaps: Array,
    /// Solves for the changes, in lanes of more than one token.
    inverse: Option<Array>,
}

impl Tokens {
    pub fn new(
        probes: Array,
        values: Array,
        log_decays: Array,
        strengths: Array,
        triangle: &Triangle,
        formulas: &Formulas,
    ) -> Result<Self> {
        let [mut overlaps, of_keys] = split(&probes.matmul(keys(&probes)?.swap_axes(2, 3)?)?, 2)?;
        let (mut running, mut inverse) = (log_decays.clone(), None);
        if size(&values, 2) > 1 {
            // Keep these row-major. On Metal, MLX 0.32.2 writes past the sum of a transposed array (ml-explore/mlx#4419).
            running = log_decays.cumsum(2, false, true)?;
            let between = running.subtract(running.swap_axes(2, 3)?)?;
            let faded = |x: &Array| formulas.fade_where.of([&triangle.lower, x, &between]);
            overlaps = faded(&overlaps)?;
            inverse = Some(triangle.invert(&faded(&of_keys.multiply(&strengths)?)?)?);
        }
        Ok(Self { probes, values, log_decays, running, strengths, overlaps, inverse })
    }

    /// Divides the lanes evenly.
    pub fn split(self, parts: usize) -> Result<Vec<Self>> {
        if parts == 1 {
            return Ok(vec![self]);
        }
        let lanes = size(&self.values, 0) / parts;
        let part = |index: usize| {
            let of = |x: &Array| narrow(x, 0, index * lanes..(index + 1) * lanes);
            Ok(Self {
                probes: of(&self.probes)?,
                values: of(&self.values)?,
                log_decays: of(&self.log_decays)?,
                running: of(&self.running)?,
                strengths: of(&self.strengths)?,
                overlaps: of(&self.overlaps)?,
                inverse: self.inverse.as_ref().map(of).transpose()?,
            })
        };
        (0..parts).map(part).collect()
    }

    /// What each query reads, starting from `state`, and what each token does to it.
    pub fn run(self, state: &Array, formulas: &Formulas) -> Result<(Array, Changes)> {
        let [read, recalled] = split(&self.probes.matmul(state)?, 2)?;
        let mut amounts = formulas.surprise.of([&self.values, &recalled, &self.running, &self.strengths])?;
        if let Some(inverse) = &self.inverse {
            amounts = inverse.matmul(amounts)?;
        }
        let result = formulas.fade_and_add.of([&read, &self.running, &self.overlaps.matmul(&amounts)?])?;
        Ok((result, Changes { keys: keys(&self.probes)?, amounts, log_decays: self.log_decays }))
    }
}

fn keys(probes: &Array) -> Result<Array> {
    narrow(probes, 2, size(probes, 2) / 2..size(probes, 2))
}

/// What each token does to the state: it decays it, and adds `outer(key, amount)`.
pub(super) struct Changes {
    keys: Array,
    amounts: Array,
    log_decays: Array,
}

impl Changes {
    /// The width when packed.
    pub fn width(key_dim: usize, value_dim: usize) -> usize {
        key_dim + value_dim + 1
    }

    /// Those of the first `tokens`, in one array.
    pub fn pack(&self, tokens: usize) -> Result<Array> {
        let parts = [&self.keys, &self.amounts, &self.log_decays].map(|part| narrow(part, 2, 0..tokens));
        join(parts.into_iter().collect::<Result<_>>()?, 3)
    }

    pub fn unpack(packed: &Array, key_dim: usize) -> Result<Self> {
        let (part, last) = (|range| narrow(packed, 3, range), size(packed, 3) - 1);
        Ok(Self { keys: part(0..key_dim)?, amounts: part(key_dim..last)?, log_decays: part(last..last + 1)? })
    }

    /// The state after the tokens that are `kept`, which come first in each lane.
    pub fn apply(&self, state: &Array, kept: &Array, formulas: &Formulas) -> Result<Array> {
        let keys = self.keys.swap_axes(2, 3)?;
        if size(kept, 2) == 1 {
            return formulas.recur_where.of([kept, state, &self.log_decays, &keys, &self.amounts]);
        }
        let log_decays = select(kept, &self.log_decays, Array::from_f32(0.0))?;
        let amounts = formulas.fade_where.of([kept, &self.amounts, &log_decays.cumsum(2, true, false)?])?;
        formulas.fade_and_add.of([state, &log_decays.sum_axis(2, true)?, &keys.matmul(amounts)?])
    }
}
