//! What parsing a JSON text would build, found in one pass that builds nothing.
//!
//! Two bytes of text can become a value of hundreds, so a bound on the text is none on its parse.

use super::Refusal;
use crate::limits;

/// serde_json parses the string under this key as JSON, whose values would go uncounted.
const RESERVED_KEY: &str = "$serde_json::private::RawValue";

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Size {
    /// Entries of lists and objects, other than `ids`.
    pub(super) values: usize,
    pub(super) ids: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Excess {
    Nesting,
    Values,
    Ids,
    ReservedKey,
}

impl Excess {
    pub(super) fn in_field(self, field: &str) -> Refusal {
        let problem = match self {
            Self::Nesting => {
                format!("nests lists and objects deeper than the limit of {}; flatten it", limits::NESTING)
            }
            Self::Values => format!("takes the request past its limit of {} values; send fewer", limits::VALUES),
            Self::Ids => format!("has more token ids than the limit of {}; send fewer", limits::TOKENS),
            Self::ReservedKey => format!("holds the reserved key {RESERVED_KEY:?}; rename it"),
        };
        Refusal::Excess { field: field.chars().take(100).collect(), problem }
    }
}

/// Stops at the first excess, with the key of the outermost object under which it lies. For malformed text, the size
/// covers at least what a parser builds before it fails.
pub(super) fn measure<'a>(text: &'a str, id_fields: &[&str], max_values: usize) -> Result<Size, (&'a str, Excess)> {
    let (mut size, mut depth, mut at) = (Size::default(), 0_usize, 0);
    let (mut field, mut holds_ids, mut earlier_ids) = ("", false, 0);
    // The last string, with its quotes, and the last byte that is not white space.
    let (mut string, mut previous) = ("", 0);
    while let Some(&byte) = text.as_bytes().get(at) {
        at += 1;
        match byte {
            b' ' | b'\n' | b'\r' | b'\t' => continue,
            b'"' => {
                let end = string_end(text, at);
                (string, at) = (&text[at - 1..end], end);
            }
            b':' if previous == b'"' => {
                if depth == 1 {
                    field = string.trim_matches('"');
                    (holds_ids, earlier_ids) = (id_fields.contains(&field), size.ids);
                }
                if is_reserved(string) {
                    return Err((field, Excess::ReservedKey));
                }
            }
            b'[' | b'{' if depth == limits::NESTING => return Err((field, Excess::Nesting)),
            b'[' | b'{' => depth += 1,
            // Each of these ends an entry, unless the list or object is empty.
            b',' | b']' | b'}' => {
                match previous {
                    b'[' | b'{' => {}
                    b'0'..=b'9' if holds_ids && depth > 1 => size.ids += 1,
                    _ => size.values += 1,
                }
                depth = depth.saturating_sub(usize::from(byte != b','));
                if size.values > max_values {
                    return Err((field, Excess::Values));
                }
                if size.ids - earlier_ids > limits::TOKENS {
                    return Err((field, Excess::Ids));
                }
            }
            _ => {}
        }
        previous = byte;
    }
    Ok(size)
}

/// The index after the quote that closes the string whose content starts at `at`.
fn string_end(text: &str, mut at: usize) -> usize {
    while let Some(length) = text[at..].find('"') {
        let backslashes = text[at..at + length].bytes().rev().take_while(|&byte| byte == b'\\').count();
        at += length + 1;
        if backslashes % 2 == 0 {
            return at;
        }
    }
    text.len()
}

fn is_reserved(key: &str) -> bool {
    (key.starts_with("\"$") || key.starts_with("\"\\"))
        && serde_json::from_str::<String>(key).is_ok_and(|key| key == RESERVED_KEY)
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use serde_json::{Value, json};

    use super::*;

    fn random(rng: &mut Rng, depth: usize) -> Value {
        let text =
            |rng: &mut Rng| (0..rng.u8(..6)).filter_map(|_| rng.choice(['\\', '"', ',', '[', '}', ':', 'é'])).collect();
        match rng.u8(..if depth == 0 { 3 } else { 7 }) {
            0 => Value::Null,
            1 => json!(rng.i32(..)),
            2 => Value::String(text(rng)),
            3 | 4 => (0..rng.u8(..4)).map(|_| random(rng, depth - 1)).collect(),
            _ => Value::Object((0..rng.u8(..4)).map(|_| (text(rng), random(rng, depth - 1))).collect()),
        }
    }

    fn entries(value: &Value) -> usize {
        let listed = value.as_array().into_iter().flatten();
        listed.chain(value.as_object().into_iter().flat_map(|object| object.values())).map(|it| 1 + entries(it)).sum()
    }

    #[test]
    fn the_count_is_the_parsers_and_cut_text_is_harmless() {
        let mut rng = Rng::with_seed(1);
        for _ in 0..2000 {
            let value = random(&mut rng, 4);
            let text = if rng.bool() { format!("{value}") } else { format!("{value:#}") };
            let values = entries(&value);
            assert_eq!(measure(&text, &[], values), Ok(Size { values, ids: 0 }), "{text}");
            assert!(values == 0 || matches!(measure(&text, &[], values - 1), Err((_, Excess::Values))), "{text}");
            let cut = &text[..text.floor_char_boundary(rng.usize(..=text.len()))];
            assert!(measure(cut, &[], values).is_ok(), "{cut}");
        }
    }

    #[test]
    fn only_numbers_in_the_named_fields_are_ids() {
        let text = r#"{"prompt": [[1, 2], [3], "4"], "enum": {"prompt": [5, 6]}}"#;
        assert_eq!(measure(text, &["prompt"], 99), Ok(Size { values: 8, ids: 3 }));
    }

    #[test]
    fn an_excess_names_the_outermost_key() {
        let nested = |depth| format!(r#"{{"a": 1, "b": {}{}}}"#, "[".repeat(depth), "]".repeat(depth));
        assert!(measure(&nested(limits::NESTING - 1), &[], 999).is_ok());
        assert_eq!(measure(&nested(limits::NESTING), &[], 999), Err(("b", Excess::Nesting)));
        let hidden = r#"{"a": {"\u0024serde_json::private::RawValue": "[0]"}}"#;
        assert_eq!(serde_json::from_str::<Value>(hidden).unwrap(), json!({"a": [0]}));
        assert_eq!(measure(hidden, &[], 999), Err(("a", Excess::ReservedKey)));
    }
}
