//! Orders and outcomes, to and from protobuf messages.

use jiff::Timestamp;

use super::pb::{self, LifecycleDeleteOutcome as Code};
use crate::core::history::NULL_ID;
use crate::core::lifecycle::{ActionKind, RuleHash};
use crate::engine::executor::{Noop, Order, Outcome, Target, Witness};

/// The longest text from a server that is shown.
const MAX_REASON_CHARS: usize = 300;
const MAX_KEY_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 253;

const KINDS: [(ActionKind, pb::ActionKind); 12] = [
    (ActionKind::ExpirationDays, pb::ActionKind::ExpirationDays),
    (ActionKind::ExpirationDate, pb::ActionKind::ExpirationDate),
    (ActionKind::NoncurrentDays, pb::ActionKind::NoncurrentDays),
    (ActionKind::NewerNoncurrent, pb::ActionKind::NewerNoncurrent),
    (ActionKind::AbortMultipartUpload, pb::ActionKind::AbortMpu),
    (ActionKind::ExpiredDeleteMarker, pb::ActionKind::ExpiredDeleteMarker),
    (ActionKind::ExpirationAllVersions, pb::ActionKind::ExpirationAllVersions),
    (ActionKind::DeleteMarkerAllVersions, pb::ActionKind::DeleteMarkerAllVersions),
    (ActionKind::SizeLimit, pb::ActionKind::SizeLimit),
    (ActionKind::Thinning, pb::ActionKind::Thinning),
    (ActionKind::ThinningVersions, pb::ActionKind::ThinningVersions),
    (ActionKind::ThinningFolders, pb::ActionKind::ThinningFolders),
];

const NOOPS: [(Noop, &str); 7] = [
    (Noop::Gone, "NOT_FOUND"),
    (Noop::Changed, "STALE_IDENTITY"),
    (Noop::PolicyChanged, "STALE_POLICY"),
    (Noop::NotDue, "NOT_DUE"),
    (Noop::ReplicationOwed, "REPLICATION_OWED"),
    (Noop::Undeletes, "UNDELETES_SEEN"),
    (Noop::SetAside, "QUARANTINED"),
];
const RETAINED: &str = "RETAINED_UNTIL";
const OVERTAKEN: &str = "OVERTAKEN";
const DENIED: &str = "ACCESS_DENIED";
const REJECTED: &str = "REJECTED";
const UNAVAILABLE: &str = "UNAVAILABLE";

/// One generation of a policy, and the bucket that the caller takes it to be for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PolicyRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub generation: i64,
    pub bucket: String,
}

pub fn request(policy: &PolicyRef, order: &Order) -> pb::LifecycleDeleteRequest {
    let (hash, kind) = order.action;
    let mut request = pb::LifecycleDeleteRequest {
        bucket: policy.bucket.clone(),
        object_path: order.key.clone(),
        rule_hash: hash.0.to_vec(),
        action_kind: KINDS.iter().find(|(ours, _)| *ours == kind).map_or(0, |(_, theirs)| *theirs as i32),
        engine_snapshot_id: policy.generation.unsigned_abs(),
        policy_namespace: policy.namespace.clone(),
        policy_name: policy.name.clone(),
        policy_uid: policy.uid.clone(),
        ..Default::default()
    };
    match &order.target {
        Target::Upload { id } => request.upload_id = id.clone(),
        Target::Entry { id, witness } => {
            request.version_id = if id == NULL_ID { String::new() } else { id.clone() };
            request.expected_identity = Some(pb::EntryIdentity {
                mtime_ns: witness.time.as_nanosecond().try_into().unwrap_or_default(),
                size: witness.size.try_into().unwrap_or(-1),
                head_fid: String::new(),
                extended_hash: witness.tags.map(Vec::from).unwrap_or_default(),
                etag: witness.etag.clone(),
            });
        }
    }
    request
}

/// The error says what is wrong with the request.
pub fn order(request: pb::LifecycleDeleteRequest) -> Result<(PolicyRef, Order), &'static str> {
    let is_name = |name: &str| {
        let plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'));
        plain && name.len() <= MAX_NAME_BYTES && name.starts_with(|first: char| first.is_ascii_alphanumeric())
    };
    if !is_name(&request.policy_namespace) || !is_name(&request.policy_name) || request.policy_uid.is_empty() {
        return Err("policy_namespace, policy_name and policy_uid must name a LifecyclePolicy");
    }
    if request.bucket.is_empty() || !(1..=MAX_KEY_BYTES).contains(&request.object_path.len()) {
        return Err("bucket is required, and object_path must have 1 to 1,024 bytes");
    }
    let generation = i64::try_from(request.engine_snapshot_id).ok().filter(|generation| *generation > 0);
    let generation = generation.ok_or("engine_snapshot_id must be the policy's generation")?;
    let hash = RuleHash(request.rule_hash.try_into().or(Err("rule_hash must have 8 bytes"))?);
    let known = KINDS.iter().find(|(_, theirs)| *theirs as i32 == request.action_kind);
    let kind = known.ok_or("action_kind is unspecified or unknown")?.0;
    let target = if kind == ActionKind::AbortMultipartUpload {
        Target::Upload { id: Some(request.upload_id).filter(|id| !id.is_empty()).ok_or("ABORT_MPU needs upload_id")? }
    } else {
        let identity = request.expected_identity.filter(|identity| identity.mtime_ns != 0);
        let identity = identity.ok_or("expected_identity is required, with mtime_ns")?;
        let tags = Some(identity.extended_hash).filter(|hash| !hash.is_empty()).map(TryInto::try_into).transpose();
        let witness = Witness {
            time: Timestamp::from_nanosecond(identity.mtime_ns.into()).or(Err("mtime_ns is out of range"))?,
            size: identity.size.try_into().or(Err("size must not be negative"))?,
            etag: identity.etag,
            tags: tags.or(Err("extended_hash must be empty or have 32 bytes"))?,
        };
        Target::Entry { id: if request.version_id.is_empty() { NULL_ID.into() } else { request.version_id }, witness }
    };
    let policy = PolicyRef {
        namespace: request.policy_namespace,
        name: request.policy_name,
        uid: request.policy_uid,
        generation,
        bucket: request.bucket,
    };
    Ok((policy, Order { key: request.object_path, action: (hash, kind), target }))
}

pub fn response(outcome: &Outcome) -> pb::LifecycleDeleteResponse {
    let (code, reason) = match outcome {
        Outcome::Done => (Code::Done, String::new()),
        Outcome::NoopResolved(noop) => {
            (Code::NoopResolved, NOOPS.iter().find(|(ours, _)| ours == noop).map_or("", |(_, word)| word).to_owned())
        }
        Outcome::SkippedObjectLock { until: Some(until) } => (Code::SkippedObjectLock, format!("{RETAINED}: {until}")),
        Outcome::SkippedObjectLock { until: None } => (Code::SkippedObjectLock, "LOCKED".to_owned()),
        Outcome::Overtaken(detail) => (Code::Blocked, format!("{OVERTAKEN}: {detail}")),
        Outcome::RetryLater(detail) => (Code::RetryLater, format!("{UNAVAILABLE}: {detail}")),
        Outcome::Blocked { denied: true, detail } => (Code::Blocked, format!("{DENIED}: {detail}")),
        Outcome::Blocked { denied: false, detail } => (Code::Blocked, format!("{REJECTED}: {detail}")),
    };
    pb::LifecycleDeleteResponse { outcome: code.into(), reason }
}

pub fn outcome(response: &pb::LifecycleDeleteResponse) -> Outcome {
    let reason = showable(&response.reason);
    let (word, rest) = reason.split_once(": ").unwrap_or((&reason, ""));
    let detail = if [DENIED, REJECTED, UNAVAILABLE].contains(&word) { rest.to_owned() } else { reason.clone() };
    match response.outcome() {
        Code::Done => Outcome::Done,
        // Any other cause earns the key another look.
        Code::NoopResolved => {
            Outcome::NoopResolved(NOOPS.iter().find(|(_, theirs)| *theirs == word).map_or(Noop::Changed, |noop| noop.0))
        }
        Code::SkippedObjectLock => Outcome::SkippedObjectLock { until: rest.parse().ok().filter(|_| word == RETAINED) },
        Code::Blocked if word == OVERTAKEN => Outcome::Overtaken(rest.to_owned()),
        Code::Blocked => Outcome::Blocked { denied: word == DENIED, detail },
        Code::RetryLater => Outcome::RetryLater(detail),
        Code::Unspecified => Outcome::RetryLater("the executor gave no outcome that Sluice knows".to_owned()),
    }
}

/// A server's words, made fit for status.
pub fn showable(text: &str) -> String {
    text.chars().filter(|letter| !letter.is_control()).take(MAX_REASON_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    fn policy() -> PolicyRef {
        PolicyRef { namespace: "n".into(), name: "p".into(), uid: "u".into(), generation: 3, bucket: "b".into() }
    }

    fn sample(kind: ActionKind) -> Order {
        let time = Timestamp::from_nanosecond(7).unwrap();
        let target = match kind {
            ActionKind::AbortMultipartUpload => Target::Upload { id: "up".into() },
            _ => Target::Entry { id: "v".into(), witness: Witness { time, size: 5, etag: "e".into(), tags: None } },
        };
        Order { key: "k".into(), action: (RuleHash([1; 8]), kind), target }
    }

    #[test]
    fn every_kind_of_order_survives_the_wire() {
        for (kind, _) in KINDS {
            assert_eq!(order(request(&policy(), &sample(kind))), Ok((policy(), sample(kind))));
        }
    }

    #[test]
    fn shared_fields_keep_their_numbers() {
        let bytes = request(&policy(), &sample(ActionKind::NoncurrentDays)).encode_to_vec();
        let shared = "0a0162 12016b 1a0176 22080101010101010101 2803 a20108 0807 1005 a2060165 a80103";
        assert!(hex::encode(bytes).starts_with(&shared.replace(' ', "")));
    }

    #[test]
    fn every_outcome_survives_the_wire() {
        let others = [
            Outcome::Done,
            Outcome::Overtaken("too large".into()),
            Outcome::SkippedObjectLock { until: None },
            Outcome::SkippedObjectLock { until: Some(Timestamp::UNIX_EPOCH) },
            Outcome::RetryLater("503: SlowDown".into()),
            Outcome::Blocked { denied: true, detail: "403".into() },
            Outcome::refused("400"),
        ];
        for sent in NOOPS.map(|(noop, _)| Outcome::NoopResolved(noop)).into_iter().chain(others) {
            assert_eq!(outcome(&response(&sent)), sent);
        }
    }

    #[test]
    fn an_unspecified_or_unknown_outcome_is_retried() {
        for code in [0, 77] {
            let answer = outcome(&pb::LifecycleDeleteResponse { outcome: code, reason: String::new() });
            assert!(matches!(answer, Outcome::RetryLater(_)));
        }
    }

    #[test]
    fn a_malformed_request_is_refused_by_the_name_of_its_field() {
        type Damage = fn(&mut pb::LifecycleDeleteRequest);
        let damages: [(&str, Damage); 10] = [
            ("policy_name", |request| request.policy_name = "../secrets".into()),
            ("policy_uid", |request| request.policy_uid.clear()),
            ("object_path", |request| request.object_path.clear()),
            ("engine_snapshot_id", |request| request.engine_snapshot_id = u64::MAX),
            ("rule_hash", |request| request.rule_hash.push(0)),
            ("action_kind", |request| request.action_kind = 0),
            ("upload_id", |request| request.action_kind = 5),
            ("expected_identity", |request| request.expected_identity = None),
            ("expected_identity", |request| request.expected_identity = Some(Default::default())),
            ("extended_hash", |request| request.expected_identity.as_mut().unwrap().extended_hash = vec![1]),
        ];
        for (field, damage) in damages {
            let mut request = request(&policy(), &sample(ActionKind::ExpirationDays));
            damage(&mut request);
            assert!(order(request).unwrap_err().contains(field), "{field}");
        }
    }
}
