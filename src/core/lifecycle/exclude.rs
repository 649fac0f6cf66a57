//! Exclusions: takes `spec.exclude`, and says which keys it spares.

use regex_lite::Regex;

use super::clause::has_tags;
use crate::api::policy::Exclusion;
use crate::core::history::{History, Tags};

#[derive(Clone, Debug, Default)]
pub(super) struct Exclusions(Vec<(Option<Regex>, Tags)>);

impl Exclusions {
    pub fn new(items: &[Exclusion]) -> Result<Self, regex_lite::Error> {
        let compile = |item: &Exclusion| {
            let glob = item.glob.as_deref().map(|glob| Regex::new(&translate(glob))).transpose()?;
            Ok((glob, item.tags.clone().unwrap_or_default()))
        };
        items.iter().map(compile).collect::<Result<_, _>>().map(Self)
    }

    pub fn read_tags(&self) -> bool {
        self.0.iter().any(|(_, tags)| !tags.is_empty())
    }

    /// Whether the key is spared whatever its tags are.
    pub fn spare_name(&self, key: &str) -> bool {
        self.for_key(key).any(Tags::is_empty)
    }

    /// `None`: it depends on tags that were not read.
    pub fn spare(&self, history: &History) -> Option<bool> {
        let mut unread = false;
        for tags in self.for_key(&history.key) {
            for entry in &history.entries {
                match has_tags(entry, tags) {
                    Some(true) => return Some(true),
                    Some(false) => {}
                    None => unread = true,
                }
            }
        }
        (!unread).then_some(false)
    }

    fn for_key(&self, key: &str) -> impl Iterator<Item = &Tags> {
        self.0.iter().filter(move |(glob, _)| glob.as_ref().is_none_or(|glob| glob.is_match(key))).map(|(_, tags)| tags)
    }
}

/// Glob libraries read `**` as `*` unless it is a whole path segment, so `logs/**.keep` would spare too little.
fn translate(glob: &str) -> String {
    let mut pattern = String::from("(?s)^");
    let mut chars = glob.chars().peekable();
    while let Some(char) = chars.next() {
        match char {
            '*' if chars.next_if_eq(&'*').is_some() => {
                while chars.next_if_eq(&'*').is_some() {}
                pattern.push_str(if chars.next_if_eq(&'/').is_some() { "(?:.*/)?" } else { ".*" });
            }
            '*' => pattern.push_str("[^/]*"),
            '?' => pattern.push_str("[^/]"),
            _ => {
                let literal = if char == '\\' { chars.next().unwrap_or(char) } else { char };
                pattern.push_str(&regex_lite::escape(literal.encode_utf8(&mut [0; 4])));
            }
        }
    }
    pattern + "$"
}
