//! The [`Backend`] implementation.

use std::rc::Rc;

use russet_checkpoint::Weight;
use russet_kernels::{
    AttentionSpec, Backend, Batch, DeltaSpec, ExpertsSpec, MlpSpec, NormSpec, Output, Profile, Result,
};

use crate::attention::{Attention, Schedule};
use crate::delta::Delta;
use crate::device::{CpuOptions, Device};
use crate::matrix::{Experts, GatedMlp, Matrix};
use crate::pages::Arena;
use crate::rows::RowOperation;
use crate::step::{Carry, Step};
use crate::store::Memory;
use crate::tensor::Tensor;

/// The weights times tokens that a thread gets through in about a tenth of a second.
const STEP_WORK: usize = 50_000_000_000;
/// A step of fewer tokens would wait for memory. Step sizes are multiples of it.
const LEAST_STEP: usize = 64;
/// A step of more gains nothing.
const LARGEST_STEP: usize = 512;
/// With fewer tokens in a step, on average, an expert would wait for memory.
const LEAST_FOR_AN_EXPERT: usize = 24;

/// Runs models on the processor. A step runs while it is being submitted.
pub struct CpuBackend {
    pub(crate) device: Rc<Device>,
    pub(crate) memory: Memory,
    arena: Arena,
    /// The weights that each token uses.
    active_weights: usize,
    least_step: usize,
    step: Step,
    schedule: Schedule,
}

impl CpuBackend {
    /// Starts the compute threads.
    pub fn new(options: CpuOptions) -> Result<Self> {
        Ok(Self::on(Rc::new(Device::new(options)?)))
    }

    fn on(device: Rc<Device>) -> Self {
        let (arena, step, schedule) = Default::default();
        Self { device, memory: Memory::new(), arena, active_weights: 0, least_step: LEAST_STEP, step, schedule }
    }
}

fn count<'a>(weights: impl IntoIterator<Item = &'a Weight>) -> usize {
    weights.into_iter().map(|weight| weight.rows * weight.columns).sum()
}

fn count_mlp(spec: &MlpSpec) -> usize {
    count([&spec.gate, &spec.up, &spec.down])
}

impl Backend for CpuBackend {
    type Tensor = Tensor;
    type Matrix = Matrix;
    type Norm = NormSpec;
    type GatedMlp = GatedMlp;
    type Experts = Experts;
    type Attention = Attention;
    type Delta = Delta;
    type Carry = Carry;
    type Step = ();
    type Pending = Tensor;
    type Logits = Tensor;

    fn profile(&self) -> Profile {
        let threads = self.device.pool.threads();
        let tokens = (STEP_WORK * threads / self.active_weights.max(1)).max(self.least_step).min(LARGEST_STEP);
        Profile {
            description: format!("cpu ({}, {threads} threads)", self.device.processor.isa()),
            step_tokens: tokens - tokens % LEAST_STEP,
            pipelined: false,
            widens_codes: true,
            spare_device_bytes: None,
        }
    }

    fn sibling(&self) -> Result<Self> {
        Ok(Self::on(Rc::clone(&self.device)))
    }

    fn share_work(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.device.pool.run(count, task);
    }

    fn load_matrix(&mut self, parts: &[Weight]) -> Result<Matrix> {
        self.active_weights += count(parts);
        Matrix::stack(&self.device, &mut self.arena, parts)
    }

    fn load_norm(&mut self, spec: &NormSpec) -> Result<NormSpec> {
        Ok(spec.clone())
    }

    fn load_gated_mlp(&mut self, spec: &MlpSpec) -> Result<GatedMlp> {
        self.active_weights += count_mlp(spec);
        GatedMlp::new(&self.device, &mut self.arena, spec)
    }

    fn load_experts(&mut self, spec: &ExpertsSpec) -> Result<Experts> {
        let experts = Experts::new(&self.device, &mut self.arena, spec)?;
        let active = spec.experts[..spec.top_k].iter().chain(spec.shared.as_ref().map(|(mlp, _)| mlp));
        self.active_weights += active.map(count_mlp).sum::<usize>();
        self.least_step = self.least_step.max(LEAST_FOR_AN_EXPERT * spec.experts.len() / spec.top_k);
        Ok(experts)
    }

    fn load_attention(&mut self, spec: &AttentionSpec) -> Result<Attention> {
        Attention::new(spec, &mut self.memory, &mut self.schedule)
    }

    fn load_delta(&mut self, spec: &DeltaSpec) -> Result<Delta> {
        Delta::new(spec, &mut self.memory)
    }

    fn load_carry(&mut self, width: usize) -> Result<Carry> {
        Ok(Carry::new(&mut self.memory, width))
    }

    fn begin(&mut self, batch: &Batch<'_>) -> Result<()> {
        self.step.fill(batch, &mut self.memory, &self.device.pool)?;
        self.schedule.fill(batch, &self.memory);
        Ok(())
    }

    fn embed(&mut self, (): &(), table: &Matrix) -> Result<Tensor> {
        let mut x = table.look_up(&self.device, &self.step.tokens)?;
        self.step.merge_images(&mut x, 0, |_, image| image);
        Ok(x)
    }

    fn add_images(&mut self, (): &(), mut x: Tensor, level: usize) -> Result<Tensor> {
        self.step.merge_images(&mut x, level, |value, image| value + image);
        Ok(x)
    }

    fn norm(&mut self, x: &Tensor, norm: &NormSpec) -> Result<Tensor> {
        assert_eq!(x.width, norm.weight.len());
        Ok(RowOperation::SetToNorm(x.as_ref(), norm).apply(&self.device, self.device.buffers.tensor(x.rows, x.width)?))
    }

    fn linear(&mut self, x: &Tensor, matrix: &Matrix) -> Result<Tensor> {
        matrix.multiply(&self.device, x)
    }

    fn gated_mlp(&mut self, x: &Tensor, mlp: &GatedMlp) -> Result<Tensor> {
        mlp.apply(&self.device, x)
    }

    fn experts(&mut self, x: &Tensor, experts: &Experts) -> Result<Tensor> {
        experts.apply(&self.device, x)
    }

    fn join_columns(&mut self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        let [(left, left_width), (right, right_width)] = [x, y].map(|part| (part.as_ref(), part.width));
        self.device.fill_rows(x.rows, left_width + right_width, |row, to| {
            to[..left_width].copy_from_slice(&left[row * left_width..][..left_width]);
            to[left_width..].copy_from_slice(&right[row * right_width..][..right_width]);
        })
    }

    fn add(&mut self, x: Tensor, y: &Tensor) -> Result<Tensor> {
        Ok(RowOperation::Add(y.as_ref()).apply(&self.device, x))
    }

    fn attention(&mut self, (): &(), qkv: Tensor, layer: &Attention) -> Result<Tensor> {
        layer.apply(&self.device, &self.schedule, &qkv)
    }

    fn delta(&mut self, (): &(), input: Tensor, layer: &Delta) -> Result<Tensor> {
        assert_eq!(input.rows, self.step.tokens.len());
        layer.apply(&self.device, &self.step.spans, &input)
    }

    fn previous_rows(&mut self, (): &(), x: Option<&Tensor>, carry: &Carry) -> Result<Tensor> {
        let mut rows = self.device.buffers.tensor(self.step.tokens.len(), carry.width)?;
        self.step.previous_rows(x, carry, &mut rows);
        Ok(rows)
    }

    fn carry(&mut self, (): &(), x: &Tensor, carry: &Carry) -> Result<()> {
        self.step.carry(x, carry);
        Ok(())
    }

    fn output_rows(&mut self, (): &(), mut x: Tensor) -> Result<Tensor> {
        self.step.keep_output_rows(&mut x);
        Ok(x)
    }

    fn submit(&mut self, (): (), logits: Option<Tensor>) -> Result<Tensor> {
        logits.map_or_else(|| self.device.buffers.tensor(0, 0), Ok)
    }

    fn collect(&mut self, logits: Tensor) -> Result<Output<Tensor>> {
        Ok(Output::Logits(logits))
    }
}
