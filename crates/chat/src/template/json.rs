//! The `tojson` filter, which in transformers is Python's `json.dumps`.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::engine::failure;
use crate::spelling::BREAK;

pub(super) fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(256)),
    });
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ensure_ascii = ensure_ascii.or(options.get("ensure_ascii")?).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    let mut writer = Writer { text: String::new(), indent, comma, colon, ensure_ascii, sort_keys };
    writer.value(value, 0)?;
    Ok(writer.text)
}

/// Deeper than any request's JSON; a value that holds itself ends here.
const MAX_DEPTH: usize = 200;

struct Writer {
    text: String,
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(failure("a value is nested too deeply for tojson")),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.container(['[', ']'], value.try_iter()?.map(|item| (None, item)).collect(), depth)?;
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entries = keys.iter().map(|key| Ok((Some(scalar(key)?), value.get_item(key)?)));
                self.container(['{', '}'], entries.collect::<Result<_, Error>>()?, depth)?;
            }
            _ => self.text += &scalar(value)?,
        }
        Ok(())
    }

    fn container(&mut self, ends: [char; 2], items: Vec<(Option<String>, Value)>, depth: usize) -> Result<(), Error> {
        self.text.push(ends[0]);
        for (index, (key, item)) in items.iter().enumerate() {
            if index > 0 {
                self.text += &self.comma;
            }
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.string(key);
                self.text += &self.colon;
            }
            self.value(item, depth + 1)?;
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(ends[1]);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
    }

    fn string(&mut self, text: &str) {
        let quoted = serde_json::to_string(text).expect("any text is JSON");
        if !self.ensure_ascii {
            return self.text.push_str(&quoted);
        }
        // Breaks stay as they are, for the tokenizer to delete.
        let pieces = quoted.split(BREAK).map(|piece| {
            let escape = |unit: u16| match unit {
                0..0x7f => char::from(unit as u8).to_string(),
                _ => format!("\\u{unit:04x}"),
            };
            piece.encode_utf16().map(escape).collect::<String>()
        });
        self.text += &pieces.collect::<Vec<_>>().join(BREAK);
    }
}

/// A value that is not a container, without quotes.
fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".into()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if !value.is_integer() => Ok(float(f64::try_from(value.clone())?)),
        ValueKind::Number | ValueKind::String => Ok(value.to_string()),
        kind => Err(failure(format!("tojson cannot write a value of the type {kind}"))),
    }
}

/// Rust and Python print the same digits and turn to an exponent at the same sizes; Python pads and signs it.
fn float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
