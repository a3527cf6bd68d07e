//! A backend around a real one, whose steps fail when a test says so.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use russet_checkpoint::Weight;
use russet_config::Settings;
use russet_kernels::{
    AttentionSpec, Backend, Batch, DeltaSpec, Encoder, Error, ExpertsSpec, Gelu, MlpSpec, NormSpec, Output, Profile,
    Result, StateId, StepLimits, Store,
};
use russet_kernels_cpu::CpuBackend;
use russet_service::{Service, cpu_options};

/// Each fault's message has this, and then its number, counted from one.
pub const INJECTED: &str = "injected fault ";

/// How a step fails. A fault in submitting strikes within the first layer, so it leaves its states half written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Submitting it returns an error.
    SubmitError,
    /// Submitting it panics.
    SubmitPanic,
    /// Collecting it returns an error.
    CollectError,
    /// Collecting it panics.
    CollectPanic,
}

impl Fault {
    /// Every kind.
    pub const ALL: [Self; 4] = [Self::SubmitError, Self::SubmitPanic, Self::CollectError, Self::CollectPanic];
}

/// The controls of a [`Faulty`] backend. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Faults(Arc<Mutex<Orders>>);

#[derive(Debug, Default)]
struct Orders {
    next: Option<Fault>,
    always: Option<Fault>,
    killed: bool,
    injected: usize,
}

impl Faults {
    /// Starts a service on the CPU backend, under these controls.
    pub fn start(&self, settings: &Settings) -> Service {
        let (faults, options) = (self.clone(), cpu_options(settings));
        Service::start_on(settings, move || Ok(faults.wrap(CpuBackend::new(options)?))).unwrap()
    }

    /// Puts `inner` under these controls.
    pub fn wrap<B: Backend>(&self, inner: B) -> Faulty<B> {
        Faulty { inner, faults: self.clone(), doom: None, dooms: VecDeque::new(), feigns_pipeline: false }
    }

    /// Fails the next step that begins.
    pub fn fail_next(&self, fault: Fault) {
        self.orders().next = Some(fault);
    }

    /// Fails every step from now on.
    pub fn fail_always(&self, fault: Fault) {
        self.orders().always = Some(fault);
    }

    /// Has the engine's thread panic outside a step, when it next plans one.
    pub fn kill(&self) {
        self.orders().killed = true;
    }

    /// The number of steps that were made to fail.
    pub fn injected(&self) -> usize {
        self.orders().injected
    }

    fn orders(&self) -> MutexGuard<'_, Orders> {
        self.0.lock().unwrap()
    }

    fn doom(&self) -> Option<Doom> {
        let mut orders = self.orders();
        let fault = orders.next.take().or(orders.always)?;
        orders.injected += 1;
        Some(Doom { fault, number: orders.injected })
    }
}

/// A fault that a step is going to have.
struct Doom {
    fault: Fault,
    number: usize,
}

impl Doom {
    fn strike(self) -> Result<()> {
        let message = format!("{INJECTED}{}", self.number);
        match self.fault {
            Fault::SubmitError | Fault::CollectError => Err(Error(message)),
            // Unlike `panic!`, this prints nothing.
            Fault::SubmitPanic | Fault::CollectPanic => std::panic::resume_unwind(Box::new(message)),
        }
    }
}

/// `B`, but for its [`Faults`].
pub struct Faulty<B> {
    inner: B,
    faults: Faults,
    /// That of the step that has begun, and those of the steps that are submitted.
    doom: Option<Doom>,
    dooms: VecDeque<Option<Doom>>,
    feigns_pipeline: bool,
}

impl<B> Faulty<B> {
    /// Has the engine submit ahead of any step without outputs. It selects no tokens, so requests must want logprobs.
    pub fn feigning_a_pipeline(self) -> Self {
        Self { feigns_pipeline: true, ..self }
    }
}

/// Methods that only call the inner backend's.
macro_rules! forward {
    ($($name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $name(&mut self, $($argument: $kind),*) $(-> $result)? {
            self.inner.$name($($argument),*)
        })*
    };
}

impl<B: Store> Store for Faulty<B> {
    fn resumes_anywhere(&self) -> bool {
        self.inner.resumes_anywhere()
    }

    fn used_bytes(&self) -> usize {
        self.inner.used_bytes()
    }

    fn bytes_for(&self, tokens: usize) -> usize {
        self.inner.bytes_for(tokens)
    }

    fn resumable(&self, state: StateId, position: usize) -> usize {
        self.inner.resumable(state, position)
    }

    fn is_lost(&self, state: StateId) -> bool {
        self.inner.is_lost(state)
    }

    fn reserve(&mut self, state: StateId, length: usize) -> bool {
        let killed = self.faults.orders().killed;
        assert!(!killed, "the test has killed the engine");
        self.inner.reserve(state, length)
    }

    forward! {
        set_limits(limits: StepLimits);
        set_budget(bytes: usize);
        create() -> StateId;
        fork(state: StateId, position: usize) -> Option<StateId>;
        truncate(state: StateId, position: usize);
        shelve(state: StateId);
        prepare_while_idle() -> bool;
        shrink_while_idle() -> bool;
        release(state: StateId);
    }
}

impl<B: Backend> Backend for Faulty<B> {
    type Tensor = B::Tensor;
    type Matrix = B::Matrix;
    type Norm = B::Norm;
    type GatedMlp = B::GatedMlp;
    type Experts = B::Experts;
    type Attention = B::Attention;
    type Delta = B::Delta;
    type Carry = B::Carry;
    type Step = B::Step;
    type Pending = B::Pending;
    type Logits = B::Logits;

    fn profile(&self) -> Profile {
        let profile = self.inner.profile();
        Profile { pipelined: profile.pipelined || self.feigns_pipeline, ..profile }
    }

    fn sibling(&self) -> Result<Self> {
        Ok(self.faults.wrap(self.inner.sibling()?))
    }

    fn share_work(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.inner.share_work(count, task);
    }

    fn begin(&mut self, batch: &Batch<'_>) -> Result<B::Step> {
        self.doom = self.faults.doom();
        self.inner.begin(&Batch { selections: batch.selections.filter(|_| !self.feigns_pipeline), ..*batch })
    }

    fn add(&mut self, x: B::Tensor, y: &B::Tensor) -> Result<B::Tensor> {
        let now = self.doom.take_if(|doom| matches!(doom.fault, Fault::SubmitError | Fault::SubmitPanic));
        now.map_or(Ok(()), Doom::strike)?;
        self.inner.add(x, y)
    }

    fn submit(&mut self, step: B::Step, logits: Option<B::Tensor>) -> Result<B::Pending> {
        self.inner.submit(step, logits).inspect(|_| self.dooms.push_back(self.doom.take()))
    }

    fn collect(&mut self, pending: B::Pending) -> Result<Output<B::Logits>> {
        let output = self.inner.collect(pending);
        self.dooms.pop_front().flatten().map_or(Ok(()), Doom::strike)?;
        output
    }

    forward! {
        load_matrix(parts: &[Weight]) -> Result<B::Matrix>;
        load_norm(spec: &NormSpec) -> Result<B::Norm>;
        load_gated_mlp(spec: &MlpSpec) -> Result<B::GatedMlp>;
        load_experts(spec: &ExpertsSpec) -> Result<B::Experts>;
        load_attention(spec: &AttentionSpec) -> Result<B::Attention>;
        load_delta(spec: &DeltaSpec) -> Result<B::Delta>;
        load_carry(width: usize) -> Result<B::Carry>;
        embed(step: &B::Step, table: &B::Matrix) -> Result<B::Tensor>;
        add_images(step: &B::Step, x: B::Tensor, level: usize) -> Result<B::Tensor>;
        norm(x: &B::Tensor, norm: &B::Norm) -> Result<B::Tensor>;
        linear(x: &B::Tensor, matrix: &B::Matrix) -> Result<B::Tensor>;
        gated_mlp(x: &B::Tensor, mlp: &B::GatedMlp) -> Result<B::Tensor>;
        experts(x: &B::Tensor, experts: &B::Experts) -> Result<B::Tensor>;
        join_columns(x: &B::Tensor, y: &B::Tensor) -> Result<B::Tensor>;
        attention(step: &B::Step, qkv: B::Tensor, layer: &B::Attention) -> Result<B::Tensor>;
        delta(step: &B::Step, input: B::Tensor, layer: &B::Delta) -> Result<B::Tensor>;
        previous_rows(step: &B::Step, x: Option<&B::Tensor>, carry: &B::Carry) -> Result<B::Tensor>;
        carry(step: &B::Step, x: &B::Tensor, carry: &B::Carry) -> Result<()>;
        output_rows(step: &B::Step, x: B::Tensor) -> Result<B::Tensor>;
    }
}

impl<B: Encoder> Encoder for Faulty<B> {
    type LayerNorm = B::LayerNorm;
    type Patches = B::Patches;

    forward! {
        load_layer_norm(norm: &NormSpec, bias: &[f32]) -> Result<B::LayerNorm>;
        upload(values: &[f32], width: usize) -> Result<B::Tensor>;
        download(x: &B::Tensor) -> Result<Vec<f32>>;
        evaluate(x: &B::Tensor) -> Result<()>;
        layer_norm(x: &B::Tensor, norm: &B::LayerNorm) -> Result<B::Tensor>;
        gelu(x: B::Tensor, form: Gelu) -> Result<B::Tensor>;
        reshape(x: B::Tensor, width: usize) -> Result<B::Tensor>;
        join_rows(parts: Vec<B::Tensor>) -> Result<B::Tensor>;
        patches(qkv: B::Tensor, heads: usize, angles: Option<&[f32]>) -> Result<B::Patches>;
        attend_all(patches: &B::Patches, rows: Range<usize>) -> Result<B::Tensor>;
    }
}
