//! A call's deadline.

use std::time::Duration;

use axum::http::HeaderMap;
use russet_service::{Error, Field};

/// The time that the client allows, from its `grpc-timeout` header.
pub fn timeout(headers: &HeaderMap) -> Result<Option<Duration>, Error> {
    let Some(header) = headers.get("grpc-timeout") else { return Ok(None) };
    let malformed =
        || Error::invalid(Field::Other("grpc-timeout"), "must be up to eight digits and a unit, such as 30S");
    header.to_str().ok().and_then(parse).map(Some).ok_or_else(malformed)
}

fn parse(header: &str) -> Option<Duration> {
    let (digits, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let count: u32 = digits.parse().ok().filter(|_| digits.len() <= 8)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_is_read_and_anything_else_is_not() {
        let nanoseconds = ["2H", "2M", "2S", "2m", "2u", "99999999n"].map(|header| parse(header).unwrap().as_nanos());
        assert_eq!(nanoseconds, [7_200_000_000_000, 120_000_000_000, 2_000_000_000, 2_000_000, 2_000, 99_999_999]);
        assert_eq!(["", "S", "5", "5s", "-5S", "1.5S", "123456789S"].map(parse), [None; 7]);
    }
}
