//! Images are chunked, batched, cached and speculated on like any other part of a prompt.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};

use russet_engine::{EngineOptions, Event, ImageProgress, Request, RequestImage};
use russet_tests::matrix::{
    Matrix, fixed_depth, greedy, illustrated, image_requests, mixed_requests, plain, prompt, run, run_alone,
    three_images,
};
use russet_tests::models::{QWEN3_5, QWEN3_5_MLX, TINY, open};
use russet_tests::pictures::png;
use russet_tests::vision::{IDEFICS3, QWEN3_5_VISION, QWEN3_5_VISION_HEADLESS, QWEN3_VL, prepare};

use crate::cpu;
use crate::speculation::{assert_accepted_and_rejected, drafted};

const MODELS: [&str; 3] = [IDEFICS3, QWEN3_VL, QWEN3_5_VISION];

/// The same question about a red image and about a blue one of the same size.
fn questions(model: &str) -> [Request; 2] {
    let checkpoint = open(model);
    let [red, blue, _] = three_images(&checkpoint);
    [red, blue].map(|image| illustrated(&checkpoint, &[prompt(0, 9), prompt(1, 20)], &[&image], 8))
}

#[test]
fn images_answer_alike_under_every_mix() {
    for model in MODELS {
        let requests = [image_requests(&open(model), 3000, 40), mixed_requests(600, 72)].concat();
        let mut matrix = Matrix::new(cpu(model, 1, None), requests, None);
        assert_eq!(matrix.together(cpu(model, 2, None), 48).encoded_images, 3);

        matrix.speculation = fixed_depth(4);
        let own_step =
            |options| cpu(model, 1, None)(EngineOptions { image_step_tokens: NonZeroUsize::new(48), ..options });
        assert_accepted_and_rejected(matrix.together(own_step, 256).lookup, model);
        assert_accepted_and_rejected(matrix.together(drafted(model, model), 48).draft_model, model);
    }
}

#[test]
fn requests_with_images_are_preempted_like_any_other() {
    for model in MODELS {
        // The memory in which an image can be encoded holds many tokens, so these are small and the replies long.
        let checkpoint = open(model);
        let images = [0, 1, 2].map(|seed| prepare(&checkpoint, &png(32, 32, seed)));
        let ask =
            |topic| illustrated(&checkpoint, &[prompt(topic, 5), prompt(0, 5)], &[&images[topic as usize % 3]], 500);
        let requests = mixed_requests(100, 8).into_iter().chain((100..140).map(ask)).collect();
        let mut matrix = Matrix::new(cpu(model, 1, None), requests, None);
        assert!(matrix.preempted(cpu(model, 1, None), 48, false).encoded_images > 3);
        matrix.speculation = fixed_depth(2);
        matrix.preempted(cpu(model, 1, None), 48, true);
    }
}

#[test]
fn a_head_and_images_do_not_depend_on_each_other() {
    let cases = [
        (QWEN3_5_VISION, true, true),
        (QWEN3_5_VISION_HEADLESS, false, true),
        (QWEN3_5, true, false),
        (QWEN3_5_MLX, false, false),
    ];
    for (model, has_head, takes_images) in cases {
        let mut requests = mixed_requests(100, 16);
        requests.extend(if takes_images { image_requests(&open(model), 100, 16) } else { Vec::new() });
        let mut matrix = Matrix::new(cpu(model, 1, None), requests, None);
        matrix.speculation = fixed_depth(3);
        let counters = matrix.together(cpu(model, 1, None), 256);
        assert_eq!((counters.tentative_steps > 0, counters.mtp.drafted > 0), (has_head, has_head), "{model}");
        assert_eq!(counters.image_pieces > 0, takes_images, "{model}");
    }
}

#[test]
fn of_red_blue_and_red_only_the_third_reuses_its_image() {
    for model in MODELS {
        let [red, blue] = questions(model);
        let (cold, warm) = (cpu(model, 1, None)(plain()), cpu(model, 1, None)(EngineOptions::default()));
        let length = red.prompt.len() as u64;
        let cases = [(&red, 0..1, 1), (&blue, 0..10, 2), (&red, length - 1..length, 2)];
        let answers = cases.map(|(request, cached, encoded)| {
            let (requests, before) = ([request.clone()], warm.counters().cached_tokens);
            let answer = run(&warm, &requests);
            assert_eq!(answer, run(&cold, &requests));
            assert!(cached.contains(&(warm.counters().cached_tokens - before)), "{model}");
            assert_eq!((warm.counters().encoded_images, warm.counters().image_hits), (encoded, 0), "{model}");
            answer
        });
        assert_ne!(answers[0], answers[1]);
    }
}

#[test]
fn an_image_is_decoded_only_when_neither_its_prefix_nor_its_rows_are_cached() {
    let checkpoint = open(QWEN3_VL);
    let [image, ..] = three_images(&checkpoint);
    let decodings = Arc::new(AtomicUsize::new(0));
    let deferred = RequestImage::deferred(image.digest, image.grid, {
        let (image, decodings) = (Arc::clone(&image), Arc::clone(&decodings));
        move || {
            decodings.fetch_add(1, Ordering::Relaxed);
            Ok(Arc::clone(&image))
        }
    });
    let ask = |(before, after)| illustrated(&checkpoint, &[prompt(before, 9), prompt(after, 9)], &[&image], 8);
    let requests = [(0, 1), (0, 2), (3, 1)].map(ask);
    let solo = run_alone(&cpu(QWEN3_VL, 1, None)(plain()), &requests);

    let engine = cpu(QWEN3_VL, 1, None)(EngineOptions::default());
    assert!(!engine.has_seen(&image.digest));
    assert_eq!(
        run_alone(&engine, &requests.map(|request| Request { images: vec![deferred.clone()], ..request })),
        solo
    );
    let counters = engine.counters();
    assert_eq!((decodings.load(Ordering::Relaxed), counters.encoded_images, counters.image_hits), (1, 1, 1));
    assert!(engine.has_seen(&image.digest));
}

#[test]
fn text_is_served_while_an_image_decodes_and_a_failure_there_goes_no_further() {
    let [image, ..] = three_images(&open(QWEN3_VL));
    let pause = Arc::new(Barrier::new(2));
    let failing = RequestImage::deferred(image.digest, image.grid, {
        let pause = Arc::clone(&pause);
        move || {
            pause.wait();
            Err("on cue".into())
        }
    });
    let (engine, [red, _]) = (cpu(QWEN3_VL, 1, None)(EngineOptions::default()), questions(QWEN3_VL));
    let mut events = engine.submit(vec![Request { images: vec![failing], ..red.clone() }]).unwrap();
    assert_eq!(run(&engine, &[greedy(prompt(5, 30), 10)])[0].tokens.len(), 10);
    pause.wait();
    assert_eq!(std::iter::from_fn(|| events.blocking_recv()).last(), Some((0, Event::Failed("on cue".into()))));
    assert_eq!(run(&engine, &[red])[0].tokens.len(), 8);
}

#[test]
fn a_stream_gets_a_token_between_any_two_reports_of_an_encoding() {
    for model in MODELS {
        let engine = cpu(model, 1, None)(EngineOptions { step_tokens: NonZeroUsize::new(16), ..plain() });
        let [red, _] = questions(model);
        let mut events = engine.submit(vec![greedy(prompt(5, 3), 2000), red]).unwrap();
        let (mut tokens, mut reports) = (0, Vec::new());
        while let Some(event) = events.blocking_recv() {
            match event {
                (0, Event::Token { .. }) => tokens += 1,
                (1, Event::Progress { encoding: Some(progress), .. }) => reports.push((tokens, progress)),
                (1, Event::Finished { .. }) => break,
                _ => {}
            }
        }
        assert!(reports.len() > 3 && reports.is_sorted_by(|a, b| a.0 + 1 == b.0 && a.1.pieces_done < b.1.pieces_done));
        let pieces = engine.counters().image_pieces as usize;
        assert_eq!(reports.pop().unwrap().1, ImageProgress { image: 0, pieces_done: pieces, pieces });
    }
}

#[test]
fn images_keep_to_their_share_of_the_memory_and_what_cannot_be_served_is_refused() {
    let checkpoint = open(QWEN3_VL);
    let [red, blue] = questions(QWEN3_VL);
    let refusal = |model, cache_bytes, request: &Request| {
        let engine = cpu(model, 1, None)(EngineOptions { cache_bytes: NonZeroUsize::new(cache_bytes), ..plain() });
        request.check(engine.capabilities()).err().map(|invalid| invalid.problem)
    };
    assert!(refusal(TINY, 0, &red).unwrap().contains("only text"));
    let doubled = Request { images: [red.images.clone(), blue.images].concat(), ..red.clone() };
    assert!(refusal(QWEN3_VL, 0, &doubled).unwrap().contains("image tokens"));

    // The least memory in which one image can be encoded, and several that all have to pass through it.
    let [red, blue, yellow] = &three_images(&checkpoint);
    let requests = [[red, blue, yellow], [blue, yellow, red], [yellow, red, blue]]
        .map(|images| illustrated(&checkpoint, &vec![prompt(0, 2); 4], &images, 4));
    let least = (2..).map(|count| count << 17).find(|&bytes| refusal(QWEN3_VL, bytes, &requests[0]).is_none()).unwrap();
    assert!(refusal(QWEN3_VL, least - (1 << 17), &requests[0]).unwrap().contains("too little memory to encode"));
    let engine = cpu(QWEN3_VL, 1, None)(EngineOptions { cache_bytes: NonZeroUsize::new(least), ..Default::default() });
    assert_eq!(run(&engine, &requests), run_alone(&cpu(QWEN3_VL, 1, None)(plain()), &requests));
    assert!(engine.counters().encoded_images > 3 && engine.counters().peak_bytes <= least);
}
