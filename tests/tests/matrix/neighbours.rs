//! What one request may and may not take from another: prefixes, images, memory, time and failures.

use std::num::NonZeroUsize;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use russet_engine::{Counters, Engine, EngineOptions, Event, Request, Speculation};
use russet_kernels_cpu::{CpuBackend, CpuOptions};
use russet_sampling::{Grammar, Matcher, Next};
use russet_tests::faults::{Fault, Faults, INJECTED};
use russet_tests::matrix::{greedy, illustrated, plain, prompt, run, run_alone, three_images};
use russet_tests::models::open;
use russet_tests::vision::{QWEN3_5_VISION, QWEN3_VL};

use crate::cpu;

/// A prompt of `prompt(0, 20)`, an image, and more text.
fn with_image(model: &str) -> Request {
    let checkpoint = open(model);
    illustrated(&checkpoint, &[prompt(0, 20), prompt(1, 9)], &[&three_images(&checkpoint)[0]], 8)
}

#[test]
fn salts_share_neither_prefixes_nor_images() {
    for model in [QWEN3_VL, QWEN3_5_VISION] {
        let request = with_image(model);
        let (engine, solo) = (cpu(model, 1, None)(EngineOptions::default()), cpu(model, 1, None)(plain()));
        let solo = run_alone(&solo, std::slice::from_ref(&request)).remove(0);
        let ask = |salts: &[Option<&str>]| {
            let salted = |salt: &Option<&str>| Request { cache_salt: salt.map(Arc::from), ..request.clone() };
            assert!(run(&engine, &salts.iter().map(salted).collect::<Vec<_>>()).iter().all(|answer| *answer == solo));
            (engine.counters().cache_hits, engine.counters().encoded_images)
        };
        assert_eq!(ask(&[None, Some("a"), Some("b")]), (0, 3), "{model}");
        assert_eq!(ask(&[Some("c"), Some("c")]), (1, 4), "{model}");
        assert_eq!(ask(&[Some("b"), None, Some("")]), (3, 5), "{model}");
    }
}

#[test]
fn text_borrows_the_memory_for_images_until_one_comes() {
    let (budget, image) = (13 << 20, with_image(QWEN3_VL));
    let engine = cpu(QWEN3_VL, 1, None)(EngineOptions { cache_bytes: NonZeroUsize::new(budget), ..Default::default() });
    let texts: Vec<_> = (0..128).map(|topic| greedy(prompt(topic, 500), 4)).collect();
    let answers = run(&engine, &texts);
    assert!(engine.counters().used_bytes > budget * 7 / 8, "{:?}", engine.counters());

    let mixed = run(&engine, &[std::slice::from_ref(&image), &texts].concat());
    assert_eq!(mixed[..1], run_alone(&cpu(QWEN3_VL, 1, None)(plain()), &[image]));
    assert_eq!(mixed[1..], answers);
    assert!(engine.counters().peak_bytes <= budget);
}

#[test]
fn an_image_takes_its_memory_back_only_from_younger_requests() {
    let (budget, image) = (13 << 20, with_image(QWEN3_VL));
    let spawn = |cache_bytes| {
        let (cache_bytes, step_tokens) = (NonZeroUsize::new(cache_bytes), NonZeroUsize::new(512));
        cpu(QWEN3_VL, 1, None)(EngineOptions { cache_bytes, step_tokens, ..plain() })
    };
    // The texts fill nine tenths of the memory, and are still running when the image's turn comes.
    let roomy = spawn(8 * budget);
    run(&roomy, &[greedy(prompt(0, 1000), 20)]);
    let count = budget * 9 / 10 / roomy.counters().peak_bytes;
    let texts: Vec<_> = (0..count as u64).map(|topic| greedy(prompt(topic + 2, 900), 120)).collect();

    let image_last = [&texts[..], std::slice::from_ref(&image)].concat();
    let engine = spawn(budget);
    assert_eq!(run(&engine, &image_last), run(&roomy, &image_last));
    let Counters { preemptions, peak_bytes, .. } = engine.counters();
    assert!(preemptions == 0 && (budget * 3 / 4..=budget).contains(&peak_bytes), "{:?}", engine.counters());

    // These are admitted on the loan, and then have to make way for each other's images.
    let checkpoint = open(QWEN3_VL);
    let long =
        |topic| illustrated(&checkpoint, &[prompt(topic, 1), prompt(1, 900)], &[&three_images(&checkpoint)[0]], 2);
    let all_images: Vec<_> = (0..count as u64).map(long).collect();
    let engine = spawn(budget);
    assert_eq!(run(&engine, &all_images), run(&roomy, &all_images));
    assert!(engine.counters().preemptions > 0 && engine.counters().peak_bytes <= budget, "{:?}", engine.counters());
}

#[test]
fn a_fork_of_a_step_in_flight_fails_with_it_even_before_it_computes_anything() {
    let faults = Faults::default();
    faults.fail_next(Fault::CollectError);
    let backend = move || Ok(faults.wrap(CpuBackend::new(CpuOptions::default())?).feigning_a_pipeline());
    let options =
        EngineOptions { step_tokens: NonZeroUsize::new(20), speculation: Speculation::OFF, ..Default::default() };
    let engine = Engine::spawn(backend, open(QWEN3_VL), options).unwrap();
    // The second forks the first's 20 tokens while their step is in flight, and then waits for its image.
    let mut events = engine.submit(vec![greedy(prompt(0, 25), 8), with_image(QWEN3_VL)]).unwrap();
    let forked: Vec<_> = std::iter::from_fn(|| events.blocking_recv()).filter(|(index, _)| *index == 1).collect();
    let [(_, Event::Progress { cached: 20, .. }), (_, Event::Failed(message))] = &forked[..] else {
        panic!("{forked:?}")
    };
    assert!(message.contains(INJECTED));
}

/// Allows one token. The mask after it is found away from the engine's thread, between two meetings at the barrier.
#[derive(Clone, Debug)]
struct Slow(Next, Arc<Barrier>);

impl Grammar for Slow {
    fn first(&self) -> &Next {
        &self.0
    }

    fn matcher(&self) -> Box<dyn Matcher> {
        Box::new(self.clone())
    }

    fn setup_time(&self) -> Duration {
        Duration::from_secs(1)
    }
}

impl Matcher for Slow {
    fn advance(&mut self, _: u32) -> Result<Next, String> {
        self.1.wait();
        self.1.wait();
        Ok(Next::default())
    }

    fn interrupter(&self) -> Box<dyn Fn() + Send> {
        Box::new(|| ())
    }
}

#[test]
fn an_image_is_encoded_while_another_request_waits_for_its_mask() {
    let engine = cpu(QWEN3_VL, 1, None)(EngineOptions { step_tokens: NonZeroUsize::new(16), ..plain() });
    let slow = Slow(Next { allowed: [70].into_iter().collect(), ..Next::default() }, Arc::new(Barrier::new(2)));
    let barrier = Arc::clone(&slow.1);
    let _held = engine.submit(vec![Request { grammar: Some(Arc::new(slow)), ..greedy(prompt(5, 3), 8) }]).unwrap();
    barrier.wait();
    let mut events = engine.submit(vec![with_image(QWEN3_VL)]).unwrap();
    let (sender, last) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(std::iter::from_fn(|| events.blocking_recv()).last()));
    assert!(matches!(last.recv_timeout(Duration::from_secs(120)), Ok(Some((_, Event::Finished { .. })))));
    assert!(engine.counters().image_pieces > 3);
    barrier.wait();
}
