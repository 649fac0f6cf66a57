//! Says callers' rights in a bucket policy of SeaweedFS or Ceph, with a Deny for all that the store would add to them.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::operation::Level;
use super::pattern::{self, ALL};
use super::rights::{Conditions, Gap, Right, Rights, Scope};
use super::statement::ARN;
use crate::api::Flavor;

/// What the Sid of a statement for access keys begins with.
pub const KEY_SID: &str = "SluiceKey";
/// The Sid of a Deny for visitors that makes up for a check which SeaweedFS lacks.
pub const GUARD_SID: &str = "SluiceGuard";
/// Each makes a key's guard longer, in every bucket.
const MAX_COPY_SOURCES: usize = 64;
const COPY_SOURCE: &str = "s3:x-amz-copy-source";

/// The bucket that the policy is for.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub store: Flavor,
    pub bucket: &'a str,
    pub object_lock: bool,
}

/// A statement, but for its actions and its principal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Clause {
    denies: bool,
    is_guard: bool,
    /// `Resource` or `NotResource`.
    field: &'static str,
    resources: BTreeSet<String>,
    conditions: Conditions,
}

/// What one caller gets.
#[derive(Debug, Default)]
pub struct Grant {
    clauses: BTreeMap<Clause, BTreeSet<&'static str>>,
    /// SeaweedFS asks the identity itself about a chunked upload and about the list of buckets.
    pub coarse: BTreeSet<String>,
    pub gaps: BTreeSet<Gap>,
}

/// Whether it is such an action as `Grant::coarse` has for this bucket.
pub fn is_coarse_in(action: &str, bucket: &str) -> bool {
    action.strip_prefix("List:") == Some(bucket) || action.starts_with(&format!("Write:{bucket}/"))
}

fn condition(operator: &str, key: &str, values: impl IntoIterator<Item = impl Into<String>>) -> Conditions {
    [(operator.to_owned(), [(key.to_owned(), values.into_iter().map(Into::into).collect())].into())].into()
}

fn both(mut one: Conditions, other: Conditions) -> Conditions {
    other.into_iter().for_each(|(operator, tests)| one.entry(operator).or_default().extend(tests));
    one
}

/// The condition that only a request with no key meets. MinIO's bucket policies bind no other.
pub fn only_visitors(store: Flavor) -> Conditions {
    match store {
        Flavor::SeaweedFS => condition("Null", "aws:username", ["true"]),
        Flavor::Ceph => condition("StringEquals", "aws:username", ["anonymous"]),
        Flavor::Aws => condition("StringEquals", "aws:PrincipalType", ["Anonymous"]),
        _ => Conditions::new(),
    }
}

impl Place<'_> {
    fn arn(&self) -> String {
        format!("{ARN}{}", self.bucket)
    }

    fn objects<'p>(&self, patterns: impl IntoIterator<Item = &'p str>) -> BTreeSet<String> {
        patterns.into_iter().map(|pattern| format!("{}/{pattern}", self.arn())).collect()
    }

    fn everything(&self) -> BTreeSet<String> {
        [self.arn(), format!("{}/*", self.arn())].into()
    }

    /// The resources and conditions that a scope comes to. SeaweedFS takes a signed listing's prefix for an object's key.
    fn reach(
        &self,
        rights: &Rights,
        level: Level,
        Scope { pattern, conditions, .. }: &Scope,
    ) -> (BTreeSet<String>, Conditions) {
        let (bucket, tests) = (BTreeSet::from([self.arn()]), conditions.clone());
        match (level, self.store == Flavor::SeaweedFS && !rights.are_a_visitors, pattern.as_str()) {
            (Level::Listing, true, ALL) => (self.everything(), tests),
            (Level::Bucket, ..) | (Level::Listing, true, "") | (Level::Listing, false, ALL) => (bucket, tests),
            (Level::Object, ..) | (Level::Listing, true, _) => (self.objects([pattern.as_str()]), tests),
            (Level::Listing, false, "") => (bucket, both(tests, condition("Null", "s3:prefix", ["true"]))),
            (Level::Listing, false, _) => (bucket, both(tests, condition("StringLike", "s3:prefix", [pattern]))),
        }
    }
}

impl Grant {
    /// `readable` is the caller's right to read each bucket that it might copy from, by that bucket's name on the target.
    pub fn of(place: Place<'_>, rights: &Rights, readable: impl Iterator<Item = (String, Right)>) -> Self {
        let mut grant = Self { gaps: rights.gaps.clone(), ..Self::default() };
        let mut lacking = BTreeMap::<_, BTreeSet<_>>::new();
        for right in &rights.each {
            if right.operation.actions_on(place.store).next().is_some() {
                grant.add_right(place, rights, right);
            } else {
                right
                    .allowed
                    .iter()
                    .for_each(|scope| _ = lacking.entry(&scope.origin).or_default().insert(right.operation.name()));
            }
        }
        for (origin, names) in lacking {
            let why = format!("{} cannot be granted", Vec::from_iter(names).join(", "));
            grant.gaps.insert(Gap { origin: origin.clone(), why, is_of_data: false });
        }
        if place.store == Flavor::SeaweedFS && !grant.clauses.is_empty() {
            grant.guard_paths(place, rights);
            grant.add_batch_deletes(place, rights);
            if !rights.to("PutObject").allowed.is_empty() {
                grant.guard_writes(place, rights, readable);
            }
        } else if !rights.to("DeleteObject").allowed.is_empty() {
            // Ceph checks a batch of deletes against the bucket, and then against each key.
            grant.allow([place.arn()].into(), ["DeleteObject", "DeleteObjectVersion"]);
        }
        grant
    }

    /// Adds what only a key needs. One that writes owns its objects on Ceph, and has the coarse `Write` on SeaweedFS.
    pub fn for_key(mut self, place: Place<'_>, rights: &Rights, expiry: Option<Timestamp>) -> Self {
        let (writes, bucket) = (&rights.to("PutObject").allowed, place.bucket);
        if !writes.is_empty() {
            for right in rights.each.iter().filter(|right| right.operation.level == Level::Object) {
                self.deny_outside(place, right, right.operation.actions_on(place.store), Conditions::new());
            }
        }
        if place.store == Flavor::SeaweedFS {
            let with_star =
                |pattern: &str| if pattern::is_literal(pattern) { format!("{pattern}*") } else { pattern.to_owned() };
            self.coarse.extend(writes.iter().map(|scope| format!("Write:{bucket}/{}", with_star(&scope.pattern))));
            if rights.to("ListBucket").is_whole() && rights.to("ListBucketVersions").denied.is_empty() {
                self.coarse.insert(format!("List:{bucket}"));
            }
        } else if let Some(Scope { origin, .. }) = writes.first() {
            self.deny(place.objects([ALL]), ["PutObjectAcl", "PutObjectVersionAcl"], Conditions::new());
            for (header, values) in
                [("acl", &["public*", "authenticated*"][..]), ("grant-read", &[ALL]), ("grant-full-control", &[ALL])]
            {
                let tested = condition("StringLike", &format!("s3:x-amz-{header}"), values.iter().copied());
                self.deny(place.objects([ALL]), ["PutObject"], tested);
            }
            let why = "a write whose ACL shares the object is refused, where MinIO ignored the ACL".into();
            self.gaps.insert(Gap { origin: origin.clone(), why, is_of_data: false });
        }
        if let Some(expiry) = expiry.filter(|_| !self.clauses.is_empty()) {
            let time = expiry.strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
            self.deny(place.everything(), [ALL], condition("DateGreaterThanEquals", "aws:CurrentTime", [time]));
        }
        self
    }

    /// All that there is, for the owner of a Ceph bucket. Without it, that user cannot read what others write there.
    pub fn for_owner(place: Place<'_>) -> Self {
        let mut grant = Self::default();
        grant.allow(place.everything(), [ALL]);
        grant
    }

    fn add(&mut self, clause: Clause, actions: impl IntoIterator<Item = &'static str>) {
        let mut actions = actions.into_iter().peekable();
        if actions.peek().is_some() {
            self.clauses.entry(clause).or_default().extend(actions);
        }
    }

    fn allow(&mut self, resources: BTreeSet<String>, actions: impl IntoIterator<Item = &'static str>) {
        self.add(
            Clause { denies: false, is_guard: false, field: "Resource", resources, conditions: Conditions::new() },
            actions,
        );
    }

    fn deny(
        &mut self,
        resources: BTreeSet<String>,
        actions: impl IntoIterator<Item = &'static str>,
        conditions: Conditions,
    ) {
        self.add(Clause { denies: true, is_guard: true, field: "Resource", resources, conditions }, actions);
    }

    /// Denies these actions wherever the right is not certain to hold.
    fn deny_outside(
        &mut self,
        place: Place<'_>,
        right: &Right,
        actions: impl Iterator<Item = &'static str>,
        conditions: Conditions,
    ) {
        let (actions, all) = (Vec::from_iter(actions), place.objects([ALL]));
        let mut held =
            place.objects(right.allowed.iter().filter(|it| it.conditions.is_empty()).map(|it| it.pattern.as_str()));
        if held.is_empty() {
            self.deny(all, actions, conditions);
        } else if !held.is_superset(&all) {
            held.extend((place.store == Flavor::Ceph).then(|| place.arn()));
            self.add(
                Clause { denies: true, is_guard: true, field: "NotResource", resources: held, conditions },
                actions,
            );
        }
    }

    fn add_right(&mut self, place: Place<'_>, rights: &Rights, right: &Right) {
        for (denies, scopes) in [(false, &right.allowed), (true, &right.denied)] {
            let mut by_conditions = BTreeMap::<_, BTreeSet<_>>::new();
            for (resources, conditions) in scopes.iter().map(|scope| place.reach(rights, right.operation.level, scope))
            {
                by_conditions.entry(conditions).or_default().extend(resources);
            }
            for (conditions, resources) in by_conditions {
                let clause = Clause { denies, is_guard: false, field: "Resource", resources, conditions };
                self.add(clause, right.operation.actions_on(place.store));
            }
        }
    }

    /// SeaweedFS matches a key before it resolves dots in it, and checks a request about the bucket that has a prefix
    /// as one about an object.
    fn guard_paths(&mut self, place: Place<'_>, rights: &Rights) {
        let of_objects =
            rights.each.iter().filter(|right| right.operation.level == Level::Object && !right.allowed.is_empty());
        let actions: Vec<_> = of_objects.flat_map(|right| right.operation.actions_on(place.store)).collect();
        self.deny(place.objects([ALL]), actions, condition("Null", "s3:prefix", ["false"]));
        self.deny(place.objects(["..", "../*", "*/..", "*/../*", "./*", "*/./*"]), [ALL], Conditions::new());
        for (name, why) in [
            ("ListBucketMultipartUploads", "a listing of uploads with a prefix is refused"),
            ("PutObject", "an upload by a browser's POST form is refused"),
        ] {
            let first = rights.to(name).allowed.first().filter(|_| !rights.are_a_visitors);
            self.gaps.extend(first.map(|scope| Gap {
                origin: scope.origin.clone(),
                why: why.into(),
                is_of_data: false,
            }));
        }
    }

    /// SeaweedFS checks a batch of deletes against the bucket, and not against its keys.
    fn add_batch_deletes(&mut self, place: Place<'_>, rights: &Rights) {
        if rights.to("DeleteObjectVersion").is_whole() {
            return self.allow(place.everything(), ["DeleteObject"]);
        }
        let why =
            "DeleteObjects is refused, since SeaweedFS can only allow it for the whole bucket; single deletes work";
        let gap = |scope: &Scope| Gap { origin: scope.origin.clone(), why: why.into(), is_of_data: true };
        self.gaps.extend(rights.to("DeleteObject").allowed.iter().map(gap));
    }

    /// SeaweedFS does not ask whether a writer may read what it copies, or may set the lock that it sends.
    fn guard_writes(&mut self, place: Place<'_>, rights: &Rights, readable: impl Iterator<Item = (String, Right)>) {
        let (mut sources, mut buckets) = (BTreeSet::new(), 0);
        for (bucket, right) in readable.filter(|(_, right)| !right.allowed.is_empty()) {
            if right.denied.is_empty() && buckets < MAX_COPY_SOURCES {
                buckets += 1;
                for Scope { pattern, .. } in right.allowed.iter().filter(|scope| scope.conditions.is_empty()) {
                    sources.extend([format!("{bucket}/{pattern}"), format!("/{bucket}/{pattern}")]);
                    sources.extend((pattern == ALL).then(|| format!("{bucket}%2F*")));
                }
            } else {
                let (origin, why) = match right.denied.first() {
                    Some(scope) => (
                        &scope.origin,
                        format!("a copy from bucket {bucket} is refused, since SeaweedFS does not check its source"),
                    ),
                    None => {
                        (&right.allowed[0].origin, format!("a copy is refused from all but {MAX_COPY_SOURCES} buckets"))
                    }
                };
                self.gaps.insert(Gap { origin: origin.clone(), why, is_of_data: true });
            }
        }
        let writes = || rights.to("PutObject").operation.actions_on(place.store);
        let is_sent = |key: &str| condition("Null", key, ["false"]);
        let is_other =
            if sources.is_empty() { Conditions::new() } else { condition("StringNotLike", COPY_SOURCE, sources) };
        self.deny(place.objects([ALL]), writes(), both(is_sent(COPY_SOURCE), is_other));
        let dots = ["*../*", "*..\\*", "*..%*", "*%2e*", "*%2E*"];
        self.deny(place.objects([ALL]), writes(), condition("StringLike", COPY_SOURCE, dots));
        for (name, header) in [("PutObjectRetention", "mode"), ("PutObjectLegalHold", "legal-hold")]
            .into_iter()
            .filter(|_| place.object_lock)
        {
            let (right, is_sent) = (rights.to(name), is_sent(&format!("s3:x-amz-object-lock-{header}")));
            self.deny_outside(place, right, writes(), is_sent.clone());
            if !right.denied.is_empty() {
                self.deny(place.objects(right.denied.iter().map(|scope| scope.pattern.as_str())), writes(), is_sent);
            }
        }
    }

    /// Its statements, for visitors with no key.
    pub fn for_visitors(&self, store: Flavor) -> Vec<Value> {
        let everyone = if store == Flavor::SeaweedFS { json!(ALL) } else { json!({"AWS": [ALL]}) };
        let one = |(clause, actions): (&Clause, _)| {
            let clause = Clause { conditions: both(clause.conditions.clone(), only_visitors(store)), ..clause.clone() };
            statement(clause.is_guard.then(|| GUARD_SID.to_owned()), &clause, actions, everyone.clone())
        };
        self.clauses.iter().map(one).collect()
    }
}

fn statement(id: Option<String>, clause: &Clause, actions: &BTreeSet<&str>, principal: Value) -> Value {
    let actions: Vec<_> = actions.iter().map(|action| format!("s3:{action}")).collect();
    let effect = if clause.denies { "Deny" } else { "Allow" };
    let mut statement =
        json!({"Effect": effect, "Principal": principal, "Action": actions, clause.field: clause.resources});
    if let Some(id) = id {
        statement["Sid"] = id.into();
    }
    if !clause.conditions.is_empty() {
        statement["Condition"] = json!(clause.conditions);
    }
    statement
}

/// The statements for these users of the target's. Those that have the same rights share them.
pub fn for_users<'g>(store: Flavor, grants: impl Iterator<Item = (String, &'g Grant)>) -> Vec<Value> {
    let mut shared = BTreeMap::<_, Vec<String>>::new();
    for (user, grant) in grants {
        let account = if store == Flavor::SeaweedFS { "000000000000" } else { "" };
        grant
            .clauses
            .iter()
            .for_each(|it| shared.entry(it).or_default().push(format!("arn:aws:iam::{account}:user/{user}")));
    }
    let one = |(index, ((clause, actions), users))| {
        let principal = if store == Flavor::SeaweedFS { json!(users) } else { json!({"AWS": users}) };
        statement(Some(format!("{KEY_SID}{index}")), clause, actions, principal)
    };
    shared.into_iter().enumerate().map(one).collect()
}
