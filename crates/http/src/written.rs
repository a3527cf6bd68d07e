//! Writing JSON, with parts that were written before.

use std::borrow::Cow;
use std::io;
use std::marker::PhantomData;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::ser::Formatter;

/// Appends `value` to `buffer`, on one line.
pub fn write(buffer: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    let mut serializer = serde_json::Serializer::with_formatter(buffer, Splicing);
    value.serialize(&mut serializer).expect("replies have only string and integer keys");
}

/// Only [`Written`] serializes as bytes: a slice of them is a list of numbers to serde.
struct Splicing;

impl Formatter for Splicing {
    fn write_byte_array<W: ?Sized + io::Write>(&mut self, writer: &mut W, json: &[u8]) -> io::Result<()> {
        writer.write_all(json)
    }
}

/// The JSON of a `T`, which [`write()`] copies as it is. Unlike serde_json's `RawValue`, it can grow without being parsed.
#[derive(Clone)]
pub struct Written<T>(Vec<u8>, PhantomData<T>);

impl<T: Serialize> Written<T> {
    pub fn new(value: &T) -> Self {
        let mut json = Vec::new();
        write(&mut json, value);
        Self(json, PhantomData)
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }
}

impl<T: Serialize + Default> Default for Written<T> {
    fn default() -> Self {
        Self::new(&T::default())
    }
}

impl Written<String> {
    pub fn push_str(&mut self, text: &str) {
        self.0.pop();
        let opening_quote = self.0.len();
        write(&mut self.0, text);
        self.0.remove(opening_quote);
    }
}

impl<T> Written<Vec<T>> {
    /// Each of `items` must be written as a `T` is, so it may be one that borrows.
    pub fn extend(&mut self, items: impl IntoIterator<Item = impl Serialize>) {
        self.0.pop();
        for item in items {
            if self.0.len() > 1 {
                self.0.push(b',');
            }
            write(&mut self.0, &item);
        }
        self.0.push(b']');
    }
}

impl<T> Serialize for Written<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de, T: Deserialize<'de> + Serialize> Deserialize<'de> for Written<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(|value| Self::new(&value))
    }
}

impl<T: JsonSchema> JsonSchema for Written<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<T>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_grew_in_pieces_is_written_as_the_whole_would_be() {
        let (mut text, mut list) = (Written::<String>::default(), Written::<Vec<String>>::default());
        let pieces = ["", "a\"", "\\", "é\n", ""];
        for (count, piece) in (1..).zip(pieces) {
            text.push_str(piece);
            list.extend([piece]);
            list.extend([""; 0]);
            let mut json = Vec::new();
            write(&mut json, &(&text, &list, &b"ab"[..]));
            let whole = serde_json::to_vec(&(pieces[..count].concat(), &pieces[..count], [97, 98])).unwrap();
            assert_eq!(json, whole);
        }
    }
}
