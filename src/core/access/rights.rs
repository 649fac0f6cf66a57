//! Takes the statements that MinIO applies to a caller, and gives what that caller may do in one bucket.
//!
//! What cannot be said exactly is left out of an Allow, widens a Deny, and is named as a gap.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::operation::{Level, OPERATIONS, Operation};
use super::pattern::{self, ALL};
use super::statement::{Statement, items, texts};

const PREFIX: &str = "s3:prefix";
const DELIMITER: &str = "s3:delimiter";
const TLS: &str = "aws:SecureTransport";
/// What MinIO, SeaweedFS and Ceph all test alike.
const OF_VISITORS: [&str; 4] = [TLS, "aws:SourceIp", "aws:Referer", "aws:UserAgent"];

/// SeaweedFS takes any other operator for one that holds.
const OPERATORS: [&str; 7] =
    ["StringEquals", "StringNotEquals", "StringLike", "StringNotLike", "Bool", "IpAddress", "NotIpAddress"];

/// Whether a test of a visitor's request means the same on every store.
pub fn is_portable(operator: &str, key: &str) -> bool {
    OPERATORS.contains(&operator) && (OF_VISITORS.contains(&key) || [PREFIX, DELIMITER].contains(&key))
}

/// By operator and key.
pub type Conditions = BTreeMap<String, BTreeMap<String, BTreeSet<String>>>;

/// Whose rights they are.
pub struct Caller<'a> {
    /// What `${aws:username}` stands for. A visitor with no key has none.
    pub user: Option<&'a str>,
    /// A request must be allowed by each set, and denied by none.
    pub statements: Vec<Vec<Statement<'a>>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    pub pattern: String,
    pub conditions: Conditions,
    pub origin: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Right {
    pub operation: &'static Operation,
    pub allowed: Vec<Scope>,
    pub denied: Vec<Scope>,
}

impl Right {
    /// Whether it holds for all of the bucket, with no condition and no exception.
    pub fn is_whole(&self) -> bool {
        self.denied.is_empty() && self.allowed.iter().any(|scope| scope.pattern == ALL && scope.conditions.is_empty())
    }
}

/// A statement that gives less on the target than it did.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gap {
    pub origin: String,
    pub why: String,
    /// It takes away some reading, writing, listing or deleting of objects.
    pub is_of_data: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rights {
    pub are_a_visitors: bool,
    pub each: Vec<Right>,
    pub gaps: BTreeSet<Gap>,
}

impl Rights {
    pub fn of(caller: &Caller<'_>, bucket: &str) -> Self {
        let mut reading = Reading { user: caller.user, bucket, gaps: BTreeSet::new() };
        let each = OPERATIONS.iter().map(|operation| reading.right(&caller.statements, operation)).collect();
        Self { are_a_visitors: caller.user.is_none(), each, gaps: reading.gaps }
    }

    /// The right to read objects, alone.
    pub fn to_read(caller: &Caller<'_>, bucket: &str) -> Right {
        Reading { user: caller.user, bucket, gaps: BTreeSet::new() }.right(&caller.statements, &OPERATIONS[0])
    }

    pub fn to(&self, name: &str) -> &Right {
        self.each.iter().find(|right| right.operation.name() == name).expect("it is in the table of operations")
    }

    /// Whether the caller may do nothing there, on MinIO itself.
    pub fn are_none(&self) -> bool {
        self.gaps.is_empty() && self.each.iter().all(|right| right.allowed.is_empty())
    }
}

struct Reading<'a> {
    user: Option<&'a str>,
    bucket: &'a str,
    gaps: BTreeSet<Gap>,
}

impl Reading<'_> {
    fn right(&mut self, sets: &[Vec<Statement<'_>>], operation: &'static Operation) -> Right {
        let (mut allowed, mut denied, level) = (None::<Vec<Scope>>, Vec::new(), operation.level);
        for set in sets {
            for permission in operation.needs {
                let own = self.scopes(set, permission, level, true);
                allowed = Some(match allowed {
                    Some(others) => self.common(&others, &own),
                    None => own,
                });
            }
        }
        let mut allowed = allowed.unwrap_or_default();
        for set in sets.iter().filter(|_| !allowed.is_empty()) {
            for permission in operation.needs.iter().chain(&operation.also_denied_by) {
                denied.extend(self.scopes(set, permission, level, false));
            }
        }
        let hides =
            |deny: &Scope, scope: &Scope| deny.conditions.is_empty() && pattern::covers(&deny.pattern, &scope.pattern);
        allowed.retain(|scope| !denied.iter().any(|deny| hides(deny, scope)));
        denied.retain(|deny| allowed.iter().any(|scope| pattern::may_overlap(&deny.pattern, &scope.pattern)));
        Right { operation, allowed, denied }
    }

    fn scopes(&mut self, set: &[Statement<'_>], permission: &str, level: Level, allows: bool) -> Vec<Scope> {
        let mut scopes = Vec::new();
        for statement in set.iter().filter(|statement| statement.allows() == allows && statement.names(permission)) {
            let read =
                self.patterns(statement, level).and_then(|patterns| self.under_conditions(statement, level, patterns));
            let (patterns, conditions) = read.unwrap_or_else(|why| {
                let effect = if allows { "so it is left out" } else { "so it denies without that" };
                self.note(&statement.origin, format!("{why}, {effect}"));
                let widest = || self.patterns(statement, level).unwrap_or_else(|_| [ALL.to_owned()].into());
                (if allows { BTreeSet::new() } else { widest() }, Conditions::new())
            });
            let scope = |pattern| Scope { pattern, conditions: conditions.clone(), origin: statement.origin.clone() };
            scopes.extend(patterns.into_iter().map(scope));
        }
        scopes
    }

    /// What both allow.
    fn common(&mut self, ones: &[Scope], others: &[Scope]) -> Vec<Scope> {
        let mut common = Vec::new();
        for one in ones {
            for other in others.iter().filter(|other| pattern::may_overlap(&one.pattern, &other.pattern)) {
                let narrower = [(one, other), (other, one)]
                    .into_iter()
                    .find(|(wide, it)| pattern::covers(&wide.pattern, &it.pattern));
                let conditions = [(one, other), (other, one)]
                    .into_iter()
                    .find(|(plain, it)| plain.conditions.is_empty() || plain.conditions == it.conditions);
                match narrower.zip(conditions) {
                    Some(((_, scope), (_, tested))) => {
                        common.push(Scope { conditions: tested.conditions.clone(), ..scope.clone() })
                    }
                    None => self.note(
                        &other.origin,
                        format!("what it shares with {} is no one pattern, so it is left out", one.origin),
                    ),
                }
            }
        }
        common
    }

    fn note(&mut self, origin: &str, why: String) {
        self.gaps.insert(Gap { origin: origin.to_owned(), why, is_of_data: true });
    }

    /// MinIO knows a request's own values by variables too. Only the user's name is the same for all requests.
    fn filled_in(&self, text: &str) -> String {
        let fill = |text: String, variable| self.user.map_or(text.clone(), |user| text.replace(variable, user));
        ["${aws:username}", "${aws:userid}"].into_iter().fold(text.to_owned(), fill)
    }

    /// The patterns that a statement's resources come to in this bucket.
    fn patterns(&self, statement: &Statement<'_>, level: Level) -> Result<BTreeSet<String>, String> {
        let folder = format!("{}/", self.bucket);
        let within = |field| {
            let mut found = BTreeSet::new();
            for resource in statement.resources(field).map(|resource| self.filled_in(resource)) {
                if let Some((start, _)) = resource.split_once("${") {
                    if !pattern::rests(&format!("{start}*"), &folder).is_empty() {
                        return Err(format!("the target cannot fill in {resource:?}"));
                    }
                } else if level == Level::Object {
                    let rests = pattern::rests(&resource, &folder).into_iter().filter(|rest| !rest.is_empty());
                    found.extend(rests.map(|rest| if pattern::covers(rest, ALL) { ALL } else { rest }.to_owned()));
                } else if resource == self.bucket || pattern::matches(&resource, &folder) {
                    found.insert(ALL.to_owned());
                }
            }
            Ok(found)
        };
        let named = match statement.resources("Resource").next() {
            Some(_) => within("Resource")?,
            None => [ALL.to_owned()].into(),
        };
        match within("NotResource")? {
            spared if spared.is_empty() || named.is_empty() => Ok(named),
            spared if spared.contains(ALL) => Ok(BTreeSet::new()),
            _ => Err("its NotResource names a part of the bucket".into()),
        }
    }

    /// Turns a test of the prefix into patterns, and keeps the conditions that the target tests as MinIO does.
    fn under_conditions(
        &self,
        statement: &Statement<'_>,
        level: Level,
        mut patterns: BTreeSet<String>,
    ) -> Result<(BTreeSet<String>, Conditions), String> {
        let (mut conditions, mut has_prefix) = (Conditions::new(), false);
        for (operator, key, values) in statement.conditions().filter(|_| !patterns.is_empty()).collect::<Vec<_>>() {
            let is_of_listing = matches!(key, PREFIX | DELIMITER) && matches!(operator, "StringEquals" | "StringLike");
            let is_kept = match self.user {
                None => OF_VISITORS.contains(&key),
                // A key that writes also has rights that no policy gives it, which only a Deny takes away.
                Some(_) => key == TLS && !statement.allows(),
            };
            if is_of_listing && level != Level::Listing {
                return Ok(Default::default());
            } else if is_of_listing && key == PREFIX && !std::mem::replace(&mut has_prefix, true) {
                patterns = texts(values).map(|prefix| self.filled_in(prefix)).collect();
                if patterns
                    .iter()
                    .any(|it| it.contains("${") || (operator == "StringEquals" && !pattern::is_literal(it)))
                {
                    return Err(format!("the target cannot test {key} for these values"));
                }
            } else if (is_kept && is_portable(operator, key)) || (is_of_listing && key == DELIMITER) {
                let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                let tests = conditions.entry(operator.to_owned()).or_default();
                tests.insert(key.to_owned(), items(values).iter().map(text).collect());
            } else {
                return Err(format!("its test of {key} is not carried"));
            }
        }
        Ok((patterns, conditions))
    }
}
