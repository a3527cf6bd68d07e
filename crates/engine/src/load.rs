//! Loading the models, and sizing the engine to them.

use std::num::NonZeroUsize;

use russet_checkpoint::{Checkpoint, Draft, Error};
use russet_kernels::{Backend, Encoder, Profile, StepLimits};
use russet_model::Model;
use russet_model::vision::Tower;
use russet_scheduler::Limits;

use crate::budget::Budget;
use crate::device::{Device, Scheduler};
use crate::images::{Images, piece_tokens};
use crate::memory::bytes_for_weights;
use crate::runner::Runner;
use crate::speculation::{DraftModel, Speculator};
use crate::{Capabilities, Drafter, EngineOptions, MAX_DRAFTS, Models, Mtp, Speculation, StartError};

/// The most logits in a step, so that scoring a long prompt takes no more memory than scoring a short one.
const STEP_LOGIT_BYTES: usize = 64 << 20;

/// The most states in the prefix cache. Each holds buffers in every layer, and Metal limits their number.
const CACHE_ENTRIES: usize = 512;

/// Models with one tokenizer pad their vocabularies differently, but by less than one part in this many.
const PADDING_RATIO: usize = 64;

/// What the engine's thread works with.
pub(crate) struct Loaded<B: Encoder> {
    pub(crate) scheduler: Scheduler<B>,
    pub(crate) speculator: Speculator,
    pub(crate) images: Option<Images<B>>,
    pub(crate) capabilities: Capabilities,
}

pub(crate) fn load<B: Encoder>(
    make_backend: impl FnOnce() -> russet_kernels::Result<B>,
    Models { checkpoint, draft }: Models,
    options: &EngineOptions,
) -> Result<Loaded<B>, StartError> {
    let draft = choose_draft(&checkpoint, draft, options.speculation)?;
    if options.image_step_tokens.is_some() && checkpoint.vision().is_none() {
        return Err(StartError(
            "--mllm-prefill-step-size is for prompts with images, but this model takes none".into(),
        ));
    }
    let mut backend = make_backend().map_err(StartError::new)?;
    check_fit(&checkpoint, draft.as_ref(), &backend.profile())?;
    let model = match &draft {
        Some(Draft::Head(head)) => Model::load_with_head(&checkpoint, head, &mut backend),
        _ => Model::load(&checkpoint, &mut backend),
    };
    let model = model.map_err(StartError::new)?;
    let tower = Tower::load(&checkpoint, &mut backend).map_err(StartError::new)?;
    let (vocab_size, context_length) = (checkpoint.config().vocab_size, checkpoint.config().context_length);
    let vision = checkpoint.vision().cloned();
    // The mapped files go before free memory is measured.
    drop(checkpoint);
    let (model_drafter, mut second) = match draft {
        None => (None, None),
        Some(Draft::Head(_)) => (Some(Drafter::Mtp), None),
        Some(Draft::Model(checkpoint)) => (Some(Drafter::Model), Some(load_sibling(checkpoint, &backend)?)),
    };

    let profile = backend.profile();
    let limits = limits(options, &profile, vocab_size);
    let (step_tokens, image_step_tokens) = (limits.step_tokens.get(), limits.image_step_tokens.get());
    let drafters = options.speculation.lookup.then_some(Drafter::Lookup).into_iter().chain(model_drafter);
    let drafters: Vec<_> = drafters.filter(|_| options.speculation.max_drafts > 0).collect();
    let max_drafts = if drafters.is_empty() { 0 } else { options.speculation.max_drafts };
    backend.set_limits(StepLimits { tokens: step_tokens.max(image_step_tokens), drafts: max_drafts });
    second.iter_mut().for_each(|(runner, _)| runner.backend.set_limits(StepLimits { tokens: step_tokens, drafts: 0 }));
    let sibling = second.as_mut().map(|(runner, _)| &mut runner.backend);
    let budget = Budget::divide(options, &profile, context_length, &mut backend, sibling, tower.is_some())?;

    let capabilities = Capabilities {
        backend: profile.description,
        vocab_size,
        context_length,
        max_sequence_tokens: budget.longest_sequence,
        max_requests: options.max_sequences.get().saturating_add(options.max_queued),
        cache_bytes: budget.total,
        step_tokens,
        resumes_anywhere: backend.resumes_anywhere(),
        drafters,
        max_drafts,
        vision,
        image_step_tokens,
        image_bytes: budget.images,
        planner: tower.as_ref().map(Tower::planner),
    };
    let draft_model = second.map(|(runner, context_length)| DraftModel::new(runner, context_length, step_tokens));
    let device = Device::new(Runner::new(model, backend, vocab_size), draft_model, budget.sequences);
    Ok(Loaded {
        scheduler: Scheduler::new(device, limits),
        speculator: Speculator::new(Speculation { max_drafts, ..options.speculation }, model_drafter),
        images: tower
            .map(|tower| Images::new(tower, piece_tokens(image_step_tokens), budget.images, options.prefix_cache)),
        capabilities,
    })
}

/// The head or the model that is to draft, if any.
fn choose_draft(
    checkpoint: &Checkpoint,
    given: Option<Draft>,
    options: Speculation,
) -> Result<Option<Draft>, StartError> {
    let Speculation { mtp, max_drafts, .. } = options;
    let refuse = |problem: &str| Err(StartError(problem.into()));
    match given {
        _ if max_drafts > MAX_DRAFTS => refuse(&format!("--mtp-num-draft-tokens must be at most {MAX_DRAFTS}")),
        _ if max_drafts == 0 && (given.is_some() || mtp == Mtp::Required) => {
            refuse("--draft-model and --enable-mtp need speculation, which is off")
        }
        Some(Draft::Model(_)) if mtp == Mtp::Required => {
            refuse("--enable-mtp asks for an MTP head, but --draft-model names a whole model; give one of the two")
        }
        Some(Draft::Model(draft)) => {
            let (own, other) = (checkpoint.config().vocab_size, draft.config().vocab_size);
            if own.abs_diff(other) > own / PADDING_RATIO {
                return refuse(&format!("--draft-model must share the model's {own} tokens, but has {other}"));
            }
            Ok(Some(Draft::Model(draft)))
        }
        None if mtp == Mtp::Required || (mtp == Mtp::Auto && max_drafts > 0 && checkpoint.has_head()) => {
            checkpoint.head().map(|head| Some(Draft::Head(head))).map_err(StartError::new)
        }
        head_or_none => Ok(head_or_none),
    }
}

/// Refuses weights that cannot fit in memory, before they are read.
fn check_fit(checkpoint: &Checkpoint, draft: Option<&Draft>, empty: &Profile) -> Result<(), StartError> {
    let draft_bytes = match draft {
        None => 0,
        Some(Draft::Head(head)) => head.weight_bytes(empty.widens_codes),
        Some(Draft::Model(model)) => model.weight_bytes(empty.widens_codes),
    };
    let (needed, available) = (checkpoint.weight_bytes(empty.widens_codes) + draft_bytes, bytes_for_weights(empty));
    if needed > available { Err(StartError::new(Error::TooLarge { needed, available })) } else { Ok(()) }
}

/// A second model beside that of `backend`, and its context length.
fn load_sibling<B: Backend>(checkpoint: Checkpoint, backend: &B) -> Result<(Runner<B>, usize), StartError> {
    let mut sibling = backend.sibling().map_err(StartError::new)?;
    let model = Model::load(&checkpoint, &mut sibling).map_err(StartError::new)?;
    Ok((Runner::new(model, sibling, checkpoint.config().vocab_size), checkpoint.config().context_length))
}

fn limits(options: &EngineOptions, profile: &Profile, vocab_size: usize) -> Limits {
    let at_least_one = |size| NonZeroUsize::new(size).unwrap_or(NonZeroUsize::MIN);
    let step_tokens = options.step_tokens.unwrap_or(at_least_one(profile.step_tokens));
    Limits {
        step_tokens,
        image_step_tokens: options.image_step_tokens.unwrap_or(step_tokens),
        step_outputs: at_least_one(STEP_LOGIT_BYTES / (vocab_size * size_of::<f32>())),
        sequences: options.max_sequences,
        cache_entries: if options.prefix_cache { CACHE_ENTRIES } else { 0 },
    }
}
