//! The fused layer operations that models are written in.

use russet_checkpoint::Weight;

use crate::{AttentionSpec, Batch, DeltaSpec, ExpertsSpec, MlpSpec, NormSpec, Result, Store};

/// What the engine needs to know about a backend.
#[derive(Clone, Debug)]
pub struct Profile {
    /// The backend and its device or instruction set, for people to read.
    pub description: String,
    /// A step size, in tokens, that is efficient and keeps running streams smooth.
    pub step_tokens: usize,
    /// Whether steps run while the host goes on, so that selecting tokens and keeping a step in flight pay.
    pub pipelined: bool,
    /// Whether codes of 2 or 3 bits take 4 in memory, and those of 5 or 6 take 8.
    pub widens_codes: bool,
    /// The bytes that the device can still hold, where that is less than the host's free memory may suggest.
    pub spare_device_bytes: Option<usize>,
}

/// Selected for a row that has a NaN, or whose greatest logit is infinite. A span may still go on from it.
pub const NO_TOKEN: u32 = u32::MAX;

/// What a step yields.
#[derive(Debug)]
pub enum Output<L> {
    /// `[output rows, vocabulary]` logits; empty if there are no output rows.
    Logits(L),
    /// One token, or [`NO_TOKEN`], for each output row, when the batch had selections.
    Tokens(Vec<u32>),
}

/// A device that runs models. It is created, used and dropped on one thread, so nothing here need be `Send`.
///
/// A step is [`begin`](Self::begin), the model's operations, [`submit`](Self::submit), and later
/// [`collect`](Self::collect). Steps are collected in order, and at most two are uncollected. After an error or a panic
/// the states of that step can only be released. All others stay valid, unless the device itself failed: `begin` then
/// refuses those that were lost.
pub trait Backend: Store + Sized + 'static {
    /// `[rows, width]` activations. The order of rows within a step is the backend's own affair.
    type Tensor;
    /// A weight matrix, laid out for the device.
    type Matrix;
    /// The weights of an RMS norm.
    type Norm;
    /// The weights of a gated block.
    type GatedMlp;
    /// A router and its experts.
    type Experts;
    /// An attention layer and its place in every state.
    type Attention;
    /// A recurrent layer and its place in every state.
    type Delta;
    /// A place in every state for the row of its last position.
    type Carry;
    /// What a backend derives from a batch once, for all layers.
    type Step;
    /// A step that has been submitted.
    type Pending;
    /// Logits on the host.
    type Logits: AsRef<[f32]>;

    /// Describes the backend as it is now.
    fn profile(&self) -> Profile;

    /// An empty backend on the same device and threads, for a second model.
    fn sibling(&self) -> Result<Self>;

    /// Calls `task` with each number below `count`, on any host threads that the backend has, between its steps.
    fn share_work(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..count).for_each(task);
    }

    /// Loads `parts`, which have the same columns and any encodings and biases, as one matrix with their rows in order.
    fn load_matrix(&mut self, parts: &[Weight]) -> Result<Self::Matrix>;

    /// Loads an RMS norm.
    fn load_norm(&mut self, spec: &NormSpec) -> Result<Self::Norm>;

    /// Loads a gated block.
    fn load_gated_mlp(&mut self, spec: &MlpSpec) -> Result<Self::GatedMlp>;

    /// Loads routed experts.
    fn load_experts(&mut self, spec: &ExpertsSpec) -> Result<Self::Experts>;

    /// Adds an attention layer to every state. All layers are loaded before the first state is created.
    fn load_attention(&mut self, spec: &AttentionSpec) -> Result<Self::Attention>;

    /// Adds a recurrent layer to every state.
    fn load_delta(&mut self, spec: &DeltaSpec) -> Result<Self::Delta>;

    /// Adds a row of `width` values to every state. Like a recurrent layer, it limits where states can resume.
    fn load_carry(&mut self, width: usize) -> Result<Self::Carry>;

    /// Starts a step and, unless it is tentative, extends each span's state to the span's end. Every layer and carry
    /// that was loaded must then be run.
    fn begin(&mut self, batch: &Batch<'_>) -> Result<Self::Step>;

    /// The row of `table`, which was loaded from one part, for each token of the step; for the tokens of images,
    /// their level 0.
    fn embed(&mut self, step: &Self::Step, table: &Self::Matrix) -> Result<Self::Tensor>;

    /// Adds a deeper `level` of the step's images, if it has any, to their rows.
    fn add_images(&mut self, step: &Self::Step, x: Self::Tensor, level: usize) -> Result<Self::Tensor>;

    /// Normalises each row.
    fn norm(&mut self, x: &Self::Tensor, norm: &Self::Norm) -> Result<Self::Tensor>;

    /// `x` times the transpose of `matrix`, plus any bias.
    fn linear(&mut self, x: &Self::Tensor, matrix: &Self::Matrix) -> Result<Self::Tensor>;

    /// Applies a gated block.
    fn gated_mlp(&mut self, x: &Self::Tensor, mlp: &Self::GatedMlp) -> Result<Self::Tensor>;

    /// Routes each row, and sums its experts.
    fn experts(&mut self, x: &Self::Tensor, experts: &Self::Experts) -> Result<Self::Tensor>;

    /// Each row of `x` followed by the same row of `y`.
    fn join_columns(&mut self, x: &Self::Tensor, y: &Self::Tensor) -> Result<Self::Tensor>;

    /// The sum of two tensors of one shape.
    fn add(&mut self, x: Self::Tensor, y: &Self::Tensor) -> Result<Self::Tensor>;

    /// Rotates queries and keys, stores keys and values, and attends. The result is `[rows, heads * head_dim]`.
    fn attention(&mut self, step: &Self::Step, qkv: Self::Tensor, layer: &Self::Attention) -> Result<Self::Tensor>;

    /// Advances a recurrent layer. The result is `[rows, value_heads * value_dim]`.
    fn delta(&mut self, step: &Self::Step, input: Self::Tensor, layer: &Self::Delta) -> Result<Self::Tensor>;

    /// For each token, the row of the position before it: from `x` within a span, from `carry` at a span's start, and
    /// zero at position 0. `x` is `None` in a tentative step.
    fn previous_rows(
        &mut self,
        step: &Self::Step,
        x: Option<&Self::Tensor>,
        carry: &Self::Carry,
    ) -> Result<Self::Tensor>;

    /// Keeps what later steps' [`previous_rows`](Self::previous_rows) will need of `x`. Called after this step's. What a
    /// tentative step keeps is seen only by the tentative step that follows it.
    fn carry(&mut self, step: &Self::Step, x: &Self::Tensor, carry: &Self::Carry) -> Result<()>;

    /// Keeps the output rows, in their order. The step has at least one.
    fn output_rows(&mut self, step: &Self::Step, x: Self::Tensor) -> Result<Self::Tensor>;

    /// Hands the step to the device. `logits` is `None` when the step has no output rows.
    fn submit(&mut self, step: Self::Step, logits: Option<Self::Tensor>) -> Result<Self::Pending>;

    /// Waits for a step.
    fn collect(&mut self, pending: Self::Pending) -> Result<Output<Self::Logits>>;
}
