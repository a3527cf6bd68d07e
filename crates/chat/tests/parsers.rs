//! The parsers of reasoning and tool calls: known replies, however they are split, and noise, of which none is lost.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use russet_chat::ToolFormat::{Harmony, Hermes, Llama, Mistral, Xml};
use russet_chat::{
    Formats, Opening, Piece, ReasoningFormat, Reply, Stop, StopStrings, StreamOptions, TextStream, Tool, ToolFormat,
    Vocabulary,
};
use serde_json::{Value, json};

const FORMATS: [ToolFormat; 5] = [Hermes, Xml, Llama, Mistral, Harmony];

/// Special tokens, as they are for the models that write them.
const SPECIAL: [&str; 12] = [
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "<|call|>",
    "<|return|>",
    "<|other|>",
];

/// What a reply adds up to.
#[derive(Clone, Debug, Default, PartialEq)]
struct Merged {
    reasoning: String,
    text: String,
    calls: Vec<(String, String)>,
}

fn merged(reasoning: &str, text: &str, calls: &[(&str, &str)]) -> Merged {
    let calls = calls.iter().map(|&(name, arguments)| (name.into(), arguments.into())).collect();
    Merged { reasoning: reasoning.into(), text: text.into(), calls }
}

#[derive(Clone)]
struct Run {
    format: ToolFormat,
    /// Its formats are filled in from the vocabulary.
    options: StreamOptions,
    cut: bool,
}

fn run(format: ToolFormat) -> Run {
    let properties = json!({
        "s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"}, "list": {"type": "array"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "code": {"$ref": "#/$defs/code"},
        "either": {"type": ["string", "number"]},
    });
    let parameters = json!({"properties": properties, "$defs": {"code": {"enum": ["1", "2"]}}});
    let tools =
        ["f", "g"].map(|name| Tool { name: name.into(), parameters: Some(parameters.clone()), ..Tool::default() });
    let reply = Reply { tools: tools.into(), ..Reply::default() };
    Run { format, options: StreamOptions { skip_special_tokens: true, reply, ..StreamOptions::default() }, cut: false }
}

impl Run {
    /// A stream, and `output` as its tokens: the special ones, and the rest cut before each byte where `splits` says.
    fn start(&self, output: &str, mut splits: impl FnMut(usize) -> bool) -> (TextStream, Vec<u32>) {
        let mut table: Vec<_> = SPECIAL.map(|text| (Vec::from(text), true)).into();
        let (mut ids, mut at) = (Vec::new(), 0);
        while let rest @ [byte, ..] = &output.as_bytes()[at..] {
            if let Some(id) = SPECIAL.iter().position(|text| rest.starts_with(text.as_bytes())) {
                ids.push(id as u32);
                at += SPECIAL[id].len();
                continue;
            }
            // A token of its own would make a tag a matter of ids, which another test covers.
            let is_tag = table.last().is_some_and(|(bytes, _)| bytes == b"<think" || bytes == b"</think");
            if splits(at) || is_tag || ids.last().is_none_or(|&id| (id as usize) < SPECIAL.len()) {
                ids.push(table.len() as u32);
                table.push((Vec::new(), false));
            }
            table.last_mut().unwrap().0.push(*byte);
            at += 1;
        }
        (self.stream(Vocabulary::new(table)), ids)
    }

    fn stream(&self, vocabulary: Vocabulary) -> TextStream {
        let reasoning = if self.format == Harmony { ReasoningFormat::Harmony } else { ReasoningFormat::Think };
        let mut options = self.options.clone();
        options.reply.formats = Arc::new(Formats::new(Some(self.format), Some(reasoning), "", &vocabulary).unwrap());
        TextStream::new(Arc::new(vocabulary), options)
    }

    fn merge(&self, (mut stream, ids): (TextStream, Vec<u32>)) -> (Merged, Option<Stop>) {
        let mut all = Merged::default();
        for id in ids.into_iter().map(Some).chain([None]) {
            let (pieces, stop) = match id {
                Some(id) => stream.push(id),
                None => stream.finish(self.cut),
            };
            for piece in pieces {
                let (whole, more) = match piece {
                    Piece::Text(text) => (&mut all.text, text),
                    Piece::Reasoning(text) => (&mut all.reasoning, text),
                    Piece::Arguments(text) => (&mut all.calls.last_mut().unwrap().1, text),
                    Piece::Call(name) => {
                        all.calls.push((name, String::new()));
                        continue;
                    }
                };
                assert!(!more.is_empty());
                whole.push_str(&more);
            }
            if stop.is_some() {
                return (all, stop);
            }
        }
        (all, None)
    }

    fn whole(&self, output: &str) -> Merged {
        self.merge(self.start(output, |_| false)).0
    }

    /// Whole, byte by byte, and in two at every point.
    #[track_caller]
    fn gives(&self, output: &str, expected: &Merged) {
        assert_eq!(&self.whole(output), expected, "{output:?}");
        assert_eq!(&self.merge(self.start(output, |_| true)).0, expected, "{output:?} by bytes");
        for point in 0..output.len() {
            assert_eq!(&self.merge(self.start(output, |at| at == point)).0, expected, "{output:?} at {point}");
        }
    }
}

/// `calls`, whose values are all strings, as the templates of a format write them.
fn write(format: ToolFormat, calls: &[(&str, Value)]) -> String {
    let each = calls.iter().map(|(name, arguments)| match format {
        Hermes => format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>"),
        Xml => {
            let parameter = |(key, value): (&String, &Value)| {
                format!("<parameter={key}>\n{}\n</parameter>\n", value.as_str().unwrap())
            };
            let parameters: String = arguments.as_object().unwrap().iter().map(parameter).collect();
            format!("<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>")
        }
        Llama => format!("{{\"name\": \"{name}\", \"parameters\": {arguments}}}"),
        Mistral => format!("[TOOL_CALLS]{name}[ARGS]{arguments}"),
        Harmony => format!("<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"),
    });
    each.collect::<Vec<_>>().join(match format {
        Hermes | Xml => "\n",
        Llama => "; ",
        Mistral => "",
        Harmony => "<|call|><|start|>assistant",
    })
}

#[test]
fn two_calls_are_the_same_at_every_split() {
    let calls = [("f", json!({"s": "é \"}\\ </tool_call>\n🦊"})), ("g", json!({}))];
    for format in FORMATS {
        let first = if format == Xml { calls[0].1.to_string().replacen(':', ": ", 1) } else { calls[0].1.to_string() };
        run(format).gives(&write(format, &calls), &merged("", "", &[("f", &first), ("g", "{}")]));
    }
}

#[test]
fn calls_in_the_other_shapes_that_models_write() {
    let call = |text| merged("", text, &[("f", r#"{"n": 1}"#)]);
    for (format, output, text) in [
        (Hermes, r#"Sure. <tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call> Done."#, "Sure. Done."),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}</tool_call> "#, ""),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": {"n": 1}</tool_call>"#, ""),
        (Hermes, r#"<tool_call><tool_call>{"name": "f", "arguments": {"n": 1}} "#, "<tool_call>"),
        (Xml, "So:\n\n<function=f><parameter=n>1</parameter></function>\n</tool_call>", "So:"),
        (Xml, "<tool_call>\n<function=f>\n<parameter=n>\n1\n", ""),
        (Llama, r#"So<|python_tag|>{"type": "function", "name": "f", "parameters": {"n": 1}}"#, "So"),
        (Mistral, r#"[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "a1b2c3d4e"}]"#, ""),
        (Mistral, r#"So[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"n": 1}"#, "So"),
        (Harmony, r#" to=functions.f<|channel|>commentary json<|message|>{"n": 1}<|call|>"#, ""),
    ] {
        run(format).gives(output, &call(text));
    }
    let list = r#"[TOOL_CALLS][{"name": "f", "arguments": {}}, {"name": "g"}]"#;
    run(Mistral).gives(list, &merged("", "", &[("f", "{}"), ("g", "{}")]));
}

#[test]
fn malformed_calls_are_text() {
    for (format, output) in [
        (Hermes, "a <tool_call>\nget the weather\n</tool_call> b <tool_"),
        (Hermes, r#"<tool_call>{"name": "two words", "arguments": {}}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "f", "why": "so", "arguments": {}}</tool_call>"#),
        (Hermes, r#"<tool_call>{"arguments": {"n": 1}}</tool_call> "#),
        (Hermes, r#"<tool_call>{"name": "f", "argu"#),
        (Xml, "<tool_call>\n<function=>\n</function> or <function=other>"),
        (Llama, r#"{"name": "Ann", "parameters": {"age": 3}}"#),
        (Llama, r#"Call {"name": "f", "parameters": {}}"#),
        (Mistral, "[TOOL_CALLS]I would rather not"),
        (Harmony, "final words, with no header"),
        (Harmony, "<|channel|>analysis to=python<|message|>print(1)"),
    ] {
        run(format).gives(output, &merged("", &without_special(output), &[]));
        let mut shown = run(format);
        shown.options.skip_special_tokens = false;
        shown.gives(output, &merged("", output, &[]));
    }
}

fn without_special(output: &str) -> String {
    SPECIAL.iter().fold(output.into(), |text: String, special| text.replace(special, ""))
}

#[test]
fn without_tools_a_call_is_text() {
    for format in FORMATS {
        let (mut run, output) = (run(format), write(format, &[("f", json!({"s": "x"}))]));
        run.options.reply.tools = Arc::default();
        run.gives(&output, &merged("", &without_special(&output), &[]));
    }
}

#[test]
fn a_special_marker_counts_only_as_its_token() {
    let spelled = "[TOOL_CALLS]f[ARGS]{}";
    let vocabulary = Vocabulary::new([(spelled, false), ("[TOOL_CALLS]", true), ("[ARGS]", true)]);
    assert_eq!(run(Mistral).merge((run(Mistral).stream(vocabulary), vec![0])).0, merged("", spelled, &[]));
}

#[test]
fn xml_values_take_their_types_from_the_schema() {
    for (key, text, expected) in [
        ("s", "007", r#""007""#),
        ("s", "3", r#""3""#),
        ("s", "\n  two\n\"lines\"\n", r#""\n  two\n\"lines\"\n""#),
        ("s", "", r#""""#),
        ("n", "3", "3"),
        ("n", "three", r#""three""#),
        ("b", "True", "true"),
        ("list", r#"[1, "</parameter>"]"#, r#"[1, "</parameter>"]"#),
        ("maybe", "None", "null"),
        ("maybe", "Nonesuch", r#""Nonesuch""#),
        ("maybe", "4", r#""4""#),
        ("code", "1", r#""1""#),
        ("either", "1.5", "1.5"),
        ("either", "true", r#""true""#),
        ("unknown", r#"{"a": 1}"#, r#"{"a": 1}"#),
        ("unknown", "007", r#""007""#),
    ] {
        let arguments = format!(r#"{{"{key}": {expected}}}"#);
        run(Xml).gives(&write(Xml, &[("f", json!({key: text}))]), &merged("", "", &[("f", &arguments)]));
    }
}

#[test]
fn a_long_argument_flows_as_it_is_generated_and_is_not_patched_when_cut() {
    let long = " lamp".repeat(3000);
    for format in FORMATS {
        let output = write(format, &[("f", json!({"s": long}))]);
        let (first, end) = (output.find(&long).unwrap(), output.find(&long).unwrap() + long.len());
        let (mut stream, ids) = run(format).start(&output[..end], |at| at >= first && (at - first) % 5 == 0);
        let pieces: Vec<_> = ids.iter().map(|&id| stream.push(id).0).collect();
        assert!(pieces[pieces.len() - 2999..].iter().all(|pieces| pieces == &[Piece::Arguments(" lamp".into())]));
        assert_eq!(stream.finish(true), (Vec::new(), None));
    }
}

#[test]
fn reasoning_in_tags() {
    let from = |opening| {
        let mut run = run(Hermes);
        run.options.reply.opening = opening;
        run
    };
    let call = write(Hermes, &[("f", json!({}))]);
    let free = from(Opening::Free);
    free.gives("\n<think>\nOne.\n\nTwo.\n</think>\n\n Yes </think>\n", &merged("One.\n\nTwo.", " Yes </think>\n", &[]));
    free.gives(&format!("<think>{call}</think>\n\n{call}"), &merged(&call, "", &[("f", "{}")]));
    free.gives(" I <think>so</think>", &merged("", " I <think>so</think>", &[]));
    from(Opening::Reasoning).gives("Hm.\n</think>\n\nYes", &merged("Hm.", "Yes", &[]));
    from(Opening::Reasoning).gives("Hm.\n</thi", &merged("Hm.\n</thi", "", &[]));
    from(Opening::Answer).gives("<think>so</think>", &merged("", "<think>so</think>", &[]));
}

#[test]
fn a_tag_that_has_a_token_counts_only_as_that() {
    for special in [false, true] {
        let tokens = [("<think>", special), ("</think>", special), ("a </think>", false)];
        let mut stream = run(Hermes).stream(Vocabulary::new(tokens));
        let pieces = [0, 2, 1, 2].map(|id| stream.push(id).0).concat();
        assert_eq!(pieces, [Piece::Reasoning("a </think>".into()), Piece::Text("a </think>".into())]);
        assert_eq!(stream.reasoning_tokens(), 3);
    }
}

#[test]
fn harmony_channels() {
    let analysis = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    let output = format!("{analysis}{analysis}<|channel|>final<|message|>Yes<|return|>");
    run(Harmony).gives(&output, &merged("Hm.\nHm.", "Yes", &[]));
    let preamble = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant";
    let output = format!("{analysis}{preamble}{}", write(Harmony, &[("f", json!({}))]));
    run(Harmony).gives(&output, &merged("Hm.", "Looking.", &[("f", "{}")]));
    Run { cut: true, ..run(Harmony) }.gives(&format!("{analysis}<|channel|>fin"), &merged("Hm.", "", &[]));

    let (unended, mut constrained) = ("<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>Yes", run(Harmony));
    run(Harmony).gives(unended, &merged("Hm.", "Yes", &[]));
    constrained.options.reply.must_call = true;
    constrained.gives(unended, &merged("Hm.finalYes", "", &[]));
}

#[test]
fn stop_strings_end_only_the_answer() {
    let mut run = run(Hermes);
    run.options.stop = StopStrings::new(["ab".to_owned()]);
    let output = format!("<think>ab</think>a{}b, cab", write(Hermes, &[("f", json!({"s": "ab"}))]));
    run.gives(&output, &merged("ab", "ab, c", &[("f", r#"{"s":"ab"}"#)]));
}

#[test]
fn a_single_call_ends_at_the_second() {
    for format in FORMATS {
        let mut run = run(format);
        run.options.reply.single_call = true;
        let started = run.start(&write(format, &[("f", json!({})), ("g", json!({}))]), |_| true);
        assert_eq!(run.merge(started), (merged("", "", &[("f", "{}")]), Some(Stop::SecondCall)));
    }
}

/// Reading what is held back again for each token would take hours.
#[test]
fn what_is_held_back_is_read_once() {
    for (format, start, filler) in [
        (Hermes, "<tool_call>{\"arguments\": {\"s\": \"", "a"),
        (Hermes, "a", " "),
        (Xml, "<function=f><parameter=n>", "1"),
        (Llama, "{", " "),
        (Harmony, "", "final "),
    ] {
        let stream = run(format).stream(Vocabulary::new([(start, false), (filler, false)]));
        let Merged { text, calls, .. } = run(format).merge((stream, [vec![0], vec![1; 300_000]].concat())).0;
        assert!(text.len() + calls.first().map_or(0, |call| call.1.len()) >= 300_000);
    }
}

/// Pieces of every format. "§" is part of none, so it must always come out.
fn noise() -> impl Strategy<Value = String> {
    let pieces = "<think>~</think>~<tool_call>~</tool_call>~<tool_call>{\"name\": \"f\", ~{\"name\": \"f\", ~\
        \"arguments\": ~\"arguments\": {~{\"s\": \"§\"}~{~}~}~[~]~\"~\\~,~;~:~ ~\n~<~>~f~§~§~é~<function=f>~<function=~</function>~\
        <parameter=s>~<parameter=n>~<parameter=list>[~<parameter=~</parameter>~[TOOL_CALLS]f[ARGS]{~[TOOL_CALLS][~\
        assistant~<|channel|>analysis<|message|>~<|channel|>final~ to=functions.f~ to=functions.f<|message|>";
    let pieces: Vec<_> = pieces.split('~').chain(SPECIAL).collect();
    prop::collection::vec(prop::sample::select(pieces), 0..16).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(4000)
    })]

    #[test]
    fn noise_is_parsed_alike_however_it_is_split_and_none_is_lost(
        output in noise(),
        splits in prop::collection::vec(any::<bool>(), 7..23),
        cut: bool,
    ) {
        for format in FORMATS {
            let run = Run { cut, ..run(format) };
            let whole = run.whole(&output);
            prop_assert_eq!(&run.merge(run.start(&output, |at| splits[at % splits.len()])).0, &whole);
            prop_assert_eq!(format!("{whole:?}").matches('§').count(), output.matches('§').count(), "{:?}", format);
            if whole.calls.is_empty() && format != Harmony && !output.contains("<think>") {
                prop_assert_eq!(whole, merged("", &without_special(&output), &[]));
            }
        }
    }

    #[test]
    fn written_calls_are_read_back(
        values in prop::collection::vec("[a-c0-9é🦊 \n\t\"\\\\{}<>/\\[\\],]{0,12}", 1..4),
        splits in prop::collection::vec(any::<bool>(), 7..23),
    ) {
        let calls: Vec<_> = values.iter().map(|value| ("f", json!({"s": value}))).collect();
        for format in FORMATS {
            let started = run(format).start(&write(format, &calls), |at| splits[at % splits.len()]);
            let read = run(format).merge(started).0;
            let parsed = read.calls.iter().map(|(name, text)| (name.as_str(), serde_json::from_str(text).unwrap()));
            prop_assert_eq!(&parsed.collect::<Vec<(_, Value)>>(), &calls);
            prop_assert_eq!(read.text + &read.reasoning, "");
        }
    }
}

#[test]
fn a_tag_that_is_cut_short_after_a_call_is_not_text() {
    let (json, xml) = ("<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"a", "<tool_call>\n<function=f>\n");
    for (format, start, rest, arguments) in [
        (Hermes, json, "\"}}\n</tool_call", r#"{"s": "a"}"#),
        (Hermes, json, "\"}}</tool_call>\n<tool_", r#"{"s": "a"}"#),
        (Hermes, json, "</tool", r#"{"s": "a</tool"#),
        (Xml, xml, "<param", "{"),
        (Xml, xml, "</function>\n</tool_c", "{}"),
    ] {
        Run { cut: true, ..run(format) }.gives(&format!("{start}{rest}"), &merged("", "", &[("f", arguments)]));
    }
}

#[test]
fn a_special_token_as_a_stop_string_does_not_end_the_reasoning() {
    let mut run = run(Harmony);
    run.options.stop = StopStrings::new(["<|end|>".to_owned()]);
    let output = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|end|>No.";
    assert_eq!(run.whole(output), merged("Hm.", "Yes.", &[]));
}

#[test]
fn under_a_grammar_a_call_without_its_tag_is_text() {
    let (mut run, output) = (run(Xml), "<function=f>\n<parameter=s>\nabc\n</parameter>\n</function>");
    run.gives(output, &merged("", "", &[("f", r#"{"s": "abc"}"#)]));
    run.options.reply.must_call = true;
    run.gives(output, &merged("", output, &[]));
}
