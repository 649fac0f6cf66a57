//! Takes a path, or `-` for standard input, and gives its text.

use std::fs::File;
use std::io::{IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, ensure};

/// More than the API server stores for one resource, and than S3's 1,000 rules take.
const MAX_MEBIBYTES: u64 = 4;

pub fn name(path: &Path) -> String {
    if is_stdin(path) { "standard input".to_owned() } else { path.display().to_string() }
}

pub fn read(path: &Path) -> anyhow::Result<String> {
    let text = if is_stdin(path) {
        ensure!(!std::io::stdin().is_terminal(), "name a file, or pipe one to standard input");
        decode(std::io::stdin().lock())
    } else {
        File::open(path).map_err(Into::into).and_then(decode)
    };
    text.with_context(|| name(path))
}

/// Parses a flag's value as a resource spells it.
pub fn variant<T: serde::de::DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_value(text.into())
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

fn decode(source: impl Read) -> anyhow::Result<String> {
    let (limit, mut bytes) = (MAX_MEBIBYTES << 20, Vec::new());
    source.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "it is over the limit of {MAX_MEBIBYTES} MiB");
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed && !text.contains('\0'), "it is not UTF-8 text; save it as UTF-8");
    ensure!(!text.trim().is_empty(), "it is empty");
    Ok(text.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_is_honoured_and_dropped() {
        for saved in [&b"\xc3\xa9"[..], b"\xef\xbb\xbf\xc3\xa9", b"\xff\xfe\xe9\0", b"\xfe\xff\0\xe9"] {
            assert_eq!(decode(saved).unwrap(), "é");
        }
    }

    #[test]
    fn rejects_other_encodings_and_endless_input() {
        for saved in [&b"caf\xe9"[..], b"a\0b\0"] {
            assert!(decode(saved).unwrap_err().to_string().contains("UTF-8"));
        }
        assert!(decode(std::io::repeat(b' ')).unwrap_err().to_string().contains("limit of 4 MiB"));
    }
}
