//! Images in prompts: transformers' ids and logprobs, the cache, and what is refused.

use russet_service::{Content, ErrorKind, EventKind, Field, ImageSource, Part, ScoreRequest, limits};
use russet_tests::pictures::png;
use russet_tests::vision::{self, Chat, IDEFICS3, QWEN3_5_VISION, QWEN3_VL, Record, SMOLVLM};

use super::*;

fn file(bytes: impl Into<std::sync::Arc<[u8]>>) -> ImageSource {
    ImageSource::File(bytes.into())
}

fn asking(text: &str, images: impl IntoIterator<Item = ImageSource>) -> Prompt {
    let parts = [Part::Text(text.into())].into_iter().chain(images.into_iter().map(Part::Image));
    let message = Message { content: Content::Parts(parts.collect()), ..Message::new(Role::User, "") };
    Prompt::Chat(Conversation::new(vec![message]))
}

fn detailed(max_tokens: i64) -> Params {
    Params { logprobs: Some(3), ..greedy(max_tokens) }
}

fn conversation(chat: &Chat) -> Prompt {
    let mut files = chat.files().into_iter();
    let messages = chat.messages.iter().map(|turn| {
        let parts = turn.content.iter().map(|part| match part {
            vision::Part::Text { text } => Part::Text(text.clone()),
            vision::Part::Image { .. } => Part::Image(file(files.next().unwrap())),
        });
        Message { content: Content::Parts(parts.collect()), ..Message::new(turn.role.parse().unwrap(), "") }
    });
    Prompt::Chat(Conversation::new(messages.collect()))
}

/// Requires transformers' ids, and its logprobs for the three likeliest first tokens within `bound`.
async fn assert_matches(service: &Service, chat: &Chat, bound: f32) -> Choice {
    let expected = &chat.steps[0];
    let params = Params { logprob_token_ids: expected.tokens.into(), ..detailed(4) };
    let reply = answer(service, conversation(chat), params).await;
    assert_eq!(*reply.prompt_token_ids, chat.tokens, "{}", chat.name);
    let first = &reply.output.tokens[0].logprobs.as_ref().unwrap().requested;
    let errors: Vec<_> = first.iter().zip(expected.logprobs).map(|(own, other)| (own.logprob - other).abs()).collect();
    println!("{}: {} tokens, errors {errors:?}, {:?}", chat.name, chat.tokens.len(), reply.output.text);
    assert!(errors.len() == 3 && errors.iter().all(|&error| error <= bound), "{}: {errors:?}", chat.name);
    reply
}

#[tokio::test]
async fn the_real_model_answers_about_a_photo_and_three_images_with_default_settings() {
    let service = start(Options { model: SMOLVLM.into(), ..Options::default() });
    let [photo, three] = Record::of(SMOLVLM).chats.try_into().unwrap();
    assert!(three.tokens.len() > 2289);
    for chat in [photo, three] {
        assert!(!assert_matches(&service, &chat, 0.3).await.output.text.trim().is_empty());
    }
}

#[tokio::test]
async fn each_image_takes_its_place_in_messages_text_or_ids() {
    for model in [IDEFICS3, QWEN3_VL, QWEN3_5_VISION] {
        let service = start(options(model));
        for chat in Record::of(model).chats {
            let expected = assert_matches(&service, &chat, 0.15).await;
            assert_eq!(service.tokenize(conversation(&chat), None).await.unwrap(), chat.tokens);
            let unexpanded = service.tokenize(text(&chat.text), None).await.unwrap();
            for raw in [text(&chat.text), Prompt::Tokens(unexpanded), Prompt::Tokens(chat.tokens.clone())] {
                let reply =
                    answer(&service, raw.with_images(chat.files().into_iter().map(file).collect()), greedy(4)).await;
                assert_eq!((&*reply.prompt_token_ids, ids(&reply)), (&chat.tokens[..], ids(&expected)));
            }
        }
    }
}

#[tokio::test]
async fn only_the_same_image_is_reused() {
    for model in [IDEFICS3, QWEN3_5_VISION] {
        let (warm, mut replies) = (start(options(model)), Vec::new());
        for seed in [0, 1, 0] {
            let prompt = asking("What colour?", [file(png(300, 300, seed))]);
            let reply = answer(&warm, prompt.clone(), detailed(6)).await;
            assert_eq!(reply.output, answer(&start(options(model)), prompt, detailed(6)).await.output);
            replies.push(reply);
        }
        assert_ne!(replies[0].output, replies[1].output);
        let [_, blue, red] = [0, 1, 2].map(|index| replies[index].finish.usage);
        assert!(blue.cached_tokens < 30 && red.cached_tokens + 16 > red.prompt_tokens, "{blue:?} {red:?}");
        assert_eq!(warm.counters().encoded_images, 2);
    }
}

#[tokio::test]
async fn huge_tiny_and_thin_images_are_answered() {
    let images = [(6000, 4000), (1, 1), (4000, 8)].map(|(width, height)| file(png(width, height, 0)));
    for model in [IDEFICS3, QWEN3_VL] {
        let reply = answer(&start(options(model)), asking("And these?", images.clone()), seeded(1, 2)).await;
        assert_eq!(reply.output.tokens.len(), 2);
    }
}

#[tokio::test]
async fn the_step_size_changes_only_the_progress() {
    let prompt = asking(&" lamp".repeat(3000), [file(png(400, 300, 2))]);
    let whole = start(Options { prefill_step_size: some(8192), ..options(QWEN3_VL) });
    let chunked =
        start(Options { prefill_step_size: some(8192), mllm_prefill_step_size: some(48), ..options(QWEN3_VL) });
    let request = Request::new(prompt.clone(), Params { progress: true, ..detailed(4) });
    let (mut processed, mut tokens) = (Vec::new(), Vec::new());
    for event in futures_util::StreamExt::collect::<Vec<_>>(chunked.generate(request).await.unwrap()).await {
        match event.unwrap().kind {
            EventKind::Progress(progress) => processed.push(progress.processed),
            EventKind::Delta(delta) => tokens.extend(delta.tokens),
            _ => {}
        }
    }
    assert_eq!(tokens, answer(&whole, prompt, detailed(4)).await.output.tokens);
    assert!(processed.len() > 3000 / 48 && processed.windows(2).all(|pair| pair[1] - pair[0] <= 48));
    assert_start_fails(Options { mllm_prefill_step_size: some(48), ..options(TINY) }, &["mllm-prefill-step-size"]);
}

#[tokio::test]
async fn a_disc_over_hidden_noise_equals_the_disc_on_white() {
    let (service, mut random, mut replies) = (start(options(QWEN3_VL)), fastrand::Rng::with_seed(1), Vec::new());
    for hides_noise in [true, false] {
        let picture =
            image::RgbaImage::from_fn(200, 200, |x, y| match x.abs_diff(100).pow(2) + y.abs_diff(100).pow(2) {
                ..3600 => [0, 0, 0, 255].into(),
                _ if hides_noise => [random.u8(..), random.u8(..), random.u8(..), 0].into(),
                _ => [255; 4].into(),
            });
        let mut bytes = std::io::Cursor::new(Vec::new());
        picture.write_to(&mut bytes, image::ImageFormat::Png).unwrap();
        replies.push(answer(&service, asking("What shape?", [file(bytes.into_inner())]), detailed(4)).await.output);
    }
    assert_eq!(replies[0], replies[1]);
}

#[tokio::test]
async fn a_clients_text_adds_no_image_slot() {
    for model in [IDEFICS3, QWEN3_VL] {
        let (service, image) = (start(options(model)), file(png(64, 64, 0)));
        let placeholder = service.info().image_placeholder.clone().unwrap();
        let slot = service.tokenize(text(&placeholder), Some(false)).await.unwrap();
        let slots = |reply: Choice| reply.prompt_token_ids.iter().filter(|&&id| [id] == *slot).count();
        let plain = slots(answer(&service, asking("Hi", [image.clone()]), greedy(1)).await);
        assert!(plain > 0);
        assert_eq!(slots(answer(&service, asking(&placeholder, [image]), greedy(1)).await), plain);
        assert_eq!(slots(answer(&service, asking(&placeholder, []), greedy(1)).await), 0);
    }
}

#[tokio::test]
async fn labels_are_scored_after_an_image() {
    let (service, image) = (start(options(QWEN3_VL)), vec![file(png(90, 70, 1))]);
    let query = Some(text("<|vision_start|><|image_pad|><|vision_end|>").with_images(image.clone()));
    let request =
        ScoreRequest { query, items: vec![text("a"), text("b")], label_token_ids: vec![vec![9]], ..Default::default() };
    let scores = service.score(request).await.unwrap();
    let joined = text("<|vision_start|><|image_pad|><|vision_end|>b").with_images(image);
    let direct = answer(&service, joined, Params { logprob_token_ids: vec![9], ..detailed(0) }).await;
    assert_eq!(scores.logprobs[1], [direct.finish.next_logprobs[0].logprob]);
    assert_eq!(service.counters().encoded_images, 1);
}

#[tokio::test]
async fn admitted_requests_hold_only_so_many_bytes_of_images() {
    let service = start(Options { max_num_seqs: some(1).unwrap(), ..options(QWEN3_VL) });
    // A request holds the file of an image that has been seen. This one is as large as can be.
    let mut padded = png(64, 64, 0);
    padded.resize(limits::IMAGE_BYTES, 0);
    let prompt = asking("Hi", [file(padded)]);
    answer(&service, prompt.clone(), greedy(1)).await;
    let (endless, mut admitted) = (Request::new(prompt, Params { n: Some(8), ..seeded(1, 8000) }), Vec::new());
    for _ in 0..limits::HELD_IMAGE_BYTES / limits::IMAGE_BYTES {
        admitted.push(service.generate(endless.clone()).await.unwrap());
    }
    let error = refusal(&service, endless.clone()).await;
    assert!(error.retry_after().is_some() && error.to_string().contains("too many images"), "{error}");
    drop(admitted);
    assert_idle(&service).await;
    assert!(service.generate(endless).await.is_ok());
}

#[tokio::test]
async fn bad_images_are_refused_before_any_work() {
    let (service, whole) = (start(options(QWEN3_VL)), png(300, 300, 0));
    let good = file(whole.clone());
    let in_chat = |image| (asking("Hi", [image]), Field::Messages);
    let cases = [
        (in_chat(file(&whole[..whole.len() / 2])), "cut short"),
        (in_chat(file(*b"plain text")), "PNG, JPEG, WebP or GIF"),
        (in_chat(file(vec![0; limits::IMAGE_BYTES + 1])), "bytes"),
        (in_chat(file(png(limits::IMAGE_SIDE as u32 + 1, 1, 0))), "on a side"),
        (in_chat(ImageSource::Url("data:image/png;base64,%%%".into())), "base64"),
        ((asking("Hi", vec![good.clone(); limits::IMAGES + 1]), Field::Messages), "images in all"),
        ((asking("Hi", vec![good.clone(); 200]), Field::Messages), "the model's context"),
        ((text("no placeholder").with_images(vec![good.clone()]), Field::Prompt), "<|image_pad|> 0 times for 1"),
        ((user("Hi").with_images(vec![good.clone()]), Field::Images), "in its messages"),
    ];
    for ((prompt, field), words) in cases {
        let error = refusal(&service, Request::new(prompt, greedy(1))).await;
        assert!(error.field() == Some(field) && error.to_string().contains(words), "{words}: {error}");
    }
    assert_eq!(service.counters().steps, 0);

    let error = refusal(&tiny(), Request::new(asking("Hi", [good]), greedy(1))).await;
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("takes only text"), "{error}");
    let hosts = Options { allowed_media_domains: vec!["images.test".into()], ..options(TINY) };
    assert_start_fails(hosts, &["`allowed_media_domains`", "takes only text"]);
}
