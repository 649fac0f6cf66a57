//! Rewrites a bucket policy so that it grants the same on the target, under that bucket's name and in that store's form.

use serde_json::{Map, Value, json};

use crate::api::Flavor;

const ARN: &str = "arn:aws:s3:::";

pub struct Translation {
    pub document: String,
    /// Why it would not give the same access.
    pub caveat: Option<&'static str>,
}

/// `from` and `to` are each a store's flavor and the bucket's name there.
pub fn translate(document: &str, from: (Flavor, &str), to: (Flavor, &str)) -> Translation {
    let Ok(mut policy) = serde_json::from_str::<Value>(document) else {
        return Translation { document: document.to_owned(), caveat: Some("it is not JSON") };
    };
    let mut caveat = None;
    for statement in statements(&mut policy) {
        if (from.0 == Flavor::MinIO) != (to.0 == Flavor::MinIO) && statement.get("Effect") == Some(&json!("Deny")) {
            caveat = Some("its Deny binds only anonymous requests on MinIO, and all requests on the other store");
        }
        if from.0 == Flavor::SeaweedFS {
            to_standard_form(statement);
        }
        if to.0 == Flavor::SeaweedFS {
            caveat = to_seaweedfs_form(statement, from.0 == Flavor::SeaweedFS).or(caveat);
        }
    }
    rename_bucket(&mut policy, from.1, to.1);
    Translation { document: policy.to_string(), caveat }
}

/// Whether it allows everyone more than to get and to list.
pub fn lets_anyone_write(document: &str) -> bool {
    let mut policy = serde_json::from_str(document).unwrap_or_default();
    let reads =
        |action: &Value| action.as_str().is_some_and(|name| name.starts_with("s3:Get") || name.starts_with("s3:List"));
    statements(&mut policy).any(|statement| {
        statement.get("Effect") == Some(&json!("Allow"))
            && statement.get("Principal").is_some_and(is_everyone)
            && statement.get_mut("Action").is_some_and(|actions| !items(actions).iter().all(reads))
    })
}

fn is_everyone(principal: &Value) -> bool {
    [json!("*"), json!({"AWS": "*"}), json!({"AWS": ["*"]})].contains(principal)
}

/// Whether two policies say the same, in whatever form and order a store gives them back.
pub fn same(one: &str, other: &str) -> bool {
    let read = |document| {
        let mut policy: Value = serde_json::from_str(document).ok()?;
        let said = statements(&mut policy).map(|statement| {
            statement.remove("Sid");
            to_standard_form(statement);
            Value::Object(statement.clone())
        });
        Some(canonical(&said.collect()))
    };
    read(one).is_some_and(|one| read(other) == Some(one))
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

/// The items of a list, or the one that stands in its place.
fn items(value: &mut Value) -> &mut [Value] {
    match value {
        Value::Array(items) => items,
        single => std::slice::from_mut(single),
    }
}

fn statements(policy: &mut Value) -> impl Iterator<Item = &mut Map<String, Value>> {
    policy.get_mut("Statement").into_iter().flat_map(items).filter_map(Value::as_object_mut)
}

/// SeaweedFS has bare principals, and takes bare bucket names as resources.
fn to_standard_form(statement: &mut Map<String, Value>) {
    if let Some(principal) = statement.get_mut("Principal").filter(|principal| !principal.is_object()) {
        *principal = json!({ "AWS": principal.take() });
    }
    let resources = statement.iter_mut().filter(|(name, _)| name.ends_with("Resource"));
    for resource in resources.flat_map(|(_, resources)| items(resources)) {
        if let Some(bare) = resource.as_str().filter(|text| !text.starts_with("arn:") && *text != "*") {
            *resource = format!("{ARN}{bare}").into();
        }
    }
}

/// Another store's principals mean nothing to SeaweedFS, but for "everyone". They stay in a form that it refuses.
fn to_seaweedfs_form(statement: &mut Map<String, Value>, is_its_own: bool) -> Option<&'static str> {
    if statement.contains_key("NotAction") {
        return Some("SeaweedFS has no NotAction");
    }
    match statement.get_mut("Principal") {
        Some(principal) if is_everyone(principal) => *principal = json!("*"),
        Some(Value::Object(kinds)) if is_its_own => {
            let names = kinds.remove("AWS").unwrap_or_default();
            statement.insert("Principal".into(), names);
        }
        _ => return Some("it names principals that SeaweedFS does not know"),
    }
    None
}

/// Points every ARN of the bucket `from`, or of its objects, at the bucket `to`.
fn rename_bucket(policy: &mut Value, from: &str, to: &str) {
    match policy {
        Value::Array(items) => items.iter_mut().for_each(|item| rename_bucket(item, from, to)),
        Value::Object(fields) => fields.values_mut().for_each(|field| rename_bucket(field, from, to)),
        Value::String(text) => {
            if let Some((service, resource)) = text.split_once(":s3:::")
                && let Some(rest) = resource.strip_prefix(from).filter(|rest| rest.is_empty() || rest.starts_with('/'))
            {
                *text = format!("{service}:s3:::{to}{rest}");
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Flavor::{Aws, MinIO, SeaweedFS};

    fn policy(effect: &str, principal: Value, resource: Value) -> String {
        json!({"Statement": [{"Effect": effect, "Principal": principal, "Resource": resource}]}).to_string()
    }

    #[test]
    fn a_policy_follows_its_bucket_to_the_new_name_and_no_other_bucket_does() {
        let naming = |name: &str| {
            policy(
                "Allow",
                json!("*"),
                json!([format!("{ARN}{name}"), format!("{ARN}{name}/a/*"), "arn:aws:s3:::ab/*"]),
            )
        };
        assert_eq!(translate(&naming("a"), (MinIO, "a"), (MinIO, "z")).document, naming("z"));
    }

    #[test]
    fn everyone_is_written_as_each_store_takes_it() {
        let (bare, standard) = (json!("*"), json!({"AWS": ["*"]}));
        let there = translate(&policy("Allow", standard, json!("arn:aws:s3:::a/*")), (MinIO, "a"), (SeaweedFS, "z"));
        assert_eq!((there.document, there.caveat), (policy("Allow", bare.clone(), json!("arn:aws:s3:::z/*")), None));
        let back = translate(&policy("Allow", bare, json!("z/*")), (SeaweedFS, "z"), (MinIO, "a"));
        assert_eq!(back.document, policy("Allow", json!({"AWS": "*"}), json!("arn:aws:s3:::a/*")));
    }

    #[test]
    fn what_would_give_other_access_has_a_caveat() {
        let caveat = |effect, principal, from, to| {
            translate(&policy(effect, principal, json!("arn:aws:s3:::a")), (from, "a"), (to, "a")).caveat.is_some()
        };
        assert!(caveat("Allow", json!({"AWS": "arn:aws:iam::1:user/ann"}), Aws, SeaweedFS));
        assert!(!caveat("Allow", json!(["ann"]), SeaweedFS, SeaweedFS));
        assert!(caveat("Deny", json!("*"), SeaweedFS, MinIO));
        assert!(!caveat("Deny", json!("*"), Aws, SeaweedFS));
    }

    #[test]
    fn form_and_order_make_no_difference_and_meaning_does() {
        let one = policy("Allow", json!("*"), json!(["a", "a/*"]));
        assert!(same(&one, &policy("Allow", json!({"AWS": ["*"]}), json!(["arn:aws:s3:::a/*", "arn:aws:s3:::a"]))));
        assert!(!same(&one, &policy("Deny", json!("*"), json!(["a", "a/*"]))));
        assert!(!same(&one, &policy("Allow", json!("*"), json!("a/*"))));
    }
}
