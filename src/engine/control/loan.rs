//! How a task gets help from other replicas: it lends them ranges of keys, each under a Lease of its own.
//!
//! A helper does only what needs no person and no retry budget, and returns its ranges at the first key that does.
//! The lender alone writes status and blockers, and touches no key that is lent.

use std::sync::Arc;

use async_trait::async_trait;
use serde::de::DeserializeOwned;

use super::ControlError;
use crate::cancel::Cancelled;
use crate::engine::api_error::ApiError;

#[derive(Clone, Default)]
pub enum Sharing {
    #[default]
    None,
    Lends(Arc<dyn Lender>),
    Borrows(Arc<dyn Borrowed>),
}

impl Sharing {
    pub fn lender(&self) -> Option<&Arc<dyn Lender>> {
        if let Self::Lends(lender) = self { Some(lender) } else { None }
    }

    pub fn loan(&self) -> Option<&Arc<dyn Borrowed>> {
        if let Self::Borrows(loan) = self { Some(loan) } else { None }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
pub enum Standing {
    /// Nobody may claim it. A request to create a Lease can land late, so it is offered only by a later write.
    #[default]
    Draft,
    /// Any replica may claim it, and then holds it.
    Offered,
    /// The helper is to return it at its next checkpoint.
    Wanted,
    /// The helper is to stop at once.
    Recalled,
    /// Nobody works on it, or ever will.
    Returned,
}

/// Ranges that were lent, as of one live read.
#[derive(Default)]
pub struct Loan {
    pub standing: Standing,
    pub is_held: bool,
    pub report: Option<String>,
    /// A write of the helper's may still land.
    pub is_in_doubt: bool,
    /// Its Lease was deleted while a helper may have held it, so nobody knows what that has sent.
    pub is_lost: bool,
}

impl Loan {
    pub fn report<R: DeserializeOwned>(&self) -> Option<R> {
        serde_json::from_str(self.report.as_deref()?).ok()
    }
}

/// The bucket's holder's side. Whatever a task has lent is taken back before any other task starts.
#[async_trait]
pub trait Lender: Send + Sync {
    /// How many other replicas may help with work on this many versions.
    fn helpers(&self, versions: i64) -> usize;

    fn new_name(&self) -> String;

    /// After an error the offer may stand, so it must be taken back like any other.
    async fn offer(&self, name: &str, order: String) -> Result<(), ControlError>;

    /// Reads the loan, and brings it to at least this standing if that is `Wanted` or `Recalled`.
    async fn look(&self, name: &str, at_least: Standing) -> Result<Loan, ControlError>;

    /// Returns once no helper can send anything more. It fails only if the bucket's Lease is lost.
    async fn take_back(&self, name: &str) -> Result<Loan, Cancelled>;

    /// Deletes a returned loan, if it can.
    async fn forget(&self, name: &str);
}

/// A helper's side.
#[async_trait]
pub trait Borrowed: Send + Sync {
    fn name(&self) -> &str;

    fn order(&self) -> &str;

    fn is_wanted(&self) -> bool;

    /// Returns once the lender can read it.
    async fn report(&self, report: String) -> Result<(), ApiError>;
}
