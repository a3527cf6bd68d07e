//! A backend without a model. Its logits are a hash of all that a state holds, and a position costs one byte.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Barrier, Mutex};

use russet_checkpoint::Weight;
use russet_kernels::{
    AttentionSpec, Backend, Batch, DeltaSpec, Encoder, Error, ExpertsSpec, Gelu, Input, MlpSpec, NO_TOKEN, NormSpec,
    Output, Profile, Result, Selection, StateId, StepLimits, Store,
};
use russet_sampling::{Draw, Scratch};

/// What can happen at a step.
#[derive(Clone)]
pub enum Cue {
    SubmitFails,
    SubmitPanics,
    CollectFails,
    CollectPanics,
    /// Submitting fails, and takes every state with it.
    LosesAll,
    /// The first output row is not a number.
    NotANumber,
    /// The step meets the test at this barrier twice, so that the test can act in between.
    Pause(Arc<Barrier>),
    /// From this step on, the store panics.
    StoreBreaks,
}

/// The shape of a span: its start, its length and its outputs.
pub type Shape = (usize, usize, usize);

#[derive(Default)]
pub struct Fake {
    pub vocab_size: usize,
    pub pipelined: bool,
    pub spare_device_bytes: Option<usize>,
    /// By the number of the step, from zero.
    pub cues: HashMap<usize, Cue>,
    /// The same for a draft model.
    pub sibling_cues: HashMap<usize, Cue>,
    /// Makes the logits depend only on the last token, so that greedy decoding soon loops.
    pub forgetful: bool,
    /// The spans of every step.
    pub log: Arc<Mutex<Vec<Vec<Shape>>>>,
    pub inner: Inner,
}

#[derive(Default)]
pub struct Inner {
    budget: usize,
    /// The tokens and the reservation of each state.
    states: HashMap<StateId, (Vec<u32>, usize)>,
    created: usize,
    /// The tokens that the last step selected.
    selected: Vec<u32>,
    uncollected: VecDeque<usize>,
    broken: bool,
    /// The states up to this one are lost.
    lost: usize,
}

pub struct Step {
    number: usize,
    output: Output<Vec<f32>>,
}

pub fn logits(tokens: &[u32], vocab_size: usize) -> Vec<f32> {
    let mix = |hash: u32, word: u32| (hash ^ word).wrapping_mul(0x9e37_79b1).rotate_left(15);
    let hash = tokens.iter().copied().fold(1, mix);
    (0..vocab_size as u32).map(|token| (mix(mix(hash, token), 1) >> 8) as f32 / (1 << 21) as f32).collect()
}

impl Fake {
    fn state(&mut self, state: StateId) -> &mut (Vec<u32>, usize) {
        self.inner.states.get_mut(&state).expect("the state is live")
    }

    fn select(&self, rows: &[f32], selections: &[Selection]) -> Vec<u32> {
        assert!(self.pipelined && rows.len() == selections.len() * self.vocab_size);
        let pick = |(row, &Selection { temperature, top_k, top_p, min_p, uniform })| {
            Draw { temperature, top_k, top_p, min_p, uniform }.pick(row, &mut Scratch::default()).unwrap_or(NO_TOKEN)
        };
        rows.chunks(self.vocab_size).zip(selections).map(pick).collect()
    }
}

/// Operations that do nothing.
macro_rules! nothing {
    ($($name:ident($($argument:ty),*);)*) => {
        $(fn $name(&mut self, $(_: $argument),*) -> Result<()> {
            Ok(())
        })*
    };
}

impl Store for Fake {
    fn set_limits(&mut self, _: StepLimits) {}

    fn resumes_anywhere(&self) -> bool {
        true
    }

    fn set_budget(&mut self, bytes: usize) {
        self.inner.budget = bytes;
    }

    fn used_bytes(&self) -> usize {
        self.inner.states.values().map(|(_, reserved)| reserved).sum()
    }

    fn bytes_for(&self, tokens: usize) -> usize {
        tokens
    }

    fn create(&mut self) -> StateId {
        self.inner.created += 1;
        self.inner.states.insert(StateId(self.inner.created), Default::default());
        StateId(self.inner.created)
    }

    fn reserve(&mut self, state: StateId, length: usize) -> bool {
        let growth = length.saturating_sub(self.state(state).1);
        let fits = self.used_bytes() + growth <= self.inner.budget;
        self.state(state).1 += if fits { growth } else { 0 };
        fits
    }

    fn resumable(&self, state: StateId, position: usize) -> usize {
        assert!(!self.inner.broken, "the store is broken");
        position.min(self.inner.states[&state].0.len())
    }

    fn fork(&mut self, state: StateId, position: usize) -> Option<StateId> {
        let copy = (self.state(state).0[..position].to_vec(), position);
        let fork = (self.used_bytes() + position <= self.inner.budget).then(|| self.create())?;
        *self.state(fork) = copy;
        Some(fork)
    }

    fn truncate(&mut self, state: StateId, position: usize) {
        self.state(state).0.truncate(position);
        self.state(state).1 = position;
    }

    fn shelve(&mut self, _: StateId) {}

    fn is_lost(&self, state: StateId) -> bool {
        state.0 <= self.inner.lost
    }

    fn release(&mut self, state: StateId) {
        self.inner.states.remove(&state).expect("a state is released once");
    }
}

impl Backend for Fake {
    type Tensor = ();
    type Matrix = ();
    type Norm = ();
    type GatedMlp = ();
    type Experts = ();
    type Attention = ();
    type Delta = ();
    type Carry = ();
    type Step = Step;
    type Pending = Step;
    type Logits = Vec<f32>;

    fn profile(&self) -> Profile {
        let Self { pipelined, spare_device_bytes, .. } = *self;
        Profile { description: "fake".into(), step_tokens: 100, pipelined, spare_device_bytes, widens_codes: false }
    }

    fn sibling(&self) -> Result<Self> {
        let Self { vocab_size, pipelined, .. } = *self;
        Ok(Self { vocab_size, pipelined, cues: self.sibling_cues.clone(), ..Self::default() })
    }

    fn share_work(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..count).rev().for_each(task);
    }

    fn begin(&mut self, batch: &Batch<'_>) -> Result<Step> {
        let number = self.log.lock().unwrap().len();
        self.log.lock().unwrap().push(batch.spans.iter().map(|span| (span.start, span.rows(), span.outputs)).collect());
        let (vocab_size, forgetful, cue) = (self.vocab_size, self.forgetful, self.cues.get(&number).cloned());
        let mut rows = Vec::new();
        for span in batch.spans {
            let input = match span.input {
                Input::Tokens(tokens) => tokens.to_vec(),
                Input::Pending(row) => vec![self.inner.selected[row]],
            };
            assert!(!self.is_lost(span.state), "a lost state is only released");
            let (tokens, reserved) = self.state(span.state);
            assert!(tokens.len() == span.start && span.end() <= *reserved);
            tokens.extend(input);
            let seen = |position: usize| &tokens[if forgetful { position } else { 0 }..=position];
            rows.extend(
                (span.end() - span.outputs..span.end()).flat_map(|position| logits(seen(position), vocab_size)),
            );
            if let Some(Cue::SubmitFails | Cue::SubmitPanics | Cue::CollectFails | Cue::CollectPanics) = cue {
                // A failed step spoils its states, so that any later use of them changes an answer.
                tokens[0] += 1;
            }
        }
        match cue {
            Some(Cue::NotANumber) => rows[0] = f32::NAN,
            Some(Cue::Pause(barrier)) => {
                barrier.wait();
                barrier.wait();
            }
            Some(Cue::LosesAll) => self.inner.lost = self.inner.created,
            Some(Cue::StoreBreaks) => self.inner.broken = true,
            _ => {}
        }
        let tokens = batch.selections.map(|selections| self.select(&rows, selections));
        Ok(Step { number, output: tokens.map_or(Output::Logits(rows), Output::Tokens) })
    }

    fn submit(&mut self, step: Step, _: Option<()>) -> Result<Step> {
        match self.cues.get(&step.number) {
            Some(Cue::SubmitFails | Cue::LosesAll) => return Err(Error("on cue".into())),
            Some(Cue::SubmitPanics) => panic!("on cue"),
            _ => {}
        }
        self.inner.selected = if let Output::Tokens(tokens) = &step.output { tokens.clone() } else { Vec::new() };
        self.inner.uncollected.push_back(step.number);
        assert!(self.inner.uncollected.len() <= 1 + usize::from(self.pipelined));
        Ok(step)
    }

    fn collect(&mut self, step: Step) -> Result<Output<Vec<f32>>> {
        assert_eq!(self.inner.uncollected.pop_front(), Some(step.number), "steps are collected in order");
        match self.cues.get(&step.number) {
            Some(Cue::CollectFails) => Err(Error("on cue".into())),
            Some(Cue::CollectPanics) => panic!("on cue at step {}", step.number),
            _ => Ok(step.output),
        }
    }

    nothing! {
        load_matrix(&[Weight]);
        load_norm(&NormSpec);
        load_gated_mlp(&MlpSpec);
        load_experts(&ExpertsSpec);
        load_attention(&AttentionSpec);
        load_delta(&DeltaSpec);
        load_carry(usize);
        embed(&Step, &());
        add_images(&Step, (), usize);
        norm(&(), &());
        linear(&(), &());
        gated_mlp(&(), &());
        experts(&(), &());
        join_columns(&(), &());
        add((), &());
        attention(&Step, (), &());
        delta(&Step, (), &());
        previous_rows(&Step, Option<&()>, &());
        carry(&Step, &(), &());
        output_rows(&Step, ());
    }
}

impl Encoder for Fake {
    type LayerNorm = ();
    type Patches = ();

    fn download(&mut self, (): &()) -> Result<Vec<f32>> {
        Err(Error("there are no values".into()))
    }

    nothing! {
        load_layer_norm(&NormSpec, &[f32]);
        upload(&[f32], usize);
        evaluate(&());
        layer_norm(&(), &());
        gelu((), Gelu);
        reshape((), usize);
        join_rows(Vec<()>);
        patches((), usize, Option<&[f32]>);
        attend_all(&(), Range<usize>);
    }
}
