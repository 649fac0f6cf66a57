//! One statement of a policy, as MinIO reads it.

use serde_json::Value;

use super::pattern;

pub const ARN: &str = "arn:aws:s3:::";

#[derive(Clone, Debug)]
pub struct Statement<'a> {
    /// Where a person finds it.
    pub origin: String,
    fields: &'a Value,
}

/// The items of a list, or the one that stands in its place.
pub fn items(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        single => std::slice::from_ref(single),
    }
}

pub fn texts(value: &Value) -> impl Iterator<Item = &str> {
    items(value).iter().filter_map(Value::as_str)
}

pub fn is_everyone(principal: &Value) -> bool {
    texts(principal.get("AWS").unwrap_or(principal)).any(|name| name == pattern::ALL)
}

impl<'a> Statement<'a> {
    /// `policy` is what to call the document.
    pub fn all_in(document: &'a Value, policy: &str) -> Vec<Self> {
        let one = |(index, fields): (usize, &'a Value)| {
            let origin = match fields["Sid"].as_str().filter(|id| !id.is_empty()) {
                Some(id) => format!("statement {id:?} of {policy}"),
                None => format!("statement {} of {policy}", index + 1),
            };
            Self { origin, fields }
        };
        items(&document["Statement"]).iter().enumerate().map(one).collect()
    }

    /// Any other effect counts as a denial.
    pub fn allows(&self) -> bool {
        self.fields["Effect"] == "Allow"
    }

    pub fn is_for_everyone(&self) -> bool {
        is_everyone(&self.fields["Principal"])
    }

    /// `permission` has no `s3:`.
    pub fn names(&self, permission: &str) -> bool {
        let action = format!("s3:{permission}");
        let is_it =
            |name: &str| pattern::matches(name, &action) || (permission, name) == ("GetObject", "s3:GetObjectVersion");
        let mut named = texts(&self.fields["Action"]).peekable();
        (named.peek().is_none() || named.any(is_it)) && !texts(&self.fields["NotAction"]).any(is_it)
    }

    /// Whether it is about the server and not about buckets.
    pub fn administers(&self) -> bool {
        texts(&self.fields["Action"]).any(|name| ["admin:", "kms:", "sts:"].iter().any(|it| name.starts_with(it)))
    }

    /// The patterns in `Resource` or `NotResource`, without the ARN's start.
    pub fn resources(&self, field: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        texts(&self.fields[field]).map(|arn| arn.strip_prefix(ARN).unwrap_or(arn))
    }

    /// Each operator, key and values.
    pub fn conditions(&self) -> impl Iterator<Item = (&'a str, &'a str, &'a Value)> + use<'a> {
        let fields = |value: &'a Value| value.as_object().into_iter().flatten();
        fields(&self.fields["Condition"]).flat_map(move |(operator, tests)| {
            fields(tests).map(move |(key, values)| (operator.as_str(), key.as_str(), values))
        })
    }
}
