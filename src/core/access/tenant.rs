//! A store's users, service accounts, groups and policies, and the statements that MinIO applies to each access key.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::rights::Caller;
use super::statement::Statement;

/// The parent of a service account of the root user's, whose name differs from store to store.
pub const ROOT: &str = "";

/// In an order in which they can be created.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    Policy,
    User,
    Group,
    ServiceAccount,
}

/// A user's and a service account's name is its access key.
pub type Name = (Kind, String);

#[derive(Clone, Default, PartialEq, Eq, Serialize)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Secret")
    }
}

/// A field that its kind lacks is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Identity {
    pub secret: Secret,
    pub is_disabled: bool,
    pub expiry: Option<Timestamp>,
    pub parent: Option<String>,
    /// A service account's name and description.
    pub label: [String; 2],
    pub policies: BTreeSet<String>,
    pub members: BTreeSet<String>,
    /// A policy's, or the one that narrows a service account. It has been through `tidied`.
    pub document: Option<Value>,
}

#[derive(Clone, Debug, Default)]
pub struct Tenant {
    pub identities: BTreeMap<Name, Identity>,
    /// It was read with the root user's keys, or those of one of its service accounts.
    pub knows_root: bool,
    /// It has users from LDAP or OpenID, who have no keys of their own.
    pub has_federated_users: bool,
    /// On SeaweedFS, each access key's own actions.
    pub coarse: BTreeMap<String, BTreeSet<String>>,
}

/// Sorts what a store gives in any order. Statements keep theirs, by which a person finds them.
pub fn tidied(mut value: Value) -> Value {
    fn sort(value: &mut Value) {
        match value {
            Value::Array(items) if items.iter().all(Value::is_object) => items.iter_mut().for_each(sort),
            Value::Array(items) => items.sort_by_key(Value::to_string),
            Value::Object(fields) => fields.values_mut().for_each(sort),
            _ => {}
        }
    }
    sort(&mut value);
    value.sort_all_objects();
    value
}

/// The name of the user that holds an access key on SeaweedFS or Ceph.
pub fn user_for(key: &str) -> String {
    let is_plain = |letter: &char| letter.is_ascii_alphanumeric() || "_-".contains(*letter);
    match key.chars().filter(is_plain).collect::<String>() {
        plain if plain == key => format!("minio-{key}"),
        plain => format!("minio.{plain}.{}", hex::encode(&Sha256::digest(key)[..8])),
    }
}

impl Tenant {
    pub fn get(&self, kind: Kind, name: &str) -> Option<&Identity> {
        self.identities.get(&(kind, name.to_owned()))
    }

    pub fn keys(&self) -> impl Iterator<Item = (&Name, &Identity)> {
        self.identities.iter().filter(|((kind, _), _)| matches!(kind, Kind::User | Kind::ServiceAccount))
    }

    fn groups_of<'a>(&'a self, user: &'a str) -> impl Iterator<Item = (&'a Name, &'a Identity)> {
        self.identities.iter().filter(move |(_, group)| group.members.contains(user))
    }

    /// The user whose rights a key has.
    pub fn owner<'a>(&'a self, name: &'a Name) -> &'a str {
        self.identities.get(name).and_then(|key| key.parent.as_deref()).unwrap_or(&name.1)
    }

    /// Whether the key belongs to a user from LDAP or OpenID, or to a root user that cannot be told from one.
    pub fn is_orphan(&self, name: &Name) -> bool {
        self.owner(name) != ROOT && self.get(Kind::User, self.owner(name)).is_none()
    }

    /// Whether it and its user are enabled, and it has not expired.
    pub fn works(&self, name: &Name, now: Timestamp) -> bool {
        let identities = self.identities.get(name).into_iter().chain(self.get(Kind::User, self.owner(name)));
        identities.into_iter().all(|it| !it.is_disabled && it.expiry.is_none_or(|expiry| expiry > now))
    }

    /// A disabled group takes every right from its members, and not only its own.
    pub fn disabled_group_of<'a>(&'a self, name: &'a Name) -> Option<&'a str> {
        self.groups_of(self.owner(name)).find(|(_, group)| group.is_disabled).map(|((_, name), _)| name.as_str())
    }

    /// The user, groups and policies that a key's rights come from.
    pub fn sources_of(&self, name: &Name) -> BTreeSet<Name> {
        let user = (Kind::User, self.owner(name).to_owned());
        let holders: Vec<_> = self.identities.get_key_value(&user).into_iter().chain(self.groups_of(&user.1)).collect();
        let policies = holders.iter().flat_map(|(_, holder)| &holder.policies).map(|it| (Kind::Policy, it.clone()));
        policies.chain(holders.iter().map(|(name, _)| (*name).clone())).collect()
    }

    pub fn caller<'a>(&'a self, name: &'a Name) -> Caller<'a> {
        static EVERYTHING: std::sync::LazyLock<Value> =
            std::sync::LazyLock::new(|| json!({"Statement": {"Effect": "Allow", "Action": ["s3:*", "admin:*"]}}));
        let of_policy = |(_, policy): Name| {
            let document = self.get(Kind::Policy, &policy)?.document.as_ref()?;
            Some(Statement::all_in(document, &format!("policy {policy:?}")))
        };
        let inherited = match self.owner(name) {
            ROOT => Statement::all_in(&EVERYTHING, "the root user's rights"),
            _ if self.disabled_group_of(name).is_some() => Vec::new(),
            _ => self
                .sources_of(name)
                .into_iter()
                .filter(|it| it.0 == Kind::Policy)
                .filter_map(of_policy)
                .flatten()
                .collect(),
        };
        let own = self.identities.get(name).and_then(|key| key.document.as_ref());
        let own = own.map(|document| Statement::all_in(document, "its own policy"));
        // The root user's name is not known here, and no pattern that needs it is filled in with another.
        let user = Some(self.owner(name)).map(|user| if user == ROOT { "${aws:root}" } else { user });
        Caller { user, statements: [inherited].into_iter().chain(own).collect() }
    }
}

impl Caller<'_> {
    /// Where each statement is that lets it administer the server.
    pub fn administration(&self) -> Vec<&str> {
        let of_set = |set: usize| self.statements[set].iter().filter(|it| it.allows() && it.administers());
        let is_in_all = (0..self.statements.len()).all(|set| of_set(set).next().is_some());
        of_set(0).filter(|_| is_in_all).map(|statement| statement.origin.as_str()).collect()
    }
}
