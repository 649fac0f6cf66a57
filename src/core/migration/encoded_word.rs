//! The encoded words of RFC 2047, in which some stores give and take metadata that is not plain text.
//!
//! Values hold one character for each byte, as in `Attributes`.

use base64::prelude::*;
use percent_encoding::percent_decode_str;

/// In Base64, these fill the 75 characters that a word may have.
const WORD_BYTES: usize = 45;

/// Whether every store serves this value as it is.
pub fn is_plain(value: &str) -> bool {
    value.chars().all(|letter| matches!(letter, ' '..='~'))
}

/// The bytes that a value stands for, as Ceph means them. `None` unless it is all words.
pub fn decode_words(value: &str) -> Option<String> {
    decode(value, "_")
}

/// `underscore` is what `_` stands for: a space by the standard, and itself on Ceph, which leaves spaces in a word.
/// The character set is passed over: stores name UTF-8 whatever the bytes are.
fn decode(value: &str, underscore: &str) -> Option<String> {
    let mut bytes = Vec::new();
    for word in value.strip_prefix("=?")?.strip_suffix("?=")?.split("?= =?") {
        match word.splitn(3, '?').collect::<Vec<_>>()[..] {
            [_, "B" | "b", text] => bytes.extend(BASE64_STANDARD.decode(text).ok()?),
            [_, "Q" | "q", text] => {
                bytes.extend(percent_decode_str(&text.replace('_', underscore).replace('%', "%25").replace('=', "%")));
            }
            _ => return None,
        }
    }
    Some(bytes.into_iter().map(char::from).collect())
}

fn as_utf8(value: &str) -> Option<String> {
    String::from_utf8(value.chars().map(u8::try_from).collect::<Result<_, _>>().ok()?).ok()
}

/// The text that a value stands for. Bytes that are not UTF-8 are taken as Latin-1.
pub fn text_of(value: &str) -> String {
    let bytes = decode_words(value).unwrap_or_else(|| value.to_owned());
    as_utf8(&bytes).unwrap_or(bytes)
}

/// The value as words of UTF-8, unless it is plain.
pub fn encode_words(value: &str) -> String {
    if is_plain(value) {
        return value.to_owned();
    }
    let (text, mut words) = (text_of(value), Vec::new());
    let mut rest = text.as_str();
    while !rest.is_empty() {
        let (word, more) = rest.split_at(rest.floor_char_boundary(WORD_BYTES));
        words.push(format!("=?UTF-8?B?{}?=", BASE64_STANDARD.encode(word)));
        rest = more;
    }
    words.join(" ")
}

/// Whether a store that was given `written` holds that if it serves `read`.
pub fn reads_as(written: &str, read: &str) -> bool {
    let alike = |underscore: &str| {
        let meant = decode(written, underscore).unwrap_or_else(|| written.to_owned());
        match decode(read, underscore) {
            // AWS takes each byte for a Latin-1 character, and serves those in UTF-8.
            Some(served) => served == meant || as_utf8(&served) == Some(meant),
            None => read == meant,
        }
    };
    written == read || alike(" ") || alike("_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_bytes_of_words_and_nothing_for_other_text() {
        for (value, bytes) in [
            ("=?UTF-8?Q?a =09 100%?=", Some("a \t 100%")),
            ("=?UTF-8?Q?Ren=E9?=", Some("Ren\u{e9}")),
            ("=?UTF-8?B?w6k=?= =?utf-8?b?IQ==?=", Some("\u{c3}\u{a9}!")),
            ("plain", None),
            ("=?UTF-8?B?not base64?=", None),
            ("=?UTF-8?X?a?=", None),
            ("before =?UTF-8?Q?a?=", None),
        ] {
            assert_eq!(decode_words(value).as_deref(), bytes, "{value}");
        }
    }

    fn bytes_of(text: &str) -> String {
        text.bytes().map(char::from).collect()
    }

    #[test]
    fn a_value_is_known_in_each_form_that_a_store_serves() {
        let raw = &*bytes_of("é a_b");
        for (written, read, alike) in [
            (raw, "=?UTF-8?q?=C3=A9_a=5Fb?=", true),
            (raw, "=?UTF-8?Q?=C3=A9 a_b?=", true),
            (raw, "=?UTF-8?B?w4PCqSBhX2I=?=", true),
            ("=?UTF-8?q?=C3=A9_a=5Fb?=", "=?UTF-8?B?w6kgYV9i?=", true),
            ("=?ISO-8859-1?Q?=E9?=", "=?UTF-8?B?w6k=?=", true),
            ("=?UTF-8?B?QQ==?=", "A", true),
            (raw, "=?UTF-8?q?=C3=A8_a=5Fb?=", false),
            ("=?UTF-8?B?w6k=?=", "=?UTF-8?B?w6g=?=", false),
            ("\u{e9}", "\u{c3}\u{a9}", false),
            ("a b", "a_b", false),
        ] {
            assert_eq!(reads_as(written, read), alike, "{written} {read}");
        }
    }

    #[test]
    fn words_are_short_and_hold_whole_characters() {
        let text = format!("a{}", "語".repeat(40));
        let words = encode_words(&bytes_of(&text));
        assert!(words.split(' ').all(|word| word.len() <= 75));
        assert_eq!(words.split(' ').map(text_of).collect::<String>(), text);
        assert_eq!(["plain", "\u{e9}"].map(encode_words), ["plain", "=?UTF-8?B?w6k=?="]);
    }
}
