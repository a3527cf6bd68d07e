//! The [`Backend`] implementation.

use std::marker::PhantomData;
use std::rc::Rc;

use mlx_rs::Array;
use mlx_rs::error::Exception;
use mlx_rs::transforms::async_eval;
use russet_checkpoint::{Dtype, Encoding, Weight};
use russet_kernels::{
    AttentionSpec, Backend, Batch, DeltaSpec, Error, ExpertsSpec, MlpSpec, NormSpec, Output, Profile, Result,
};

use crate::attention::Attention;
use crate::delta::Delta;
use crate::device::{Device, MemoryUse};
use crate::flight::{Flight, Logits};
use crate::formulas::Formulas;
use crate::history::Carry;
use crate::matrix::Matrix;
use crate::mlp::{Experts, GatedMlp};
use crate::norms::Norm;
use crate::ops::{self, join, mlx_dtype, pick};
use crate::step::Step;
use crate::store::States;

/// How to run MLX.
#[derive(Clone, Copy, Debug, Default)]
pub struct MlxOptions {
    /// The type of activations and of the cache. By default it is the checkpoint's on a GPU, and f32 on MLX's CPU
    /// device, whose 16-bit arithmetic is slow and inexact.
    pub activations: Option<Dtype>,
    /// The memory that macOS must keep resident for Metal. By default, none.
    pub wired_limit_bytes: Option<usize>,
}

/// Runs models on MLX's default device. MLX binds streams and compiled functions to a thread, so it stays on one:
///
/// ```compile_fail,E0277
/// fn send<T: Send>() {}
/// send::<russet_kernels_mlx::MlxBackend>();
/// ```
pub struct MlxBackend {
    device: Device,
    options: MlxOptions,
    pub(crate) states: States,
    pub(crate) formulas: Formulas,
    /// The tokens that the last submitted step selects.
    selected: Option<Array>,
    /// The number of that step, until it is collected.
    in_flight: Option<u64>,
}

/// Keeps something that holds arrays on its thread, which `mlx-rs` does not.
pub struct Local<T>(pub(crate) T, PhantomData<Rc<()>>);

impl<T> Local<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(value, PhantomData)
    }
}

pub(crate) fn failure(exception: Exception) -> Error {
    Error(format!("MLX: {}", exception.what()))
}

pub(crate) fn local<T>(result: ops::Result<T>) -> Result<Local<T>> {
    result.map(Local::new).map_err(failure)
}

impl MlxBackend {
    /// Opens the device. Its memory limits are set for the whole process.
    pub fn new(options: MlxOptions) -> Result<Self> {
        let device = Device::open(options.wired_limit_bytes).map_err(failure)?;
        let mut states = States::default();
        states.layout.activations = options.activations.or((!device.is_gpu).then_some(Dtype::F32));
        Ok(Self { device, options, states, formulas: Formulas::new(), selected: None, in_flight: None })
    }

    /// Waits for the device, and reads MLX's own count of its memory.
    pub fn memory_use(&mut self) -> Result<MemoryUse> {
        self.device.memory_use().map_err(failure)
    }

    /// The type in which to load `weight`.
    fn dtype_for(&mut self, weight: &Weight) -> mlx_rs::Dtype {
        mlx_dtype(*self.states.layout.activations.get_or_insert(match &weight.encoding {
            Encoding::Dense(floats) => floats.dtype,
            Encoding::Affine(affine) => affine.scales.dtype,
            Encoding::Mxfp4(_) => Dtype::Bf16,
        }))
    }

    /// Called with each layer's `input`. With no step in flight, the device would wait for this one's whole graph to be
    /// built, so it is given the layers so far.
    fn feed_device(&mut self, step: &Step, input: &Array) -> Result<()> {
        if self.in_flight.is_some() || !step.starts_batch() {
            return Ok(());
        }
        self.evaluated(step.number, async_eval([input]))
    }

    /// Passes on the `result` of evaluating part of the step `number`.
    fn evaluated<T>(&mut self, number: u64, result: ops::Result<T>) -> Result<T> {
        result.inspect_err(|_| self.states.lose_from(number)).map_err(failure)
    }
}

impl Backend for MlxBackend {
    type Tensor = Local<Array>;
    type Matrix = Local<Matrix>;
    type Norm = Local<Norm>;
    type GatedMlp = Local<GatedMlp>;
    type Experts = Local<Experts>;
    type Attention = Local<Attention>;
    type Delta = Local<Delta>;
    type Carry = Local<Carry>;
    type Step = Step;
    type Pending = Local<Flight>;
    type Logits = Logits;

    fn profile(&self) -> Profile {
        let (device, step_tokens) = if self.device.is_gpu { ("GPU", 512) } else { ("CPU", 64) };
        let dtype = format!("{:?}", self.states.layout.dtype()).to_lowercase();
        Profile {
            description: format!("MLX on the {device}, in {dtype}"),
            step_tokens,
            pipelined: true,
            widens_codes: false,
            spare_device_bytes: self.device.spare_bytes(),
        }
    }

    fn sibling(&self) -> Result<Self> {
        Self::new(self.options)
    }

    fn load_matrix(&mut self, parts: &[Weight]) -> Result<Self::Matrix> {
        local(Matrix::load(parts, self.dtype_for(&parts[0])))
    }

    fn load_norm(&mut self, spec: &NormSpec) -> Result<Self::Norm> {
        local(Ok(Norm::load(&spec.weight, spec.epsilon)))
    }

    fn load_gated_mlp(&mut self, spec: &MlpSpec) -> Result<Self::GatedMlp> {
        local(GatedMlp::load(spec, self.dtype_for(&spec.gate)))
    }

    fn load_experts(&mut self, spec: &ExpertsSpec) -> Result<Self::Experts> {
        local(Experts::load(spec, self.dtype_for(&spec.router)))
    }

    fn load_attention(&mut self, spec: &AttentionSpec) -> Result<Self::Attention> {
        local(Attention::new(spec, &mut self.states.layout))
    }

    fn load_delta(&mut self, spec: &DeltaSpec) -> Result<Self::Delta> {
        local(Ok(Delta::new(spec, &mut self.states.layout)))
    }

    fn load_carry(&mut self, width: usize) -> Result<Self::Carry> {
        local(Ok(Carry::new(width, &mut self.states.layout)))
    }

    fn begin(&mut self, batch: &Batch<'_>) -> Result<Step> {
        Step::new(batch, &mut self.states, self.selected.as_ref()).map_err(failure)
    }

    fn embed(&mut self, step: &Step, table: &Self::Matrix) -> Result<Self::Tensor> {
        // MLX does not check indices.
        if let Some(token) = step.greatest_token.filter(|&token| token as usize >= table.0.height) {
            return Err(Error(format!("token {token} is outside the vocabulary of {}", table.0.height)));
        }
        let x = table.0.rows(&step.tokens);
        let Some(images) = &step.images else { return local(x) };
        local(x.and_then(|x| images.embed(x)))
    }

    fn add_images(&mut self, step: &Step, x: Self::Tensor, level: usize) -> Result<Self::Tensor> {
        let Some(images) = &step.images else { return Ok(x) };
        local(images.add(x.0, level))
    }

    fn norm(&mut self, x: &Self::Tensor, norm: &Self::Norm) -> Result<Self::Tensor> {
        local(norm.0.apply(&x.0))
    }

    fn linear(&mut self, x: &Self::Tensor, matrix: &Self::Matrix) -> Result<Self::Tensor> {
        local(matrix.0.multiply(&x.0))
    }

    fn gated_mlp(&mut self, x: &Self::Tensor, mlp: &Self::GatedMlp) -> Result<Self::Tensor> {
        local(mlp.0.apply(&x.0, &self.formulas))
    }

    fn experts(&mut self, x: &Self::Tensor, experts: &Self::Experts) -> Result<Self::Tensor> {
        local(experts.0.apply(&x.0, &self.formulas))
    }

    fn join_columns(&mut self, x: &Self::Tensor, y: &Self::Tensor) -> Result<Self::Tensor> {
        local(join(vec![x.0.clone(), y.0.clone()], 1))
    }

    fn add(&mut self, x: Self::Tensor, y: &Self::Tensor) -> Result<Self::Tensor> {
        local(x.0.add(&y.0))
    }

    fn attention(&mut self, step: &Step, qkv: Self::Tensor, layer: &Self::Attention) -> Result<Self::Tensor> {
        self.feed_device(step, &qkv.0)?;
        local(layer.0.apply(qkv.0, step, &self.formulas))
    }

    fn delta(&mut self, step: &Step, input: Self::Tensor, layer: &Self::Delta) -> Result<Self::Tensor> {
        self.feed_device(step, &input.0)?;
        local(layer.0.apply(&input.0, step, &self.formulas))
    }

    fn previous_rows(&mut self, step: &Step, x: Option<&Self::Tensor>, carry: &Self::Carry) -> Result<Self::Tensor> {
        local(carry.0.previous_rows(x.map(|x| &x.0), step))
    }

    fn carry(&mut self, step: &Step, x: &Self::Tensor, carry: &Self::Carry) -> Result<()> {
        carry.0.keep(&x.0, step).map_err(failure)
    }

    fn output_rows(&mut self, step: &Step, x: Self::Tensor) -> Result<Self::Tensor> {
        local(pick(x.0, step.outputs.as_ref()))
    }

    fn submit(&mut self, step: Step, logits: Option<Self::Tensor>) -> Result<Self::Pending> {
        self.selected = None;
        let flight = self.evaluated(step.number, Flight::start(&step, logits.map(|logits| logits.0)))?;
        (self.selected, self.in_flight) = (flight.tokens(), Some(step.number));
        Ok(Local::new(flight))
    }

    fn collect(&mut self, Local(flight, _): Self::Pending) -> Result<Output<Logits>> {
        self.in_flight.take_if(|last| *last == flight.number);
        self.evaluated(flight.number, flight.wait())
    }
}

#[cfg(test)]
mod tests {
    use russet_kernels::{Input, Span, StateId, StepLimits, Store};

    use super::*;

    fn begin(backend: &mut MlxBackend, states: &[StateId], tokens: &[u32]) -> Result<Step> {
        let span = |&state| Span::new(state, backend.resumable(state, usize::MAX), Input::Tokens(tokens), 1);
        let spans: Vec<_> = states.iter().map(span).collect();
        assert!(spans.iter().all(|span| backend.reserve(span.state, span.end())));
        backend.begin(&Batch::new(&spans))
    }

    /// MLX's CPU device cannot be made to fail, so the failure is only reported.
    #[test]
    fn mlx_refuses_to_go_on_from_a_buffer_that_the_device_failed_to_write() {
        let backend = &mut MlxBackend::new(MlxOptions::default()).unwrap();
        backend.load_carry(4).unwrap();
        backend.set_limits(StepLimits { tokens: 8, drafts: 0 });
        backend.set_budget(usize::MAX);
        let [running, neighbour, apart] = [(); 3].map(|()| backend.create());
        begin(backend, &[running, neighbour, apart], &[0; 8]).unwrap();
        begin(backend, &[running, neighbour], &[0]).unwrap();

        let step = begin(backend, &[running], &[0]).unwrap();
        backend.evaluated::<()>(step.number, Err(Exception::custom("out of memory"))).unwrap_err();
        backend.release(running);

        let fork = backend.fork(neighbour, 9).unwrap();
        assert_eq!([neighbour, fork, apart].map(|state| backend.is_lost(state)), [true, true, false]);
        for state in [neighbour, fork] {
            assert!(begin(backend, &[state], &[0]).err().unwrap().0.contains("lost"));
        }
        backend.truncate(neighbour, 0);
        begin(backend, &[neighbour, apart], &[0]).unwrap();
    }
}
