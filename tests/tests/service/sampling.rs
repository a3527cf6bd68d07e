//! Sampling parameters reach the engine, and a request's answer does not depend on its neighbours.

use std::collections::HashSet;

use futures_util::future::join_all;
use russet_tests::models::TINY_F16;

use super::*;

#[tokio::test]
async fn hot_greedy_and_biased_requests_equal_their_solo_runs_ending_in_every_order() {
    let service = tiny();
    for [a, b, c] in [[10, 20, 30], [10, 30, 20], [20, 10, 30], [20, 30, 10], [30, 10, 20], [30, 20, 10]] {
        let params = [
            Params { temperature: Some(1.8), ..seeded(7, a) },
            greedy(b),
            Params { logit_bias: vec![(50, 6.0), (60, -100.0)], ..seeded(7, c) },
        ];
        let params = params.map(|params| Params { logprobs: Some(2), ..params }).to_vec();
        let request = Request { prompts: vec![user("hi"); 3], params: params.clone(), timeout: None, id: None };
        for (choice, params) in complete(&service, request).await.choices.into_iter().zip(params) {
            assert_eq!(choice.output, answer(&service, user("hi"), params).await.output);
        }
    }
}

#[tokio::test]
async fn equal_seeds_repeat_and_others_differ_also_under_load() {
    let service = tiny();
    let run = async |seed| ids(&answer(&service, user("hi"), Params { seed, ..seeded(0, 24) }).await);
    let seeds = [Some(1), Some(1), Some(2), None, None];
    let mut alone = Vec::new();
    for seed in seeds {
        alone.push(run(seed).await);
    }
    let together = join_all(seeds.map(run)).await;
    assert_eq!(alone[0], alone[1]);
    assert_eq!(alone[..3], together[..3]);
    assert_eq!(alone.iter().chain(&together).collect::<HashSet<_>>().len(), 6);
}

#[tokio::test]
async fn choices_are_numbered_by_prompt_and_count_each_prompt_once() {
    let (service, prompts) = (tiny(), vec![lamps(3), lamps(5)]);
    let completion = complete(&service, Request::batch(prompts.clone(), Params { n: Some(3), ..seeded(1, 12) })).await;
    let lengths: Vec<_> = completion.choices.iter().map(|choice| choice.prompt_token_ids.len()).collect();
    assert_eq!(lengths, [3, 3, 3, 5, 5, 5]);
    assert_eq!((completion.usage.prompt_tokens, completion.usage.completion_tokens), (8, 72));
    for (choices, prompt) in completion.choices.chunks(3).zip(prompts) {
        assert_eq!(choices.iter().map(ids).collect::<HashSet<_>>().len(), 3);
        assert_eq!(choices[0].output, answer(&service, prompt, seeded(1, 12)).await.output);
    }
}

#[tokio::test]
async fn extreme_values_give_finite_results_and_keep_the_best_token() {
    let service = tiny();
    let best = ids(&answer(&service, user("hi"), greedy(8)).await);
    let run = async |edit: fn(&mut Params)| {
        let mut params = Params { logprobs: Some(128), ..seeded(3, 8) };
        edit(&mut params);
        let choice = answer(&service, user("hi"), params).await;
        let reported = choice.output.tokens.iter().map(|token| token.logprobs.as_ref().unwrap());
        let values: Vec<_> = reported.flat_map(|at| at.top.iter().map(|top| top.logprob).chain([at.logprob])).collect();
        assert!(values.len() == 8 * 129 && values.iter().all(|value| value.is_finite()));
        ids(&choice)
    };
    let narrow: [fn(&mut Params); 6] = [
        |p| p.temperature = Some(1e-30),
        |p| p.temperature = Some(1e-300),
        |p| p.top_p = Some(1e-300),
        |p| p.top_p = Some(1e-30),
        |p| p.min_p = Some(1.0),
        |p| p.top_k = Some(1),
    ];
    for edit in narrow {
        assert_eq!(run(edit).await, best);
    }
    let unfiltered = run(|_| {}).await;
    assert_ne!(unfiltered, best);
    assert_eq!(run(|p| p.top_k = Some(i64::MAX)).await, unfiltered);
    assert_eq!(run(|p| p.top_k = Some(-1)).await, unfiltered);
    run(|p| p.temperature = Some(1e300)).await;
    run(|p| p.repetition_penalty = Some(1e300)).await;
    run(|p| (p.repetition_penalty, p.frequency_penalty) = (Some(1e-38), Some(-2.0))).await;
}

#[tokio::test]
async fn the_checkpoints_defaults_apply_until_a_request_overrides_them() {
    let tuned = edited(|folder| {
        let file = folder.join("generation_config.json");
        set_key(&file, "do_sample", true);
        set_key(&file, "top_k", 5);
        for (key, value) in [("temperature", 0.5), ("top_p", 0.75), ("min_p", 0.125), ("repetition_penalty", 1.5)] {
            set_key(&file, key, value);
        }
    });
    let stated = |temperature, top_k, top_p, min_p, repetition| Params {
        temperature: Some(temperature),
        top_k: Some(top_k),
        top_p: Some(top_p),
        min_p: Some(min_p),
        repetition_penalty: Some(repetition),
        ..seeded(1, 200)
    };
    let plain = tiny();
    let run = async |service, params| ids(&answer(service, user("hi"), params).await);
    let (by_default, untuned) = (run(&tuned, seeded(1, 200)).await, run(&plain, seeded(1, 200)).await);
    assert_ne!(by_default, untuned);
    assert_eq!(by_default, run(&plain, stated(0.5, 5, 0.75, 0.125, 1.5)).await);
    assert_eq!(untuned, run(&tuned, stated(1.0, 0, 1.0, 0.0, 1.0)).await);
}

#[tokio::test]
async fn ids_that_only_pad_the_vocabulary_are_no_text() {
    let service = start(options(TINY_F16));
    let padding = service.info().vocab_size as u32 - 1;
    let params = Params { allowed_token_ids: Some(vec![padding]), logprobs: Some(1), echo: true, ..greedy(3) };
    let choice = answer(&service, Prompt::Tokens(vec![padding]), params).await;
    assert_eq!((ids(&choice), &*choice.output.text, &*choice.prompt.unwrap().text), (vec![padding; 3], "", ""));
    assert_eq!((service.token_bytes(padding), &*service.token_name(padding)), (&[][..], ""));
}
