//! What each kind of constraint accepts, over a vocabulary of bytes and a few longer tokens.

use std::sync::Arc;

use russet_grammar::{Compiler, Constraint, Lexicon, MAX_BYTES};
use russet_sampling::Grammar;
use serde_json::json;

const WORDS: [&str; 5] = ["<|end|>", "<call>", "name", "\": ", "{\""];
const END: u32 = 256;
const CALL: u32 = 257;
const NAME: u32 = 258;
/// The ids from the last word to here pad the vocabulary.
const SIZE: usize = 300;

struct Bytes(Vec<Vec<u8>>);

impl Bytes {
    fn new() -> Self {
        Self((0..=255).map(|byte| vec![byte]).chain(WORDS.map(Vec::from)).collect())
    }
}

impl Lexicon for Bytes {
    fn size(&self) -> usize {
        SIZE
    }

    fn bytes(&self, token: u32) -> &[u8] {
        self.0.get(token as usize).map_or(&[], Vec::as_slice)
    }

    fn is_control(&self, token: u32) -> bool {
        token == END
    }

    /// As SentencePiece does, it puts a space first.
    fn encode(&self, text: &str) -> Vec<u32> {
        let (mut tokens, mut rest) = (vec![u32::from(b' ')], text.as_bytes());
        while let Some(token) = self.0.iter().rposition(|word| rest.starts_with(word)) {
            tokens.push(token as u32);
            rest = &rest[self.0[token].len()..];
        }
        tokens
    }
}

fn compile(constraint: &Constraint) -> Arc<dyn Grammar> {
    Compiler::new(Bytes::new()).compile(constraint, None).unwrap_or_else(|error| panic!("{constraint:?} {error}"))
}

/// Whether `text` can be generated as a whole, with the longest allowed token at each position.
fn accepts(grammar: &dyn Grammar, text: &str) -> bool {
    let (lexicon, mut matcher, mut next, mut rest) =
        (Bytes::new(), grammar.matcher(), grammar.first().clone(), text.as_bytes());
    while !rest.is_empty() {
        assert!(next.allowed.tokens().all(|token| !lexicon.bytes(token).is_empty() && token != END));
        let fitting = next.allowed.tokens().filter(|&token| rest.starts_with(lexicon.bytes(token)));
        let Some(token) = fitting.last() else { return false };
        rest = &rest[lexicon.bytes(token).len()..];
        next = matcher.advance(token).unwrap();
    }
    next.may_end
}

#[track_caller]
fn check(constraint: Constraint, good: &[&str], bad: &[&str]) {
    let grammar = compile(&constraint);
    good.iter().for_each(|text| assert!(accepts(&*grammar, text), "{constraint:?} refuses {text:?}"));
    bad.iter().for_each(|text| assert!(!accepts(&*grammar, text), "{constraint:?} accepts {text:?}"));
}

fn grammar(source: &str) -> Constraint {
    Constraint::Grammar(source.into())
}

#[test]
fn json_has_one_layout() {
    check(Constraint::JsonObject, &["{}", r#"{"a": [1, "é"], "b": null}"#], &["[]", r#"{"a":1}"#, "{ }", "{}\n"]);
    check(Constraint::JsonSchema(json!(true)), &["1", "[true]"], &[" 1"]);
    let call = r#"start: "f" %json {"type": "array", "description": " %json {}"} "%json {}""#;
    check(grammar(call), &["f[1, 2]%json {}"], &["f[1,  2]%json {}"]);
    let own = json!({"type": "array", "x-guidance": {"item_separator": ","}});
    check(Constraint::JsonSchema(own), &["[1,2]"], &["[1, 2]"]);
}

#[test]
fn schemas_may_refer_to_themselves() {
    let tree = json!({"$defs": {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}, "$ref": "#/$defs/tree"});
    check(Constraint::JsonSchema(tree), &["[[], [[]]]"], &["[1]", "[[]"]);
}

#[test]
fn regular_expressions_match_the_whole_text() {
    check(Constraint::Regex(r"\d+/\w".into()), &["12/a"], &["/a", "1/ab", "١/a"]);
    check(Constraint::Regex("^(yes|no)$".into()), &["yes", "no"], &["yesno", ""]);
    check(Constraint::Regex("a*\n?".into()), &["", "aa\n"], &["b"]);
}

#[test]
fn choices_are_taken_literally() {
    let choices = ["a", "ab", "\"q\\\" | \n\u{7f}é", "<|end|>", ".*", " x"];
    check(Constraint::Choice(choices.map(String::from).into()), &choices, &["", "b", "abb", "x"]);
}

#[test]
fn lark_names_tokens() {
    check(grammar("start: A+ b\nA: /[0-9]/\nb: \"x\" | \"(\" b \")\""), &["12((x))"], &["x", "1(x"]);
    for (source, token) in [("<|end|>", END), ("<[256]>", END), ("<[257]>", CALL), ("\"<call>\"", CALL)] {
        let grammar = compile(&grammar(&format!("start: {source} /[xy]/")));
        assert_eq!(grammar.first().forced, [token], "{source}");
        let next = grammar.matcher().advance(token).unwrap();
        assert_eq!(next.allowed.tokens().collect::<Vec<_>>(), [b'x', b'y'].map(u32::from), "{source}");
    }
}

#[test]
fn gbnf_is_translated() {
    let sums = "\u{feff}# Sums.\r\nroot ::= Sum-1\r\nSum-1 ::= term (ws [-+] ws term)* # comment\n\
                term ::= [0-9]{1,2}\n  | \"(\" ws Sum-1 \")\"\nws ::= | \" \"";
    check(grammar(sums), &["1", "12 + (3-4)", "( (1))"], &["123", "1  + 2", "(1", ""]);
    let escapes = r##"root ::= "\x41\u00e9\n\"#" [^\]a-c\\^] [a-] . "" "z"{2} "y"{1,}"##;
    check(grammar(escapes), &["Aé\n\"#d-\nzzy"], &["Aé\n\"#]-.zzy", "Aé\n\"#^a.zzy", "Aé\n\"#da.zy"]);
    check(grammar("root ::= [a-z]+ \"a\" tail\ntail ::= \"!\" |"), &["banana", "aa!"], &["a", "ab"]);
    check(grammar("root ::= \"(\" root \")\" |"), &["", "(())"], &["(()"]);
    assert_eq!(compile(&grammar("root ::= <[256]> \"a\"")).first().forced[0], END);
}

#[test]
fn recursive_white_space_is_a_terminal_unless_fixed_text_could_follow_it() {
    for ws in ["([ \\n] ws)?", "| [ \\n] ws", "[ \\n] ws |"] {
        let nested =
            |end: &str| grammar(&format!("root ::= \"(\" root \"{end}\" | word\nword ::= [a-z]+ ws\nws ::= {ws}"));
        assert!(!nested(")").lark().unwrap().contains("r1"), "{ws}");
        check(nested(")"), &["a", "((ab \n ))"], &["( a)", "(a) "]);
        check(nested("\\n)"), &["(a\n)", "(a \n\n)"], &["(a)"]);
    }
}

#[test]
fn fixed_text_is_forced_in_the_tokenizers_own_tokens_and_then_complete() {
    let schema = json!({"properties": {"name": {"const": 7}}, "required": ["name"], "additionalProperties": false,
        "type": "object"});
    let grammar = compile(&Constraint::JsonSchema(schema));
    let forced = &grammar.first().forced;
    assert_eq!(forced, &[260, NAME, 259, u32::from(b'7'), u32::from(b'}')]);
    let mut matcher = grammar.matcher();
    let last = forced.iter().map(|&token| matcher.advance(token).unwrap()).last().unwrap();
    assert!(last.may_end && last.allowed.tokens().next().is_none());
}

#[test]
fn an_interrupted_matcher_fails_alone() {
    let grammar = compile(&Constraint::Regex("[a-z]+".into()));
    let mut matcher = grammar.matcher();
    matcher.interrupter()();
    assert!(matcher.advance(b'a'.into()).is_err());
    assert!(accepts(&*grammar, "abc"));
}

#[test]
fn the_latest_grammars_are_kept() {
    let compiler = Compiler::new(Bytes::new());
    let compile = |number: usize| compiler.compile(&Constraint::Regex(number.to_string()), None).unwrap();
    let (used, unused) = (compile(0), compile(1));
    for number in 2..40 {
        compile(number);
        assert!(Arc::ptr_eq(&used, &compile(0)));
    }
    assert!(!Arc::ptr_eq(&unused, &compile(1)));
    assert!(!Arc::ptr_eq(&used, &compiler.compile(&Constraint::Regex("0".into()), Some("salt")).unwrap()));
}

#[test]
fn a_chain_of_rules_as_long_as_the_limit_allows_fits_the_stack() {
    for prefix in ['r', 'R'] {
        let links = (0..17_000).map(|index| format!("{prefix}{index}:{prefix}{}\n", index + 1));
        check(grammar(&format!("start: {prefix}0\n{}{prefix}17000: \"a\"", links.collect::<String>())), &["a"], &[""]);
    }
}

#[test]
fn a_refusal_names_its_cause_on_one_short_line() {
    let schema = Constraint::JsonSchema;
    let cases = [
        (schema(json!("object")), "an object"),
        (schema(json!({"type": "text"})), "text"),
        (schema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (schema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "Unsatisfiable"),
        (schema(json!({"$ref": "#/$defs/lost"})), "$defs/lost"),
        (schema(json!({"$ref": "other.json"})), "other.json"),
        (schema(json!({"type": "string", "format": "colour", "title": "x".repeat(5000)})), "colour"),
        (schema(json!({"description": "x".repeat(MAX_BYTES)})), "the limit is 262144"),
        (Constraint::Regex("(a".into()), "unclosed group"),
        (Constraint::Regex(format!("{}(?=a)", "b".repeat(5000))), "look-around"),
        (Constraint::Regex(String::new()), "is empty"),
        (Constraint::Choice(vec![]), "no choices"),
        (Constraint::Choice(vec![String::new()]), "only the empty text"),
        (grammar("start: lost"), "lost"),
        (grammar("start: \"a\"\nb: ("), "2(5)"),
        (grammar("top ::= \"a\""), "`root` is not defined"),
        (grammar("root ::= lost"), "`lost` is not defined"),
        (grammar("root ::= \"a\"\nroot ::= \"b\""), "defined twice"),
        (grammar("root ::= a\na ::= \"b"), "still open on line 2"),
        (grammar("root ::= (\"a\""), "`(` is still open"),
        (grammar("root ::= \"\\q\""), "unknown escape"),
        (grammar(&format!("root ::= {}\"a\"{}", "(".repeat(999), ")".repeat(999))), "deeply nested"),
    ];
    let compiler = Compiler::new(Bytes::new());
    for (constraint, cause) in cases {
        let message = compiler.compile(&constraint, None).unwrap_err().to_string();
        println!("{message}");
        assert!(message.contains(cause) && message.len() < 500 && !message.contains('\n'), "{cause}: {message}");
    }
}
