//! What decoding a message would build, counted in one pass that builds nothing.
//!
//! Two bytes can become an empty message of hundreds, so a bound on the bytes is none on their decoding.

use std::collections::HashMap;
use std::sync::LazyLock;

use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{FieldDescriptorProto, FileDescriptorSet};
use russet_service::{Claim, Refusal, limits};

use crate::failure::{Failure, Result};

/// The strings that are parsed as JSON.
const JSON_FIELDS: [&str; 4] = ["arguments", "chat_template_kwargs", "json_schema", "parameters"];
/// A request to score may be at the limit in its items and again in its labels.
const MAX_IDS: usize = 2 * limits::TOKENS;

/// The fields of each message, by its name. None holds itself, so that bounds the depth of a walk.
static FIELDS: LazyLock<HashMap<String, Vec<FieldDescriptorProto>>> = LazyLock::new(|| {
    let files = FileDescriptorSet::decode(crate::DESCRIPTORS).expect("the descriptors were compiled with this crate");
    let messages = files.file.into_iter().flat_map(|file| file.message_type);
    messages.map(|message| (message.name().into(), message.field)).collect()
});

/// Counts the `bytes` of a message of the type `name` against `claim`.
pub fn take(name: &str, bytes: &[u8], claim: &mut Claim) -> Result<()> {
    Census { claim, ids: 0 }.walk(name, bytes, None)
}

struct Census<'a> {
    claim: &'a mut Claim,
    ids: usize,
}

impl Census<'_> {
    /// An excess is blamed on `outermost`, the request's own field.
    fn walk(&mut self, message: &str, mut bytes: &[u8], outermost: Option<&str>) -> Result<()> {
        // A map's entries are not listed, and hold only numbers.
        let fields = FIELDS.get(message).map_or(&[][..], Vec::as_slice);
        while !bytes.is_empty() {
            let (number, value) = next_field(&mut bytes).ok_or_else(|| Failure::malformed("a field is cut short"))?;
            let Some(field) = fields.iter().find(|field| u32::try_from(field.number()) == Ok(number)) else {
                self.claim.count_values(outermost.unwrap_or(message), 1)?;
                continue;
            };
            let blamed = outermost.unwrap_or(field.name());
            if (field.label(), field.r#type()) == (Label::Repeated, Type::Uint32) {
                // Packed or not, each id ends in one such byte.
                self.count_ids(blamed, value.iter().filter(|byte| byte.is_ascii()).count().max(1))?;
                continue;
            }
            self.claim.count_values(blamed, 1)?;
            if let Some(inner) =
                field.type_name().strip_prefix(".russet.v1.").filter(|_| field.r#type() == Type::Message)
            {
                self.walk(inner, value, Some(blamed))?;
            } else if JSON_FIELDS.contains(&field.name()) {
                self.claim.count_json(field.name(), str::from_utf8(value).map_err(Failure::malformed)?)?;
            }
        }
        Ok(())
    }

    fn count_ids(&mut self, field: &str, ids: usize) -> Result<(), Refusal> {
        self.ids += ids;
        if self.ids <= MAX_IDS {
            return Ok(());
        }
        let problem = format!("has more token ids than the limit of {}; send fewer", limits::TOKENS);
        Err(Refusal::Excess { field: field.into(), problem })
    }
}

/// Takes a field's number and value from the front of `bytes`.
fn next_field<'a>(bytes: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    let (number, wire_type) = decode_key(bytes).ok()?;
    let length = match wire_type {
        WireType::Varint => bytes.iter().take(10).position(u8::is_ascii)? + 1,
        WireType::ThirtyTwoBit => 4,
        WireType::SixtyFourBit => 8,
        WireType::LengthDelimited => decode_varint(bytes).ok()?.try_into().ok()?,
        // proto3 has no groups.
        WireType::StartGroup | WireType::EndGroup => return None,
    };
    Some((number, bytes.split_off(..length)?))
}
