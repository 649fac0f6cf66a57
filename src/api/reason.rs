//! Why a resource is in its state: one word that conditions, Events and metrics share.
//!
//! `e2e/run generate` copies the groups and their words to docs/reference/reasons.md.

use super::blocker::BlockerReason;
use super::decommission::MovePhase;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum Reason {
    // Pools and their set-up
    /// Ready. The endpoint answers and takes the keys.
    Connected,
    /// Reconciling. This namespace has no pool of that name.
    PoolNotFound,
    /// Stalled. The pool cannot be read; its own status says why.
    InvalidPool,
    /// Reconciling. The pool names a Secret that does not exist yet.
    SecretNotFound,
    /// Reconciling. The pool names a ConfigMap that does not exist yet.
    ConfigMapNotFound,
    /// Stalled if the operator has no right to Secrets here, and the message says how to grant it. Else Reconciling.
    SecretUnreadable,
    /// The same for ConfigMaps.
    ConfigMapUnreadable,
    /// Stalled. An entry is missing or empty, or a key is not one line of text.
    InvalidSecret,
    /// Stalled. An entry is missing or empty.
    InvalidConfigMap,
    /// Stalled. The address is outside the chart's `allowedEndpoints`.
    EndpointNotAllowed,
    /// Stalled. The chart's `allowPodIdentity` is off.
    PodIdentityNotAllowed,
    /// Stalled. The pod has no identity.
    PodIdentityMissing,
    /// Stalled. STS refuses the pod's token or role.
    PodIdentityRefused,
    /// Reconciling. The token cannot be read, or its issuer is out of reach or gives no keys.
    PodIdentityUnavailable,
    /// Stalled. The probe found that the store's listings or versions cannot be trusted, or that MinIO's headers do not reach it.
    UnsafeStore,
    /// Stalled. A time zone is unknown, or the windows of a move's two pools never overlap.
    InvalidWindow,

    // Store errors
    /// Reconciling. No connection, a certificate that is not trusted, a reset or a timeout.
    EndpointUnreachable,
    /// Reconciling. A 5xx, throttling, or a tier that is down.
    StoreUnavailable,
    /// The answer is not S3's, is a redirect, or contradicts itself. A pool is Stalled, and a policy after five minutes.
    NotS3,
    /// Reconciling. Bytes did not match their MD5 on arrival.
    BadDigest,
    /// Reconciling. The request was cancelled because its task is stopping.
    Stopped,
    /// Stalled. The store refuses the keys.
    InvalidCredentials,
    /// Stalled. The keys lack a permission. Also a blocker.
    AccessDenied,
    /// Stalled. The bucket does not exist. A policy is Reconciling for the first five minutes or so.
    BucketNotFound,
    /// Stalled. The store does not support a request.
    NotImplemented,
    /// Stalled. The bucket's quota is reached, or the store is full.
    QuotaExceeded,
    /// Stalled. The store has no KMS, or cannot use the KMS key.
    EncryptionUnavailable,
    /// Stalled. A key, version or upload is missing.
    NotFound,
    /// Stalled. A key is not as the request expected.
    PreconditionFailed,
    /// Stalled. A version is under retention or a legal hold.
    ObjectLocked,
    /// Stalled. A version must be restored before it can be read.
    Archived,
    /// Stalled. Any other refusal, or a CA bundle that is not PEM. Also a blocker.
    Rejected,

    // Any resource
    /// Reconciling. No replica has taken it up yet, or a move has no bucket yet.
    Pending,
    /// Reconciling. The operator has taken up a new spec, and has yet to report on it.
    Starting,
    /// `spec.suspend` is true. A policy is Ready, and a move Stalled.
    Suspended,
    /// A pool is outside its `windows`. A policy is Ready, and a move or rebalance Reconciling.
    OutsideWindow,
    /// Reconciling. A transient error has lasted for several attempts.
    Retrying,
    /// Stalled. The schema let in a value that Sluice cannot hold.
    InvalidResource,

    // LifecyclePolicy
    /// Ready. Objects expire as they fall due. A policy stays so during routine scans.
    Active,
    /// Ready. Nothing is deleted, as the spec asks.
    DryRun,
    /// Reconciling. The first scan since an edit, or since a move's hold ended, is under way.
    Scanning,
    /// Reconciling. A move holds the bucket's policies. If it was abandoned, run `sluice release`.
    HeldByMove,
    /// Reconciling. The pool's executor is out of reach.
    ExecutorUnreachable,
    /// Reconciling. The pool's executor deletes nothing, and keeps refusing an object that is due and has not changed.
    ExecutorRefuses,
    /// Stalled. The pool's executor has no `LifecycleDelete`, or is SeaweedFS's own and needs a named filer and `allowUnconditionalDelete`.
    ExecutorUnusable,
    /// The archive takes no copies, so nothing is deleted. Reconciling while that may pass by itself, and else Stalled.
    ArchiveUnavailable,
    /// The same for the audit log.
    AuditLogUnavailable,
    /// Stalled. The bucket has lost the tag that gives moved versions their ages, and the policy has `thinning` or `sizeLimit`.
    CutoverTagMissing,
    /// Reconciling. The bucket's settings changed just before a delete, several times in a row.
    BucketChanged,
    /// Reconciling. The fence found a change, several times in a row. On a move it is Stalled, and a blocker.
    PolicyChanged,
    /// Stalled. The operator cannot use a rule that the schema let in.
    InvalidRule,
    /// Stalled. The store cannot protect a write that races a delete.
    UnconditionalDelete,
    /// `Bound=True`. The policy has the bucket of its ObjectBucketClaim.
    ClaimBound,
    /// Reconciling. The ObjectBucketClaim does not exist, or has no bucket yet.
    ClaimNotBound,
    /// Stalled if the operator has no right to read the ObjectBucketClaim or its ConfigMap. Else Reconciling.
    ClaimUnreadable,
    /// Stalled. The ObjectBucketClaim has another bucket than the one that the policy was bound to.
    ClaimChanged,

    // LifecyclePolicySet
    /// Ready. The selector matches no bucket.
    NoBuckets,
    /// Reconciling. The policy that the message names is not Ready yet.
    WaitingForPolicies,
    /// Stalled. The policy that the message names needs you.
    PolicyStalled,
    /// Stalled. The API server refuses to create, change or delete a policy.
    PolicyRefused,

    // PoolDecommission and BucketMove
    /// Ready. The plan is in status. Also of a rebalance.
    Planned,
    /// Ready. The target had all that the source held at the last pass.
    InSync,
    /// Ready. Clients may use the target.
    CutOver,
    /// Ready. The clients are on the source, as `rollBack` asks, and the target follows it.
    RolledBack,
    /// Ready. The source is empty. Of a rebalance: every move is Complete.
    Complete,
    /// Ready. Locks or quarantines keep some versions on the source, or another move has since taken the buckets.
    Retained,
    /// Reconciling. The source is being counted.
    Planning,
    /// Reconciling. Copy is under way.
    Copying,
    /// Reconciling. Cutover is under way.
    CuttingOver,
    /// Reconciling. Drain is under way.
    Draining,
    /// Reconciling. The clients are about to be switched back to the source.
    RollingBack,
    /// Reconciling. The source pool has no gateway, or the replica that the message names does not answer.
    WaitingForGateway,
    /// Reconciling. The switch does not fit in `maxHold` yet, or waits for a bucket that clients copy to or from.
    WaitingToSwitch,
    /// Reconciling. Drain waits for uploads that began before the switch.
    UploadsUnderWay,
    /// Stalled. `rollBack` names a bucket that has no way back. Nothing more is drained until it is taken off.
    CannotRollBack,
    /// Reconciling. A key waits for the source's replica or tier, or for a retention or a future date on the target.
    WaitingForSource,
    /// Reconciling. A call to the API server failed, or the fence could not be read, so nothing is removed.
    FenceUnreadable,
    /// Reconciling. Lost claim tags have been written again.
    Resuming,
    /// Reconciling. The source is empty, and is checked once more after `settleTime`.
    Settling,
    /// Reconciling. The source has uploads that began after cutover. Stop their writer and abort them.
    UnfinishedUploads,
    /// Reconciling. The source has yet to delete transitioned data. Check that its tier is up.
    FreeVersionsRemain,
    /// Reconciling. A tier still holds the bucket's data.
    TierNotEmpty,
    /// Reconciling. The source has yet to purge expired versions from its replica. Check that the replica is up.
    PurgePending,
    /// Stalled. A finding stops the next stage.
    FindingsNotAccepted,
    /// Stalled. Another move has the bucket. Finish that one, or run `sluice release`.
    BucketInAnotherMove,
    /// Stalled. Source and target are one bucket behind two URLs.
    SameBucket,
    /// Stalled. A claim tag is missing or has changed. A `TargetConflict` blocker says what to do.
    ClaimLost,
    /// Stalled. `bucketStages` or `rollBack` names a bucket that the move does not have, so nothing is done.
    UnknownBucket,

    // A move's other conditions
    /// `Copied=True`. All that the source held at the last check is on the target.
    Copied,
    /// `Copied=False`. A bucket may hold something that is not.
    NotCopied,
    /// `Drained=True`. The source holds nothing.
    Drained,
    /// `Drained=False`. A bucket is not known to be empty.
    NotDrained,
    /// `Drained=False`. A client wrote to a bucket after it was Complete.
    LateWrites,
    /// `BucketsListed=True`. An `allBuckets` move has listed the source's buckets once.
    BucketsListed,

    // PoolRebalance
    /// Reconciling. The pools are being listed.
    Measuring,
    /// Ready. Every move has reached its own stage.
    StageReached,
    /// Ready. The plan has no move.
    NothingToMove,
    /// Reconciling. The move that the message names is at work.
    WaitingForMoves,
    /// Stalled. A pool has no `spec.capacity`.
    NoCapacity,
    /// Stalled. The move that the message names needs you, or is suspended.
    MoveStalled,
    /// In the message of `MoveStalled`: a PoolDecommission of that name is someone else's. Of a set, Stalled: a LifecyclePolicy is.
    NotOwned,
    /// Stalled. The API server refuses to create or change a move.
    MoveRefused,

    // Open blockers
    /// Stalled, while such a blocker is open.
    RetryBudgetExhausted,
    /// Stalled, while such a blocker is open.
    GuardExceeded,
    /// Stalled, while such a blocker is open.
    TargetConflict,
    /// Stalled, while such a blocker is open.
    VerificationFailed,
    /// Stalled, while such a blocker is open.
    UndeleteOvertaken,
    /// Stalled, while such a blocker is open.
    LostLog,
}

impl From<BlockerReason> for Reason {
    fn from(reason: BlockerReason) -> Self {
        match reason {
            BlockerReason::AccessDenied => Self::AccessDenied,
            BlockerReason::RetryBudgetExhausted => Self::RetryBudgetExhausted,
            BlockerReason::PolicyChanged => Self::PolicyChanged,
            BlockerReason::GuardExceeded => Self::GuardExceeded,
            BlockerReason::TargetConflict => Self::TargetConflict,
            BlockerReason::VerificationFailed => Self::VerificationFailed,
            BlockerReason::UndeleteOvertaken => Self::UndeleteOvertaken,
            BlockerReason::LostLog => Self::LostLog,
            BlockerReason::Rejected => Self::Rejected,
        }
    }
}

/// For a move that is simply in this phase.
impl From<MovePhase> for Reason {
    fn from(phase: MovePhase) -> Self {
        format!("{phase:?}").parse().unwrap_or(Self::Pending)
    }
}

impl Reason {
    /// Whether a resource that is Reconciling for this reason has something wrong, though it may pass by itself.
    pub fn is_fault(self) -> bool {
        use Reason::*;
        matches!(
            self,
            PoolNotFound
                | SecretNotFound
                | ConfigMapNotFound
                | BucketNotFound
                | ClaimUnreadable
                | SecretUnreadable
                | ConfigMapUnreadable
                | FenceUnreadable
                | EndpointUnreachable
                | ExecutorUnreachable
                | ExecutorRefuses
                | WaitingForGateway
                | StoreUnavailable
                | PodIdentityUnavailable
                | NotS3
                | BadDigest
                | BucketChanged
                | PolicyChanged
                | Retrying
        )
    }
}
