//! The forms in which a client can send an image. A local path is none of them.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use percent_encoding::percent_decode_str;

/// How PNG, JPEG, WebP and GIF files start in base64.
const BASE64_STARTS: [&str; 4] = ["iVBOR", "/9j/", "UklGR", "R0lGOD"];

/// Whether `url` is to be fetched.
pub(super) fn is_remote(url: &str) -> bool {
    ["http://", "https://"].into_iter().any(|scheme| after_scheme(url, scheme).is_some())
}

fn after_scheme<'a>(url: &'a str, scheme: &str) -> Option<&'a str> {
    let (start, rest) = url.trim_start().split_at_checked(scheme.len())?;
    start.eq_ignore_ascii_case(scheme).then_some(rest)
}

/// The file in a data URL or in bare base64. The error completes a sentence that starts with the field at fault.
pub(super) fn embedded_file(url: &str) -> Result<Arc<[u8]>, &'static str> {
    let (is_base64, data) = match after_scheme(url, "data:") {
        Some(rest) => {
            let (media_type, data) = rest.split_once(',').ok_or("holds a data URL with no comma before its data")?;
            (media_type.rsplit(';').next().is_some_and(|last| last.trim().eq_ignore_ascii_case("base64")), data)
        }
        None if BASE64_STARTS.iter().any(|start| url.trim_start().starts_with(start)) => (true, url),
        None => {
            return Err(
                "holds an image address that is neither a data URL nor an http(s) URL, and files on the server \
                        are never read; send `data:image/png;base64,...`",
            );
        }
    };
    // The usual form takes one pass. A conversation sends all its images again with every turn.
    if is_base64 && let Ok(file) = STANDARD_NO_PAD.decode(data.trim_end_matches('=')) {
        return Ok(file.into());
    }
    let mut bytes: Vec<u8> = std::borrow::Cow::from(percent_decode_str(data)).into_owned();
    if !is_base64 {
        return Ok(bytes.into());
    }
    // Encoders wrap lines, leave out the padding, or use the alphabet for URLs.
    bytes.retain_mut(|byte| {
        *byte = match *byte {
            b'-' => b'+',
            b'_' => b'/',
            other => other,
        };
        !byte.is_ascii_whitespace() && *byte != b'='
    });
    STANDARD_NO_PAD.decode(bytes).map(Arc::from).map_err(|_| "holds an image that is not valid base64, or is cut short")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_be_pasted_with_space_around_it() {
        assert!(is_remote(" https://images.test/a.png\n"));
        for url in ["\n data:image/gif;base64,R0lGODlh ", " R0lGODlh\n"] {
            assert_eq!(*embedded_file(url).unwrap(), *b"GIF89a");
        }
    }
}
