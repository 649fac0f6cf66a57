//! Takes a set's selector, checks it as the schema does, and says whether a bucket matches.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use globset::{Glob, GlobSet};
use regex_lite::Regex;

use crate::api::policy::{BUCKET_PATTERN, MAX_TAG_VALUE_CHARS, MAX_TAGS};
use crate::api::policy_set::{BucketSelector, MAX_PATTERNS, NAME_PATTERN};
use crate::api::pool::ROUTE_BUCKET;
use crate::core::history::Tags;
use crate::store::{self, ErrorKind, Store};

static PATTERNS: LazyLock<[Regex; 2]> =
    LazyLock::new(|| [NAME_PATTERN, BUCKET_PATTERN].map(|it| Regex::new(it).expect("the schema's patterns are valid")));

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("spec.selector{field}: {problem}")]
pub struct InvalidSelector {
    field: &'static str,
    problem: String,
}

#[derive(Clone, Debug)]
pub struct Selector {
    names: Option<GlobSet>,
    excluded: GlobSet,
    left_out: BTreeSet<String>,
    tags: Option<Tags>,
}

fn require(holds: bool, field: &'static str, problem: impl Into<String>) -> Result<(), InvalidSelector> {
    if holds { Ok(()) } else { Err(InvalidSelector { field, problem: problem.into() }) }
}

fn globs(field: &'static str, patterns: &[String]) -> Result<GlobSet, InvalidSelector> {
    require(patterns.len() <= MAX_PATTERNS, field, format!("must have at most {MAX_PATTERNS} items"))?;
    for pattern in patterns {
        let problem = format!("{pattern:?} must be a bucket's name, in which the wildcards are * and ?");
        require(PATTERNS[0].is_match(pattern), field, problem)?;
    }
    let globs = patterns.iter().map(|pattern| Glob::new(pattern)).collect::<Result<Vec<_>, _>>();
    globs.and_then(GlobSet::new).map_err(|error| InvalidSelector { field, problem: error.to_string() })
}

impl Selector {
    pub fn new(BucketSelector { names, exclude_names, tags }: &BucketSelector) -> Result<Self, InvalidSelector> {
        require(names.is_some() || tags.is_some(), "", "set names or tags; for every bucket write names: [\"*\"]")?;
        require(names.as_ref().is_none_or(|names| !names.is_empty()), ".names", "must have at least 1 item")?;
        if let Some(tags) = tags {
            require((1..=MAX_TAGS).contains(&tags.len()), ".tags", format!("must have from 1 to {MAX_TAGS} tags"))?;
            let fit = tags.values().all(|value| value.chars().count() <= MAX_TAG_VALUE_CHARS);
            require(fit, ".tags", format!("a value must have at most {MAX_TAG_VALUE_CHARS} characters"))?;
        }
        let names = names.as_ref().map(|names| globs(".names", names)).transpose()?;
        Ok(Self {
            names,
            excluded: globs(".excludeNames", exclude_names)?,
            left_out: BTreeSet::new(),
            tags: tags.clone(),
        })
    }

    /// Whether a LifecyclePolicy can name such a bucket.
    pub fn is_bucket_name(name: &str) -> bool {
        PATTERNS[1].is_match(name)
    }

    pub fn leave_out(&mut self, bucket: &str) {
        self.left_out.insert(bucket.to_owned());
    }

    pub fn reads_tags(&self) -> bool {
        self.tags.is_some()
    }

    /// The buckets of routes are Sluice's own, and match nothing.
    pub fn matches_name(&self, bucket: &str) -> bool {
        self.names.as_ref().is_none_or(|names| names.is_match(bucket))
            && !self.excluded.is_match(bucket)
            && !self.left_out.contains(bucket)
            && !bucket.starts_with(ROUTE_BUCKET)
    }

    /// It asks the store only if the name matches and the selector has tags.
    pub async fn matches(&self, store: &dyn Store, bucket: &str) -> store::Result<bool> {
        let by_name = self.matches_name(bucket);
        let Some(wanted) = self.tags.as_ref().filter(|_| by_name) else { return Ok(by_name) };
        match store.bucket_tags(bucket).await {
            Ok(tags) => Ok(wanted.iter().all(|(key, value)| tags.get(key) == Some(value))),
            Err(error) if error.kind == ErrorKind::NoSuchBucket => Ok(false),
            Err(error) => Err(error),
        }
    }
}
