//! The Lease on ranges that a task has lent: what it says, and how each side changes it.

use std::sync::Arc;

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;

use super::lease::{BucketId, holder_of, lease_metadata};
use crate::api::names;
use crate::engine::control::{Loan, Standing};

pub const ROLE: &str = "range";

/// What a Lease in the cache says, and that Lease.
pub type Seen = (RangeLease, Arc<Lease>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RangeLease {
    pub name: String,
    pub bucket: BucketId,
    /// The name of the task that has lent it.
    pub task: String,
    pub lender: String,
    pub holder: Option<String>,
    pub standing: Standing,
}

impl RangeLease {
    pub fn of(lease: &Lease) -> Option<Self> {
        let said = |name| lease.annotations().get(name).cloned();
        Some(Self {
            bucket: BucketId::parse(&said(names::RANGE_OF)?)?,
            name: lease.name_any(),
            task: said(names::TASK)?,
            lender: said(names::LENDER)?,
            holder: holder_of(lease).map(str::to_owned),
            standing: standing_of(lease),
        })
    }

    pub fn draft(&self, order: String) -> Lease {
        let Self { name, bucket, task, lender, .. } = self.clone();
        let said = [
            (names::RANGE_OF, bucket.to_string()),
            (names::TASK, task),
            (names::LENDER, lender),
            (names::ORDER, order),
        ];
        Lease {
            metadata: lease_metadata(&name, ROLE, said.map(|(name, value)| (name.into(), value)).into()),
            spec: None,
        }
    }
}

pub fn standing_of(lease: &Lease) -> Standing {
    lease.annotations().get(names::STANDING).and_then(|text| text.parse().ok()).unwrap_or_default()
}

pub fn loan_in(lease: &Lease) -> Loan {
    Loan {
        standing: standing_of(lease),
        is_held: holder_of(lease).is_some(),
        report: lease.annotations().get(names::REPORT).cloned(),
        is_in_doubt: lease.annotations().contains_key(names::IN_DOUBT),
        is_lost: false,
    }
}

pub fn with_standing(mut lease: Lease, standing: Standing) -> Lease {
    lease.annotations_mut().insert(names::STANDING.into(), standing.to_string());
    lease
}

pub fn returned(mut lease: Lease, in_doubt: bool) -> Lease {
    lease.annotations_mut().extend(in_doubt.then(|| (names::IN_DOUBT.into(), "true".into())));
    lease.spec.get_or_insert_default().holder_identity = None;
    with_standing(lease, Standing::Returned)
}
