//! A policy's patterns, in which `*` is any run of characters and `?` is one.

use std::collections::BTreeSet;

pub const ALL: &str = "*";

/// The patterns that the rest of a text must match, if the text begins with `start`.
pub fn rests<'p>(pattern: &'p str, start: &str) -> BTreeSet<&'p str> {
    let step = |rests: BTreeSet<&'p str>, letter: char| {
        let after = |rest: &'p str| {
            let literal = rest.trim_start_matches('*');
            [rest.starts_with('*').then_some(rest), literal.strip_prefix(['?', letter])]
        };
        rests.into_iter().flat_map(after).flatten().collect()
    };
    start.chars().fold(BTreeSet::from([pattern]), step)
}

pub fn matches(pattern: &str, text: &str) -> bool {
    rests(pattern, text).iter().any(|rest| rest.chars().all(|letter| letter == '*'))
}

fn stem(pattern: &str) -> &str {
    pattern.split(['*', '?']).next().unwrap_or_default()
}

pub fn is_literal(pattern: &str) -> bool {
    stem(pattern) == pattern
}

/// Whether `wide` is known to match all that `narrow` does.
pub fn covers(wide: &str, narrow: &str) -> bool {
    wide == narrow
        || (is_literal(narrow) && matches(wide, narrow))
        || rests(wide, stem(narrow)).iter().any(|rest| !rest.is_empty() && rest.chars().all(|letter| letter == '*'))
}

/// False only if no text matches both.
pub fn may_overlap(one: &str, other: &str) -> bool {
    let fits = |pattern, text: &str| match is_literal(text) {
        true => matches(pattern, text),
        false => !rests(pattern, stem(text)).is_empty(),
    };
    fits(one, other) && fits(other, one)
}
