//! What each policy does, counted exactly.

use std::ops::Range;

use russet_scheduler::{Limits, Request, SequenceId, Step};

use crate::toy::{Toy, ToyStore, computed_tokens, limits};

fn roomy(step_tokens: usize) -> Toy {
    Toy::new(ToyStore::new(1 << 20, true, 1), limits(step_tokens, 1000, 64, 64), false)
}

pub fn admitted(steps: &[Step<usize>]) -> Vec<(SequenceId, usize)> {
    steps.iter().flat_map(|step| step.admitted.clone()).collect()
}

/// Runs a request alone, and returns how many tokens it reused.
pub fn reused(toy: &mut Toy, prompt: impl IntoIterator<Item = u32>) -> usize {
    toy.add(prompt.into_iter().collect(), 1, None);
    admitted(&toy.drain())[0].1
}

pub fn tokens(range: Range<u32>) -> Vec<u32> {
    range.collect()
}

#[test]
fn a_stream_advances_in_every_step_of_a_long_prompt() {
    let mut toy = roomy(101);
    toy.add(tokens(0..5), 100, None);
    toy.step();
    toy.add(tokens(1000..7000), 1, None);
    for chunk in 0..60 {
        let spans: Vec<_> = toy.step().spans.into_iter().map(|span| (span.id, span.positions)).collect();
        assert_eq!(spans, [(0, 5 + chunk..6 + chunk), (1, 100 * chunk..100 * (chunk + 1))]);
    }
}

#[test]
fn more_streams_than_a_step_holds_take_turns() {
    for ahead in [false, true] {
        let mut toy = Toy::new(ToyStore::new(1 << 20, true, 1), limits(2, 1000, 64, 0), ahead);
        (0..8).for_each(|id| drop(toy.add(vec![id; 3], 500, None)));
        let steps: Vec<_> = (0..100).map(|_| toy.step()).collect();
        for window in steps[40..].windows(4) {
            assert!((0..8).all(|id| window.iter().flat_map(|step| &step.spans).any(|span| span.id == id)));
        }
    }
}

#[test]
fn prompts_that_arrive_together_compute_their_prefix_once_and_then_join_in_one_step() {
    for (shares, ahead) in [(true, false), (false, true)] {
        let mut toy = Toy::new(ToyStore::new(1 << 20, shares, 1), limits(128, 1000, 64, 64), ahead);
        (0..8).for_each(|id| drop(toy.add([tokens(0..300), vec![1000 + id; 5]].concat(), 4, None)));
        let steps = toy.drain();
        assert_eq!(computed_tokens(&steps), 300 + 8 * (5 + 3));
        assert_eq!(steps[3].admitted, (1..8).map(|id| (id, 300)).collect::<Vec<_>>());
    }
}

#[test]
fn many_items_do_not_each_repeat_the_last_few_tokens_of_their_query() {
    let mut toy = roomy(256);
    (0..64).for_each(|id| drop(toy.add([tokens(0..520), vec![1000 + id; 2]].concat(), 0, None)));
    assert!(computed_tokens(&toy.drain()) < 520 + 64 * 2 + 16);
}

#[test]
fn a_short_shared_prefix_delays_nobody() {
    let mut toy = roomy(256);
    (0..4).for_each(|id| drop(toy.add([tokens(0..3), vec![1000 + id; 20]].concat(), 1, None)));
    assert_eq!(toy.drain().len(), 1);
}

#[test]
fn the_next_turn_reuses_the_reply_and_replaces_its_entry() {
    let mut toy = roomy(64);
    let turn = toy.add(tokens(0..40), 10, None);
    toy.drain();
    assert_eq!(reused(&mut toy, turn.into_iter().chain(0..9)), 49);
    assert_eq!(toy.scheduler.store().live_states(), 1);
}

#[test]
fn reuse_stops_at_the_first_scored_position() {
    let mut toy = roomy(64);
    reused(&mut toy, 0..100);
    toy.add(tokens(0..100), 0, Some(30));
    assert_eq!(admitted(&toy.drain()), [(1, 30)]);
}

#[test]
fn a_cancelled_prompt_leaves_its_finished_chunks() {
    let mut toy = roomy(100);
    toy.add(tokens(0..1000), 1, None);
    (0..3).for_each(|_| drop(toy.step()));
    toy.cancel(0);
    assert_eq!(reused(&mut toy, 0..1000), 300);
}

#[test]
fn a_fork_that_does_not_fit_takes_the_entry_over() {
    let mut toy = Toy::new(ToyStore::new(120, false, 1), limits(64, 1000, 64, 64), false);
    reused(&mut toy, 0..100);
    assert_eq!(reused(&mut toy, (0..90).chain(500..520)), 90);
}

#[test]
fn the_least_recently_used_entry_goes_first_by_memory_and_by_count() {
    for (budget, entries) in [(160, 64), (1 << 20, 3)] {
        let mut toy = Toy::new(ToyStore::new(budget, true, 1), limits(64, 1000, 64, entries), false);
        let reuses = [0, 100, 200, 0, 300, 0, 200, 100].map(|first| reused(&mut toy, first..first + 48));
        assert_eq!(reuses, [0, 0, 0, 47, 0, 47, 47, 0]);
    }
}

#[test]
fn the_youngest_is_preempted_once_and_keeps_most_of_its_work() {
    let mut toy = Toy::new(ToyStore::new(2040, true, 1), limits(4096, 1000, 64, 64), false);
    toy.add(tokens(0..1000), 100, None);
    toy.add(tokens(1000..2000), 100, None);
    let steps = toy.drain();
    assert_eq!(steps.iter().flat_map(|step| step.preempted.clone()).collect::<Vec<_>>(), [1]);
    assert_eq!(admitted(&steps), [(0, 0), (1, 0), (1, 765)]);
}

#[test]
fn a_sequence_that_cannot_fit_alone_is_dropped_and_the_others_run() {
    let mut toy = Toy::new(ToyStore::new(100, true, 1), limits(64, 1000, 64, 64), true);
    toy.add(tokens(0..101), 1, None);
    toy.add(tokens(200..290), 50, None);
    toy.add(tokens(300..305), 50, None);
    assert_eq!(toy.drain().iter().flat_map(|step| step.too_long.clone()).collect::<Vec<_>>(), [0, 1]);
}

#[test]
fn drafts_take_what_the_step_has_left_and_never_pass_the_token_limit() {
    let mut toy = roomy(8);
    toy.add(tokens(0..4), 4, None);
    toy.add(tokens(10..14), 100, None);
    toy.step();
    let mut step = toy.scheduler.schedule();
    assert_eq!([0, 1].map(|span| toy.scheduler.reserve_drafts(&mut step, span, 16)), [2, 4]);
}

#[test]
fn only_the_images_past_the_reused_prefix_are_asked_for() {
    let mut toy = roomy(64);
    for shared in [100, 45] {
        let prompt = (0..shared).chain(1000..).take(100).collect();
        toy.add_request(Request { prompt, images: vec![5..30, 40..60, 70..100], ..Request::default() });
        toy.drain();
    }
    assert_eq!(toy.supplied, [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2)]);
}

#[test]
fn prompts_with_images_have_their_own_step_and_other_work_comes_out_of_it() {
    for (image_step, expected) in [(10, [10, 3, 10]), (200, [199, 192, 199])] {
        let limits = Limits { image_step_tokens: image_step.try_into().unwrap(), ..limits(64, 1000, 64, 64) };
        let mut toy = Toy::new(ToyStore::new(1 << 20, true, 1), limits, false);
        toy.add(tokens(0..5), 100, None);
        toy.add_request(Request { prompt: tokens(10..2000), images: vec![0..9, 9..20], ..Request::default() });
        (0..4).for_each(|_| drop(toy.step()));
        let rows = [0, 7, 0].map(|charged| {
            toy.scheduler.charge(charged);
            toy.step().rows() - 1
        });
        assert_eq!(rows, expected);
    }
}

#[test]
fn partitions_neither_reuse_nor_wait_for_each_other() {
    for stride in [1, 1000] {
        let mut toy = Toy::new(ToyStore::new(1 << 20, true, stride), limits(1000, 1000, 64, 64), false);
        let mut add_together = |partitions: &[u64]| {
            for &partition in partitions {
                toy.add_request(Request { prompt: tokens(0..100), max_tokens: 5, partition, ..Request::default() });
            }
            toy.drain()
        };
        let cold = add_together(&[0, 1, 1]);
        assert_eq!(cold[0].admitted, [(0, 0), (1, 0)]);
        assert_eq!(admitted(&cold[1..]), [(2, 99)]);
        assert_eq!(admitted(&add_together(&[2, 1, 0])), [(3, 0), (4, 99), (5, 99)]);
    }
}

#[test]
fn a_paused_sequence_yields_its_slot_and_resumes_from_the_cache() {
    let mut toy = Toy::new(ToyStore::new(1 << 20, true, 1), limits(100, 1000, 1, 64), false);
    toy.add(tokens(0..20), 10, None);
    toy.add(tokens(100..120), 2, None);
    toy.step();
    toy.pause(0);
    assert_eq!(admitted(&[(); 3].map(|()| toy.step())), [(1, 0)]);
    assert_eq!((toy.live(), toy.scheduler.running(), toy.scheduler.waiting()), (vec![0], 0, 0));
    assert_eq!(admitted(&toy.drain()), [(0, 20)]);
}

#[test]
fn scoring_many_short_items_leaves_the_cache_to_others() {
    let mut toy = roomy(100);
    reused(&mut toy, 1000..1100);
    let item = |id, length| [tokens(0..40), vec![id; length]].concat();
    (2000..2200).for_each(|id| drop(toy.add(item(id, 4), 0, None)));
    toy.add(item(3000, 30), 0, None);
    toy.drain();
    assert_eq!(reused(&mut toy, 1000..1100), 99);
    assert_eq!(reused(&mut toy, item(2199, 4)), 40);
    assert_eq!(reused(&mut toy, item(3000, 30)), 69);
}

#[test]
fn short_items_still_share_the_end_of_their_query() {
    let mut toy = roomy(1000);
    reused(&mut toy, 0..40);
    (2000..2060).for_each(|id| drop(toy.add([tokens(0..50), vec![id; 4]].concat(), 0, None)));
    let steps = toy.drain();
    // Ten tokens are too few for the second item to wait for; the others do.
    assert_eq!((steps.len(), computed_tokens(&steps)), (2, 2 * 10 + 60 * 4));
}
