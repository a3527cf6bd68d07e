//! Random workloads on every kind of store. The toy checks each step against the budgets and the tokens of a solo run.

use std::collections::BTreeSet;

use fastrand::Rng;
use russet_scheduler::{Input, Limits, Request, Step};

use crate::toy::{Toy, ToyStore, limits};

const LONGEST_PROMPT: usize = 150;
const MOST_TOKENS: usize = 40;

fn pick(random: &mut Rng, choices: &[usize]) -> usize {
    *random.choice(choices).unwrap()
}

fn random_toy(random: &mut Rng) -> Toy {
    let budget = (LONGEST_PROMPT + MOST_TOKENS) * pick(random, &[1, 1, 2, 3, 50]);
    let mut store = ToyStore::new(budget, random.bool(), pick(random, &[1, 1, 7, 1000]));
    store.beside_images = (LONGEST_PROMPT + MOST_TOKENS).max(budget * 3 / 4);
    let (tokens, outputs) = (pick(random, &[1, 3, 16, 64, 1000]), pick(random, &[1, 5, 1000]));
    let limits = limits(tokens, outputs, pick(random, &[1, 4, 32]), pick(random, &[0, 2, 64]));
    let image_step_tokens = pick(random, &[tokens, 2, 100]).try_into().unwrap();
    let mut toy = Toy::new(store, Limits { image_step_tokens, ..limits }, random.bool());
    toy.drafter = random.bool().then(|| random.fork());
    toy
}

/// Adds a request that repeats, continues or branches from an earlier one.
fn add_random(toy: &mut Toy, random: &mut Rng, earlier: &mut Vec<Vec<u32>>) {
    let mut prompt = earlier[random.usize(..earlier.len())].clone();
    prompt.truncate(random.usize(..LONGEST_PROMPT));
    prompt.extend((0..random.usize(usize::from(prompt.is_empty())..50)).map(|_| random.u32(..3)));
    prompt.truncate(LONGEST_PROMPT);
    let first_output = (random.u8(..4) == 0).then(|| random.usize(..=prompt.len()));
    let mut positions = |count| {
        let positions: BTreeSet<_> = (0..random.usize(..=count)).map(|_| random.usize(..=prompt.len())).collect();
        Vec::from_iter(positions)
    };
    let (resume_points, images) = (positions(5), positions(4).chunks_exact(2).map(|ends| ends[0]..ends[1]).collect());
    let (max_tokens, partition) = (random.usize(..=MOST_TOKENS), pick(random, &[0, 0, 0, 1, 2]) as u64);
    earlier.push(toy.add_request(Request { prompt, max_tokens, first_output, resume_points, images, partition }));
}

#[test]
fn no_workload_exceeds_a_budget_leaks_or_gets_stuck() {
    let mut steps: Vec<Step<usize>> = Vec::new();
    for seed in 0..400 {
        let random = &mut Rng::with_seed(seed);
        let (mut toy, mut earlier) = (random_toy(random), vec![vec![]]);
        while earlier.len() < 25 {
            match (random.u8(..20), random.choice(toy.live())) {
                (0, _) | (_, None) => (0..random.u8(1..6)).for_each(|_| add_random(&mut toy, random, &mut earlier)),
                (1, Some(id)) => toy.cancel(id),
                (2, Some(id)) => toy.pause(id),
                (3, _) => toy.resume_all(),
                _ => steps.push(toy.step()),
            }
        }
        steps.extend(toy.drain());
        toy.scheduler.clear_cache();
        assert_eq!(toy.scheduler.store().live_states(), 0, "seed {seed}");
    }
    assert!(steps.iter().all(|step| step.too_long.is_empty()));
    assert!(steps.iter().flat_map(|step| &step.preempted).count() > 100);
    assert!(steps.iter().flat_map(|step| &step.admitted).filter(|(_, reused)| *reused > 0).count() > 1000);
    assert!(steps.iter().flat_map(|step| &step.spans).any(|span| matches!(span.input, Input::Pending(_))));
    assert!(steps.iter().flat_map(|step| &step.spans).filter(|span| span.drafts > 0).count() > 1000);
}

#[test]
fn no_sequence_starves_under_endless_arrivals() {
    for seed in 0..60 {
        let random = &mut Rng::with_seed(seed);
        let (mut toy, mut earlier) = (random_toy(random), vec![vec![]]);
        (0..12).for_each(|_| add_random(&mut toy, random, &mut earlier));
        for steps in 0.. {
            if toy.live()[0] >= 12 {
                break;
            }
            toy.step();
            while toy.live().len() < 40 {
                add_random(&mut toy, random, &mut earlier);
            }
            assert!(steps < 20_000, "seed {seed}: sequence {} starves", toy.live()[0]);
        }
    }
}
