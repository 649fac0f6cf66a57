//! Reads the encoded words of RFC 2047, in which some stores give metadata that is not plain text.

use base64::prelude::*;
use percent_encoding::percent_decode_str;

/// The bytes that a value stands for, each as one character, as `Attributes` holds them. `None` unless it is all words.
///
/// The character set is passed over: stores name UTF-8 whatever the bytes are. Ceph leaves spaces inside a word.
pub fn decode_words(value: &str) -> Option<String> {
    let mut bytes = Vec::new();
    for word in value.strip_prefix("=?")?.strip_suffix("?=")?.split("?= =?") {
        match word.splitn(3, '?').collect::<Vec<_>>()[..] {
            [_, "B" | "b", text] => bytes.extend(BASE64_STANDARD.decode(text).ok()?),
            // `_` is a space by the standard, and itself on Ceph. It is taken as Ceph means it.
            [_, "Q" | "q", text] => bytes.extend(percent_decode_str(&text.replace('%', "%25").replace('=', "%"))),
            _ => return None,
        }
    }
    Some(bytes.into_iter().map(char::from).collect())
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
}
