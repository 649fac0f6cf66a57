//! Rewrites a bucket policy so that it grants the same on the target, under that bucket's name and in that store's form.

use serde_json::{Value, json};

use super::grants::{GUARD_SID, Grant, KEY_SID, Place, only_visitors};
use super::operation::SEAWEEDFS_ONLY;
use super::rights::{Caller, Rights, is_portable};
use super::statement::{ARN, Statement, is_everyone, items, texts};
use crate::api::Flavor;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BucketPolicy {
    /// All but those for keys.
    pub statements: Vec<Value>,
    /// The statements that a move has written for the access keys that it copied.
    pub for_keys: Vec<Value>,
}

pub struct Translation {
    pub statements: Vec<Value>,
    /// Why they would not give the same access.
    pub caveat: Option<String>,
}

impl BucketPolicy {
    /// `None` unless it is JSON.
    pub fn parse(document: &str) -> Option<Self> {
        let policy: Value = serde_json::from_str(document).ok()?;
        let is_for_keys = |statement: &Value| statement["Sid"].as_str().is_some_and(|id| id.starts_with(KEY_SID));
        let (for_keys, statements) = items(&policy["Statement"]).iter().cloned().partition(is_for_keys);
        Some(Self { statements, for_keys })
    }

    /// `None` if it has no statement, which no store takes.
    pub fn document(&self) -> Option<String> {
        let statements: Vec<_> = self.statements.iter().chain(&self.for_keys).collect();
        (!statements.is_empty()).then(|| json!({"Version": "2012-10-17", "Statement": statements}).to_string())
    }
}

/// `from` is the source's flavor and the bucket's name there.
pub fn translate(statements: &[Value], from: (Flavor, &str), to: Place<'_>) -> Translation {
    if from.0 == Flavor::MinIO && matches!(to.store, Flavor::SeaweedFS | Flavor::Ceph) {
        return for_visitors(statements, from.1, to);
    }
    let (mut translated, mut caveat) = (Vec::new(), None);
    for mut statement in renamed(statements, from.1, to.bucket).into_iter().filter(Value::is_object) {
        if from.0 == to.store {
            translated.push(statement);
            continue;
        }
        if statement["Sid"] == GUARD_SID {
            continue;
        }
        let binds_visitors = from.0 == Flavor::MinIO || take_visitors_condition(&mut statement, from.0);
        if let Some(why) = hazard(&statement, from.0, to.store, binds_visitors) {
            return Translation { statements: Vec::new(), caveat: Some(format!("it is left out, since {why}")) };
        }
        let tests = only_visitors(to.store);
        if binds_visitors {
            for (operator, key, values) in
                tests.iter().flat_map(|(it, tests)| tests.iter().map(move |(key, values)| (it, key, values)))
            {
                statement["Condition"][operator][key] = json!(values);
            }
        }
        let will_bind_visitors = to.store == Flavor::MinIO || (binds_visitors && !tests.is_empty());
        if statement["Effect"] == "Deny" && binds_visitors != will_bind_visitors {
            caveat = Some("its Deny binds only anonymous requests on MinIO, and all requests on the other store");
        }
        if from.0 == Flavor::SeaweedFS {
            translated.extend(from_seaweedfs(statement, to.bucket));
            continue;
        }
        if to.store == Flavor::SeaweedFS {
            caveat = to_seaweedfs_form(&mut statement).or(caveat);
        }
        translated.push(statement);
    }
    Translation { statements: translated, caveat: caveat.map(str::to_owned) }
}

/// Why the statement could let in more on the other store, or lock the move itself out.
fn hazard(statement: &Value, from: Flavor, to: Flavor, binds_visitors: bool) -> Option<&'static str> {
    let policy = json!({"Statement": statement});
    let tests: Vec<_> = Statement::all_in(&policy, "").iter().flat_map(Statement::conditions).collect();
    if !tests.iter().all(|(operator, key, _)| is_portable(operator, key)) {
        Some("it has a condition that stores test differently")
    } else if statement["Effect"] == "Deny" && !tests.is_empty() && !binds_visitors && to != Flavor::MinIO {
        Some("its Deny could refuse the move's own requests")
    } else if from == Flavor::SeaweedFS && !binds_visitors && lets_anyone_write(statement) {
        Some("SeaweedFS may have let only signed requests write, and the target would let anyone")
    } else {
        None
    }
}

/// MinIO asks a bucket policy only about requests with no key.
fn for_visitors(statements: &[Value], bucket: &str, to: Place<'_>) -> Translation {
    let policy = json!({"Statement": statements});
    let mut statements = Statement::all_in(&policy, "the policy");
    statements.retain(Statement::is_for_everyone);
    let visitor = Caller { user: None, statements: vec![statements] };
    let readable = [(to.bucket.to_owned(), Rights::to_read(&visitor, bucket))];
    let grant = Grant::of(to, &Rights::of(&visitor, bucket), readable.into_iter());
    let gaps: Vec<_> = grant.gaps.iter().map(|gap| format!("in {}, {}", gap.origin, gap.why)).collect();
    Translation { statements: grant.for_visitors(to.store), caveat: (!gaps.is_empty()).then(|| gaps.join("; ")) }
}

/// Returns whether the statement had it.
fn take_visitors_condition(statement: &mut Value, store: Flavor) -> bool {
    let Some((operator, tests)) = only_visitors(store).pop_first() else { return false };
    let is_there = |(key, values): (&String, &std::collections::BTreeSet<String>)| {
        texts(&statement["Condition"][&operator][key]).eq(values)
    };
    if !tests.iter().all(is_there) {
        return false;
    }
    without(&mut statement["Condition"][&operator], |key, _| tests.contains_key(key));
    without(&mut statement["Condition"], |_, tests| *tests == json!({}));
    without(statement, |_, field| *field == json!({}));
    true
}

fn without(value: &mut Value, goes: impl Fn(&str, &Value) -> bool) {
    value.as_object_mut().into_iter().for_each(|fields| fields.retain(|name, field| !goes(name, field)));
}

/// SeaweedFS has actions of its own, and names a listing's prefix as a resource.
fn from_seaweedfs(mut statement: Value, bucket: &str) -> Vec<Value> {
    to_standard_form(&mut statement);
    let (arn, is_listing) =
        (format!("{ARN}{bucket}"), |action: &&str| matches!(*action, "s3:ListBucket" | "s3:ListBucketVersions"));
    let is_known = |action: &&str| !SEAWEEDFS_ONLY.contains(&action.trim_start_matches("s3:"));
    let resources: Vec<_> = texts(&statement["Resource"]).collect();
    let prefixes: Option<Vec<_>> = resources.iter().map(|it| it.strip_prefix(&arn)?.strip_prefix('/')).collect();
    let prefixes = prefixes.filter(|prefixes| !prefixes.is_empty());
    let (listings, others): (Vec<_>, Vec<_>) =
        texts(&statement["Action"]).filter(is_known).partition(|action| prefixes.is_some() && is_listing(action));
    let (mut plain, mut listing) = (statement.clone(), statement.clone());
    (plain["Action"], listing["Action"], listing["Resource"]) = (json!(others), json!(listings), json!(arn));
    listing["Condition"]["StringLike"]["s3:prefix"] = json!(prefixes);
    without(&mut listing, |name, _| name == "Sid");
    [plain, listing].into_iter().filter(|statement| statement["Action"] != json!([])).collect()
}

/// Whether it allows anything to everyone.
pub fn is_public(statement: &Value) -> bool {
    statement["Effect"] == "Allow" && (is_everyone(&statement["Principal"]) || statement.get("NotPrincipal").is_some())
}

/// Whether it allows everyone more than to get and to list.
pub fn lets_anyone_write(statement: &Value) -> bool {
    is_public(statement)
        && !texts(&statement["Action"]).all(|name| name.starts_with("s3:Get") || name.starts_with("s3:List"))
}

/// Whether they say the same, in whatever form and order a store gives them back.
pub fn same(one: &[Value], other: &[Value]) -> bool {
    let read = |statements: &[Value]| {
        let said = statements.iter().cloned().map(|mut statement| {
            without(&mut statement, |name, _| name == "Sid");
            to_standard_form(&mut statement);
            statement
        });
        canonical(&said.collect())
    };
    read(one) == read(other)
}

/// A text in which order does not show, nor whether a single item is in a list.
fn canonical(value: &Value) -> String {
    let mut parts: Vec<_> = match value {
        Value::Array(items) => items.iter().map(canonical).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(name, field)| format!("{name:?}:({})", canonical(field))).collect()
        }
        plain => return plain.to_string(),
    };
    parts.sort();
    parts.dedup();
    if value.is_object() { format!("{{{}}}", parts.join(",")) } else { parts.join(",") }
}

/// SeaweedFS has bare principals, and takes bare bucket names as resources.
fn to_standard_form(statement: &mut Value) {
    if let Some(principal) = statement.get_mut("Principal").filter(|principal| !principal.is_object()) {
        *principal = json!({ "AWS": principal.take() });
    }
    resources_to_arns(statement);
}

fn resources_to_arns(statement: &mut Value) {
    let as_arn =
        |text: &str| if text.starts_with("arn:") || text == "*" { text.to_owned() } else { format!("{ARN}{text}") };
    for field in ["Resource", "NotResource"] {
        if let Some(resources) = statement.get_mut(field) {
            *resources = texts(resources).map(as_arn).collect();
        }
    }
}

/// Another store's principals mean nothing to SeaweedFS, but for "everyone". They stay in a form that it refuses.
fn to_seaweedfs_form(statement: &mut Value) -> Option<&'static str> {
    if statement.get("NotAction").is_some() {
        return Some("SeaweedFS has no NotAction");
    }
    if !is_everyone(&statement["Principal"]) {
        return Some("it names principals that SeaweedFS does not know");
    }
    statement["Principal"] = json!("*");
    None
}

/// The statements, about the bucket `to` in place of `from`.
pub fn renamed(statements: &[Value], from: &str, to: &str) -> Vec<Value> {
    let rename = |mut statement: Value| {
        resources_to_arns(&mut statement);
        rename_buckets(&mut statement, &|name| (name == from).then_some(to));
        statement
    };
    statements.iter().cloned().map(rename).collect()
}

/// Points every ARN of a bucket, or of its objects, at the bucket's new name.
pub fn rename_buckets<'n>(policy: &mut Value, new_name: &dyn Fn(&str) -> Option<&'n str>) {
    match policy {
        Value::Array(items) => items.iter_mut().for_each(|item| rename_buckets(item, new_name)),
        Value::Object(fields) => fields.values_mut().for_each(|field| rename_buckets(field, new_name)),
        Value::String(text) => {
            if let Some((service, resource)) = text.split_once(":s3:::") {
                let (bucket, rest) = resource.split_at(resource.find('/').unwrap_or(resource.len()));
                *text = format!("{service}:s3:::{}{rest}", new_name(bucket).unwrap_or(bucket));
            }
        }
        _ => {}
    }
}
