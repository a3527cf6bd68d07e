//! Input past each limit, and at ten times the usual size, under a memory cap. `--nocapture` shows the times.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::time::Instant;

use russet_service::limits::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{self, Process, wait_until};
use crate::{TINY, russet};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const GENERATE: &str = "/generate";
const MESSAGES_API: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";
const SCORE: &str = "/v1/score";
const BODY: usize = request_bytes(false);
const HI: &str = r#""messages": [{"role": "user", "content": "Hi"}]"#;

/// A server of `fixture` with a template that shows tools. It aborts if it would grow by more than `mib`.
fn capped(fixture: &str, mib: usize) -> Process {
    let (folder, fixtures) = (TempDir::new().unwrap(), Path::new(TINY).parent().unwrap());
    for entry in fixtures.join(fixture).read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    std::fs::copy(fixtures.join("chat/templates/tools.jinja"), folder.path().join("chat_template.jinja")).unwrap();
    let flags = ["--port=0", "--backend=cpu", "--threads=1", "--cache-memory-mb=32"];
    let server = Process::start(russet(&["serve"]).arg(folder.path()).args(flags));
    let cap = (memory(&server, "VmData:") + (mib << 20)) as u64;
    rlimit::prlimit(server.id() as _, rlimit::Resource::DATA, Some((cap, cap)), None).unwrap();
    server
}

/// One of the sizes that Linux reports of `server`, in bytes.
fn memory(server: &Process, name: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

fn peak(server: &Process) -> usize {
    memory(server, "VmHWM:")
}

fn list(entry: &str, count: usize) -> String {
    format!("[{}{entry}]", format!("{entry},").repeat(count - 1))
}

/// A list that nearly fills a body.
fn flood(entry: &str) -> String {
    list(entry, (BODY - 1024) / (entry.len() + 1))
}

fn text(bytes: usize) -> String {
    format!(r#""{}""#, "a".repeat(bytes))
}

/// The members of a JSON object, each written as by `format!`.
macro_rules! members {
    ($($format:tt)*) => { &|| format!("{{{}}}", format_args!($($format)*)) };
}

/// A route, a body, the field that the refusal names, and the limit that it states.
type Case<'a> = (&'a str, &'a dyn Fn() -> String, &'a str, usize);

fn assert_refusals(server: &Process, cases: &[Case]) {
    for &(path, body, field, limit) in cases {
        let (body, start) = (body(), Instant::now());
        let (status, reply) = process::json(server.send(&format!("POST {path}"), &[], &body));
        let message = reply["error"]["message"].as_str().unwrap_or_default();
        println!("{:4} ms {:9} bytes {path} {message}", start.elapsed().as_millis(), body.len());
        assert!(matches!(status, 400 | 413) && message.contains(field), "{path} {field}: {status} {message}");
        assert!(message.contains(&limit.to_string()), "{path} {field}: {message} should state {limit}");
    }
    assert_eq!(server.send("GET /health", &[], "").status(), 200);
    println!("peak: {} MiB", peak(server) >> 20);
}

#[test]
fn a_body_of_tiny_values_is_refused_before_it_is_parsed() {
    let schema = |entry| format!(r#"{{"enum": {}}}"#, flood(entry));
    let keys = |count| (0..count).map(|key| format!(r#""{key}":0,"#)).collect::<String>();
    let held = format!(r#"{{"json_schema": {:?}}}"#, list("0", 10_000));
    let cases: &[Case] = &[
        (CHAT, members!(r#"{HI}, "user": {}"#, text(BODY)), "larger than", BODY >> 20),
        (
            CHAT,
            members!(r#"{HI}, "chat_template_kwargs": {}"#, "[".repeat(BODY / 2)),
            "`chat_template_kwargs`",
            NESTING,
        ),
        (CHAT, members!(r#""messages": {}"#, flood("{}")), "`messages`", VALUES),
        (CHAT, members!(r#"{HI}, "stop": {}"#, flood(r#""""#)), "`stop`", VALUES),
        (CHAT, members!(r#"{HI}, "tools": [{{"function": {{"parameters": {}}}}}]"#, schema("0")), "`tools`", VALUES),
        (CHAT, members!(r#"{HI}, "json_schema": {:?}"#, flood("0")), "`json_schema`", VALUES),
        (CHAT, members!(r#"{} {HI}"#, keys(2 << 20)), "`262144`", VALUES),
        (MESSAGES_API, members!(r#"{HI}, "system": {}"#, flood(r#"{"type":""}"#)), "`system`", VALUES),
        (RESPONSES, members!(r#""input": "Hi", "metadata": {}"#, schema("[]")), "`metadata`", VALUES),
        (COMPLETIONS, members!(r#""prompt": {}"#, flood("[]")), "`prompt`", VALUES),
        (COMPLETIONS, members!(r#""prompt": {}"#, flood("0")), "`prompt`", TOKENS),
        ("/detokenize", members!(r#""tokens": {}"#, flood("0")), "`tokens`", TOKENS),
        // One value that is small, but is parsed for each prompt.
        (
            GENERATE,
            members!(r#""text": {0}, "cache_salt": {0}, "sampling_params": {held}"#, list(r#""a""#, PROMPTS)),
            "`json_schema`",
            VALUES,
        ),
        // The costliest values, as many as may be parsed.
        (
            CHAT,
            members!(r#"{HI}, "json_schema": {}"#, list(r#"{"a":{"a":{"a":0}}}"#, VALUES / 4 - 9)),
            "`json_schema`",
            GRAMMAR_BYTES,
        ),
    ];
    assert_refusals(&capped("tiny", 256), cases);
}

#[test]
fn each_limit_of_a_request_is_refused_by_name() {
    let (a, prompt, longest) = (r#""a""#, r#""prompt": "a""#, prompt_bytes(8192));
    let (message, tool) = (r#"{"role": "user"}"#, r#"{"function": {"name": "a"}}"#);
    let cases: &[Case] = &[
        (COMPLETIONS, members!(r#""prompt": {}"#, list(a, PROMPTS + 1)), "`prompt`", PROMPTS),
        (SCORE, members!(r#""items": {}, "label_token_ids": [1]"#, list(a, PROMPTS + 1)), "`items`", PROMPTS),
        (COMPLETIONS, members!(r#"{prompt}, "n": {}"#, CHOICES_PER_PROMPT + 1), "`n`", CHOICES_PER_PROMPT),
        (COMPLETIONS, members!(r#""prompt": {}, "n": 2"#, list(a, CHOICES / 2 + 1)), "`n`", CHOICES),
        (CHAT, members!(r#""messages": {}"#, list(message, MESSAGES + 1)), "`messages`", MESSAGES),
        (CHAT, members!(r#"{HI}, "tools": {}"#, list(tool, TOOLS + 1)), "`tools`", TOOLS),
        (CHAT, members!(r#"{HI}, "tools": [{{"function": {{"name": {}}}}}]"#, text(257)), "`tools`", TOOL_NAME_BYTES),
        (COMPLETIONS, members!(r#""prompt": {}"#, text(longest + 1)), "`prompt`", longest),
        (COMPLETIONS, members!(r#""prompt": {}"#, text(longest)), "`prompt`", 8192),
        (COMPLETIONS, members!(r#""prompt": {}"#, list(&text(longest), 17)), "`prompt`", TEXT_BYTES),
        (
            SCORE,
            members!(r#""query": {}, "items": {}, "label_token_ids": [1]"#, list("1", 8000), list("[1]", 600)),
            "`items`",
            TOKENS,
        ),
        (RESPONSES, members!(r#""input": "Hi", "metadata": {{"a": {}}}"#, text(longest)), "`metadata`", longest),
        (COMPLETIONS, members!(r#"{prompt}, "stop": {}"#, list(a, STOP_STRINGS + 1)), "`stop`", STOP_STRINGS),
        (COMPLETIONS, members!(r#"{prompt}, "stop": {}"#, text(STOP_STRING_BYTES + 1)), "`stop`", STOP_STRING_BYTES),
        (COMPLETIONS, members!(r#"{prompt}, "logprobs": {}"#, ALTERNATIVES + 1), "`logprobs`", ALTERNATIVES),
        (
            COMPLETIONS,
            members!(r#"{prompt}, "stop_token_ids": {}"#, list("1", TOKEN_LIST + 1)),
            "`stop_token_ids`",
            TOKEN_LIST,
        ),
        (COMPLETIONS, members!(r#"{prompt}, "logprobs": 128, "n": 9, "max_tokens": 8000"#), "`logprobs`", LOGPROBS),
        (COMPLETIONS, members!(r#"{prompt}, "regex": {}"#, text(GRAMMAR_BYTES + 1)), "`regex`", GRAMMAR_BYTES),
        (
            COMPLETIONS,
            members!(r#"{prompt}, "cache_salt": {}"#, text(CACHE_SALT_CHARS + 1)),
            "`cache_salt`",
            CACHE_SALT_CHARS,
        ),
        (COMPLETIONS, members!(r#"{prompt}, "request_id": {}"#, text(ID_BYTES + 1)), "`request_id`", ID_BYTES),
    ];
    assert_refusals(&capped("tiny", 256), cases);
}

#[test]
fn each_limit_of_images_is_refused_by_name() {
    let showing = r#""text": "<image>", "image_data""#;
    let body = request_bytes(true);
    // The start of a PNG of 20,000 by 20,000 pixels, and of one of 70,000 by 1.
    let large = "iVBORw0KGgoAAAANSUhEUgAATiAAAE4gCAIAAABsEtFuAAAAAElEQVQ1rwYe";
    let wide = "iVBORw0KGgoAAAANSUhEUgABEXAAAAABCAIAAAB9IeocAAAAAElEQVQ1rwYe";
    let cases: &[Case] = &[
        (GENERATE, members!(r#"{showing}: {}"#, text(body)), "larger than", body >> 20),
        (GENERATE, members!(r#"{showing}: {}"#, list("0", body / 2 - 99)), "`image_data`", VALUES),
        (GENERATE, members!(r#"{showing}: {}"#, list(r#""a""#, IMAGES + 1)), "`image_data`", IMAGES),
        (
            GENERATE,
            members!(r#"{showing}: "data:image/png;base64,{}""#, "A".repeat(IMAGE_BYTES / 3 * 4 + 8)),
            "`image_data`",
            IMAGE_BYTES,
        ),
        (GENERATE, members!(r#"{showing}: "{large}""#), "`image_data`", IMAGE_PIXELS),
        (GENERATE, members!(r#"{showing}: "{wide}""#), "`image_data`", IMAGE_SIDE),
        (GENERATE, members!(r#"{showing}: "http://127.0.0.1/{}""#, "a".repeat(URL_BYTES)), "`image_data`", URL_BYTES),
    ];
    assert_refusals(&capped("idefics3", 512), cases);
}

#[test]
fn many_large_bodies_at_once_are_told_to_wait_while_small_ones_are_served() {
    let server = capped("tiny", (INTAKE_BYTES >> 20) + 256);
    let head = format!("POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {BODY}\r\n\r\n");
    let (spaces, start) = (" ".repeat(BODY), Instant::now());
    let stall = |_| {
        let mut connection = server.connect(&head);
        connection.write_all(&spaces.as_bytes()[1..]).unwrap();
        connection
    };
    let stalled: Vec<_> = (0..5 * INTAKE_BYTES / BODY / 2).map(stall).collect();
    let last = BufReader::new(stalled.last().unwrap()).lines().next().unwrap().unwrap();
    assert_eq!(last, "HTTP/1.1 429 Too Many Requests", "after {:?}", start.elapsed());
    for path in [CHAT, MESSAGES_API] {
        let reply = server.send(&format!("POST {path}"), &[], &spaces);
        assert_eq!(reply.headers()["retry-after"], RETRY_AFTER.as_secs().to_string());
        let (status, reply) = process::json(reply);
        assert_eq!((status, &reply["error"]["type"]), (429, &json!("rate_limit_error")));
    }
    let small = format!(r#"{{{HI}, "max_tokens": 1}}"#);
    assert_eq!(server.send(&format!("POST {CHAT}"), &[], &small).status(), 200);
    println!("peak: {} MiB", peak(&server) >> 20);

    drop(stalled);
    wait_until(|| server.send(&format!("POST {CHAT}"), &[], &(small.clone() + &spaces[999..])).status() == 200);
}

#[test]
fn a_client_that_reads_nothing_holds_a_fraction_of_its_reply() {
    let server = capped("tiny", 256);
    let before = peak(&server);
    let body = format!(r#"{{{HI}, "stream": true, "ignore_eos": true, "logprobs": true, "top_logprobs": 128}}"#);
    let unread = server.send(&format!("POST {CHAT}"), &[], &body);
    let gauge = |name| server.metric(name);
    wait_until(|| gauge("vllm:generation_tokens_total") > 0.0 && gauge("vllm:num_requests_running") == 0.0);
    let held = peak(&server) - before;
    let reply = std::io::copy(&mut unread.into_body().into_reader(), &mut std::io::sink()).unwrap() as usize;
    assert!(held < reply / 4, "{held} bytes for a reply of {reply}");
}

#[test]
fn ten_times_the_size_takes_about_ten_times_the_memory_at_most() {
    let chat = |scale: usize| {
        let message =
            |index| json!({"role": if index % 2 == 0 { "user" } else { "assistant" }, "content": " lamp".repeat(70)});
        let properties = Value::from_iter((0..10).map(|index| (format!("key{index}"), json!({"type": "string"}))));
        let tool =
            |index| json!({"function": {"name": format!("tool{index}"), "parameters": {"properties": properties}}});
        json!({"messages": Value::from_iter((0..200 * scale).map(message)), "tools": Value::from_iter((0..50 * scale).map(tool))})
    };
    let shapes: [(&str, &dyn Fn(usize) -> Value); 5] = [
        ("/tokenize", &chat),
        ("/detokenize", &|scale| json!({"tokens": vec![100; 100_000 * scale]})),
        (
            COMPLETIONS,
            &|scale| json!({"prompt": vec![" lamp".repeat(20); 64 * scale], "echo": true, "logprobs": 20, "max_tokens": 1}),
        ),
        (
            SCORE,
            &|scale| json!({"query": " lamp".repeat(200), "items": vec!["a"; 100 * scale], "label_token_ids": [1, 2]}),
        ),
        (GENERATE, &|scale| {
            let sampling = json!({"max_new_tokens": 200 * scale, "ignore_eos": true});
            json!({"text": "a", "return_logprob": true, "top_logprobs_num": 20, "sampling_params": sampling})
        }),
    ];
    for (path, body) in shapes {
        let [usual, tenfold] = [1, 10].map(|scale| {
            let (server, body) = (capped("tiny", 256), body(scale).to_string());
            let (before, start) = (peak(&server), Instant::now());
            let (status, reply) = process::text(server.send(&format!("POST {path}"), &[], &body));
            assert_eq!(status, 200, "{reply}");
            let grown = peak(&server) - before;
            println!("{:5} ms {:6} KiB {path} at {scale}", start.elapsed().as_millis(), grown >> 10);
            grown
        });
        // Memory that was free at the start hides up to a few MiB of the smaller request.
        assert!(tenfold <= 10 * (usual + (2 << 20)), "{path}: from {usual} to {tenfold} bytes");
    }
}
