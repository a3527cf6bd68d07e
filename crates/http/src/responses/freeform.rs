//! `custom` tools, which take free text. Models know only functions, so to them each is one with a single string.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

/// What a custom tool's input should look like. The model is shown a grammar, but is not held to it.
#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum InputFormat {
    Text,
    Grammar { syntax: String, definition: String },
}

pub fn parameters(format: Option<InputFormat>) -> Value {
    let description = match format {
        Some(InputFormat::Grammar { syntax, definition }) => {
            format!("The tool's whole input. It must match this {syntax} grammar:\n{definition}")
        }
        Some(InputFormat::Text) | None => "The tool's whole input.".into(),
    };
    let input = json!({"type": "string", "description": description});
    json!({"type": "object", "properties": {"input": input}, "required": ["input"]})
}

pub fn arguments(input: &str) -> String {
    json!({"input": input}).to_string()
}

/// Reads the input out of a call's arguments, `{"input": "...`, as they grow.
#[derive(Default)]
pub struct Input {
    pub text: String,
    /// How many bytes of the arguments have been read, and how many of them were quotes that open or close a string.
    read: usize,
    quotes: usize,
}

impl Input {
    /// Returns what `arguments`, which start with the earlier ones, add to the text.
    pub fn advance(&mut self, arguments: &str) -> &str {
        let known = self.text.len();
        while let Some((piece, length)) = first_piece(&arguments[self.read..]) {
            match piece {
                None => self.quotes += 1,
                // The key is the first string, and its value the second.
                Some(character) if self.quotes == 3 => self.text.push(character),
                Some(_) => {}
            }
            self.read += length;
        }
        &self.text[known..]
    }
}

/// The first character of `json`, or `None` for a quote, and its length there. Nothing until an escape is whole.
fn first_piece(json: &str) -> Option<(Option<char>, usize)> {
    let length = match json.as_bytes() {
        [b'"', ..] => return Some((None, 1)),
        [b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..] => r"\ud83c\udf4e".len(),
        [b'\\', b'u', ..] => r"\u00e9".len(),
        [b'\\', ..] => r"\n".len(),
        _ => return json.chars().next().map(|character| (Some(character), character.len_utf8())),
    };
    let escape = String::from_utf8_lossy(json.as_bytes().get(..length)?);
    // A backslash that starts no escape stands for itself.
    Some(serde_json::from_str(&format!("\"{escape}\"")).map_or((Some('\\'), 1), |character| (Some(character), length)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_input_is_the_same_wherever_the_arguments_are_split() {
        for (arguments, expected) in [
            (r#"{ "input" : "a \"b\"\n\\ \u00e9é\ud83c\udf4e", "more": "c"}"#, "a \"b\"\n\\ éé🍎"),
            ("{\"input\": \"raw\nline \\d+ \\é\"}", "raw\nline \\d+ \\é"),
        ] {
            for split in (0..arguments.len()).filter(|&split| arguments.is_char_boundary(split)) {
                let mut input = Input::default();
                let first = input.advance(&arguments[..split]).to_owned();
                assert_eq!(first + input.advance(arguments), expected);
                assert_eq!(input.text, expected);
            }
        }
    }
}
