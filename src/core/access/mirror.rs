//! Takes a MinIO's identities and what the target has, and gives the identities that the target should have.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::bucket_policy::rename_buckets;
use super::rights::Rights;
use super::tenant::{Identity, Kind, Name, ROOT, Secret, Tenant, tidied};

/// Why a key is not given to the target.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Withheld {
    Orphan(String),
    NoRoot,
    /// The target has this one already, and it is another.
    Taken(Name),
    /// It would get rights on this bucket of the target's that it never had.
    Reaches(String),
}

#[derive(Debug, Default)]
pub struct Mirror {
    pub wanted: BTreeMap<Name, Identity>,
    pub withheld: BTreeMap<String, Withheld>,
    /// What a key that is in use rests on, while it would reach too far. It stays as the target has it.
    pub frozen: BTreeSet<Name>,
    /// Those keys, each with such a bucket.
    pub reaching: BTreeMap<String, String>,
    /// The keys whose rights do not follow a bucket to its new name, each with that bucket.
    pub left_behind: BTreeSet<(String, String)>,
}

pub struct Terms<'a> {
    /// The target's name for each bucket that is moved, or has been.
    pub buckets: &'a BTreeMap<String, String>,
    /// The target's other buckets, unless a person lets rights reach them.
    pub others: Option<&'a [String]>,
    /// What the target has of its own.
    pub foreign: &'a BTreeMap<Name, Identity>,
    /// What moves have made there.
    pub made: &'a BTreeSet<Name>,
    pub target_knows_root: bool,
    pub now: Timestamp,
}

/// For a store with no groups or policies: each access key is a user with no rights.
pub fn as_users(source: &Tenant, terms: &Terms<'_>) -> Mirror {
    let mut mirror = Mirror::default();
    for (name, key) in source.keys() {
        let user =
            Identity { secret: key.secret.clone(), is_disabled: !source.works(name, terms.now), ..Identity::default() };
        let own_name = (Kind::User, name.1.clone());
        if source.is_orphan(name) {
            mirror.withheld.insert(name.1.clone(), Withheld::Orphan(source.owner(name).to_owned()));
        } else if terms.foreign.get(&own_name).is_some_and(|theirs| *theirs != user) {
            mirror.withheld.insert(name.1.clone(), Withheld::Taken(own_name));
        } else {
            mirror.wanted.insert(own_name, user);
        }
    }
    mirror
}

/// For another MinIO: all as it is, with buckets under their new names.
pub fn as_they_are(source: &Tenant, terms: &Terms<'_>) -> Mirror {
    let (mut renamed, mut mirror) = (source.clone(), Mirror::default());
    for document in renamed.identities.values_mut().filter_map(|identity| identity.document.as_mut()) {
        rename_buckets(document, &|name| terms.buckets.get(name).map(String::as_str));
        *document = tidied(document.take());
    }
    let is_taken =
        |name: &Name| terms.foreign.get(name).is_some_and(|theirs| renamed.identities.get(name) != Some(theirs));
    for (name, _) in source.keys() {
        let (before, after) = (source.caller(name), renamed.caller(name));
        let mut gained = terms.others.into_iter().flatten().find(|other| !Rights::of(&after, other).are_none());
        for (from, to) in terms.buckets.iter().filter(|(from, to)| from != to) {
            let (had, has) = (Rights::of(&before, from), Rights::of(&after, to));
            if had != has && has.are_none() {
                mirror.left_behind.insert((name.1.clone(), from.clone()));
            } else if had != has && terms.others.is_some() {
                gained = gained.or(Some(to));
            }
        }
        if let Some(bucket) = gained.take_if(|_| terms.made.contains(name)) {
            mirror.frozen.extend(source.sources_of(name).into_iter().chain([name.clone()]));
            mirror.reaching.insert(name.1.clone(), bucket.clone());
        }
        let why = match source.sources_of(name).into_iter().chain([name.clone()]).find(is_taken) {
            _ if source.is_orphan(name) => Some(Withheld::Orphan(source.owner(name).to_owned())),
            _ if source.owner(name) == ROOT && !terms.target_knows_root => Some(Withheld::NoRoot),
            Some(taken) => Some(Withheld::Taken(taken)),
            // Users come first. A service account cannot be without its own.
            None => gained.cloned().map(Withheld::Reaches).or_else(|| mirror.withheld.get(source.owner(name)).cloned()),
        };
        mirror.withheld.extend(why.map(|why| (name.1.clone(), why)));
    }
    for (name, identity) in &renamed.identities {
        let is_key = matches!(name.0, Kind::User | Kind::ServiceAccount);
        // MinIO takes no key that has expired.
        let is_over = identity.expiry.is_some_and(|expiry| expiry <= terms.now);
        if !(is_taken(name) || is_over || (is_key && mirror.withheld.contains_key(&name.1))) {
            let members =
                identity.members.iter().filter(|user| !mirror.withheld.contains_key(*user)).cloned().collect();
            let policies =
                identity.policies.iter().filter(|it| source.get(Kind::Policy, it).is_some()).cloned().collect();
            // A disabled user is enabled while it is written, and its service accounts must not work meanwhile.
            let is_disabled = if is_key { !source.works(name, terms.now) } else { identity.is_disabled };
            mirror.wanted.insert(name.clone(), Identity { members, policies, is_disabled, ..identity.clone() });
        }
    }
    mirror
}

/// MinIO gives no policy and no service account to a disabled user. So a user that is not yet in use is first enabled
/// with a secret that nobody has, and gets its own secret and state last, once its groups restrict it.
pub fn in_safe_order(changes: Vec<(Name, Identity)>, mirror: &Mirror, target: &Tenant) -> Vec<(Name, Identity)> {
    let (mut first, mut last): (BTreeMap<_, _>, _) = (BTreeMap::new(), Vec::new());
    let is_new = |name: &Name| !target.identities.contains_key(name);
    let parents: BTreeSet<_> =
        changes.iter().filter(|(name, _)| is_new(name)).filter_map(|(_, it)| it.parent.as_ref()).collect();
    for (name, user) in mirror.wanted.iter().filter(|(name, _)| name.0 == Kind::User) {
        let is_idle =
            target.identities.get(name).is_none_or(|present| present.is_disabled || present.secret != user.secret);
        if is_idle && (parents.contains(&name.1) || changes.iter().any(|(changed, _)| changed == name)) {
            let secret = Secret(uuid::Uuid::new_v4().simple().to_string());
            first.insert(name.clone(), Identity { secret, is_disabled: false, ..user.clone() });
            last.push((name.clone(), user.clone()));
        }
    }
    changes.into_iter().for_each(|(name, wanted)| _ = first.entry(name).or_insert(wanted));
    first.into_iter().chain(last).collect()
}

/// What becomes of a copy whose original is gone. Nothing is deleted: a key is disabled, and a group emptied.
pub fn retired(kind: Kind, present: &Identity) -> Identity {
    match kind {
        Kind::Policy => present.clone(),
        Kind::Group => Identity { members: BTreeSet::new(), ..present.clone() },
        Kind::User | Kind::ServiceAccount => Identity { is_disabled: true, ..present.clone() },
    }
}
