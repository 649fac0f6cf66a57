//! Whose keys sign a request: a pool's own, or temporary ones for the pod's cloud identity, renewed ahead of time.
//!
//! Only web identity and the container endpoint are asked. The SDK's default chain ends at the instance
//! metadata service, which would hand out the node's rights.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use aws_config::ecs::EcsCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_credential_types::Credentials as Keys;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_sts::config::Region;
use aws_sdk_sts::config::retry::RetryConfig;
use aws_sdk_sts::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_sts::operation::assume_role_with_web_identity::AssumeRoleWithWebIdentityError;
use aws_smithy_async::rt::sleep::TokioSleep;
use aws_smithy_http_client::tls::{self, rustls_provider::CryptoMode};
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::instrument::WithSubscriber;
use tracing::subscriber::NoSubscriber;

const ASK_TIMEOUT: Duration = Duration::from_secs(10);
/// However many pools and requests want keys.
const SHORTEST_GAP: Duration = Duration::from_secs(2);
/// Longer than a pool goes unchecked, so that its work stops before the store refuses the keys.
const EXPIRY_MARGIN: Duration = Duration::from_secs(60);
const MAX_CAUSES: usize = 16;
const MAX_CODE_LENGTH: usize = 64;

#[derive(Clone, PartialEq, Eq)]
pub enum Credentials {
    Keys { access_key_id: String, secret_access_key: String, session_token: Option<String> },
    Pod(PodIdentity),
}

impl fmt::Debug for Credentials {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Credentials")
    }
}

/// Safe to show: our own words and an error code, never a body or a token.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IdentityError {
    #[error("neither AWS_WEB_IDENTITY_TOKEN_FILE with AWS_ROLE_ARN nor AWS_CONTAINER_CREDENTIALS_FULL_URI is set")]
    Missing,
    /// It takes a person to fix.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unavailable(String),
}

/// Two are equal only if they share their keys, so a renewal changes no `Connection`.
#[derive(Clone)]
pub struct PodIdentity(Arc<Shared>);

struct Shared {
    /// Who is asked, for messages.
    issuer: &'static str,
    provider: Box<dyn ProvideCredentials>,
    held: Mutex<Option<Held>>,
    /// Locked while asking. When the last attempt ended, and how.
    asked: Arc<tokio::sync::Mutex<Asked>>,
}

type Asked = Option<(Instant, Result<(), IdentityError>)>;

struct Held {
    keys: Keys,
    renew_at: SystemTime,
    good_until: SystemTime,
}

impl Held {
    /// `None` for keys with no life left.
    fn new(keys: Keys, now: SystemTime) -> Option<Self> {
        let life = keys.expiry()?.duration_since(now).ok()?;
        Some(Self { keys, renew_at: now + life / 2, good_until: now + (life - EXPIRY_MARGIN.min(life / 4)) })
    }
}

impl PodIdentity {
    /// Sends nothing until keys are wanted.
    pub fn from_environment() -> Result<Self, IdentityError> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let is_set = |name| variable(name).is_some();
        let region = variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION"));
        let client = aws_smithy_http_client::Builder::new().tls_provider(tls::Provider::Rustls(CryptoMode::Ring));
        let config = ProviderConfig::empty()
            .with_region(Some(Region::new(region.unwrap_or_else(|| "us-east-1".into()))))
            .with_http_client(client.build_https())
            .with_sleep_impl(TokioSleep::new())
            .with_retry_config(RetryConfig::disabled());
        if is_set("AWS_WEB_IDENTITY_TOKEN_FILE") && is_set("AWS_ROLE_ARN") {
            Ok(Self::new("STS", WebIdentityTokenCredentialsProvider::builder().configure(&config).build()))
        } else if is_set("AWS_CONTAINER_CREDENTIALS_FULL_URI") {
            Ok(Self::new("the container endpoint", EcsCredentialsProvider::builder().configure(&config).build()))
        } else {
            Err(IdentityError::Missing)
        }
    }

    fn new(issuer: &'static str, provider: impl ProvideCredentials + 'static) -> Self {
        Self(Arc::new(Shared { issuer, provider: Box::new(provider), held: Mutex::default(), asked: Arc::default() }))
    }

    /// Renews the keys if that is due. It fails only when those in hand are about to expire, or there are none.
    pub async fn credentials(&self) -> Result<Credentials, IdentityError> {
        let renewal = self.renew(&mut *self.0.asked.lock().await).await;
        if !self.is_before(|held| held.good_until) {
            renewal?;
        }
        Ok(Credentials::Pod(self.clone()))
    }

    fn is_before(&self, time: fn(&Held) -> SystemTime) -> bool {
        self.0.held.lock().as_ref().is_some_and(|held| SystemTime::now() < time(held))
    }

    async fn renew(&self, asked: &mut Asked) -> Result<(), IdentityError> {
        if self.is_before(|held| held.renew_at) {
            return Ok(());
        }
        if let Some((_, outcome)) = asked.as_ref().filter(|(ended, _)| ended.elapsed() < SHORTEST_GAP) {
            return outcome.clone();
        }
        let outcome = self.ask().await.map(|held| *self.0.held.lock() = Some(held));
        if let Err(error) = &outcome {
            tracing::warn!(%error, "cannot get keys for the pod's identity");
        }
        *asked = Some((Instant::now(), outcome.clone()));
        outcome
    }

    async fn ask(&self) -> Result<Held, IdentityError> {
        let issuer = self.0.issuer;
        // The providers log the token and whole answers.
        let asking = self.0.provider.provide_credentials().with_subscriber(NoSubscriber::default());
        let answer = tokio::time::timeout(ASK_TIMEOUT, asking).await;
        let answer = answer.map_err(|_| IdentityError::Unavailable(format!("{issuer} did not answer in time")))?;
        Held::new(answer.map_err(|error| describe(issuer, &error))?, SystemTime::now())
            .ok_or_else(|| IdentityError::Unavailable(format!("{issuer} gave keys that have expired; check the clock")))
    }

    /// A request never waits for keys: that would widen the gap between a delete and the checks made before it.
    pub(super) fn keys(&self) -> Option<Keys> {
        if !self.is_before(|held| held.renew_at)
            && let Ok(mut asked) = self.0.asked.clone().try_lock_owned()
        {
            let identity = self.clone();
            tokio::spawn(async move { identity.renew(&mut asked).await });
        }
        self.0.held.lock().as_ref().map(|held| held.keys.clone())
    }
}

impl PartialEq for PodIdentity {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for PodIdentity {}

/// The errors' own text can quote an answer, so none of it is used.
fn describe(issuer: &str, error: &CredentialsError) -> IdentityError {
    use IdentityError::{Refused, Unavailable};
    let causes = || std::iter::successors(error.source(), |&cause| cause.source()).take(MAX_CAUSES);
    let is_plain = |code: &&str| code.len() <= MAX_CODE_LENGTH && code.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let from_sts = causes().find_map(|cause| cause.downcast_ref::<SdkError<AssumeRoleWithWebIdentityError>>());
    if let Some(code) = from_sts.and_then(ProvideErrorMetadata::code).filter(is_plain) {
        let class = if error.is_non_recoverable() { Refused } else { Unavailable };
        return class(format!("{issuer} answered {code}"));
    }
    if matches!(error, CredentialsError::InvalidConfiguration(_)) {
        return Refused(format!("the address or the token of {issuer} cannot be used"));
    }
    match causes().enumerate().find_map(|(depth, cause)| Some((depth, cause.downcast_ref::<io::Error>()?.kind()))) {
        // A connection's error lies deeper, inside the client's.
        Some((0, kind)) => Unavailable(format!("the token file cannot be read ({kind})")),
        Some((_, kind)) => Unavailable(format!("{issuer} cannot be reached ({kind})")),
        None => Unavailable(format!("{issuer} answered with no keys")),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use aws_credential_types::credential_fn::provide_credentials_fn;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn keys(id: &str, expiry: SystemTime) -> Keys {
        Keys::new(id, "secret", None, Some(expiry), "test")
    }

    /// One that holds keys of an hour's life that are this many minutes old, and the count of its requests.
    fn holding(minutes: u32, renews: bool) -> (PodIdentity, Arc<AtomicUsize>) {
        let count = Arc::new(AtomicUsize::new(0));
        let counter = count.clone();
        let provider = provide_credentials_fn(move || {
            counter.fetch_add(1, SeqCst);
            let answer = renews.then(|| keys("new", SystemTime::now() + HOUR));
            std::future::ready(answer.ok_or_else(|| CredentialsError::provider_error("a body")))
        });
        let (identity, issued) = (PodIdentity::new("STS", provider), SystemTime::now() - HOUR / 60 * minutes);
        *identity.0.held.lock() = Held::new(keys("old", issued + HOUR), issued);
        (identity, count)
    }

    fn signs_with(identity: &PodIdentity) -> String {
        identity.keys().unwrap().access_key_id().into()
    }

    #[tokio::test(start_paused = true)]
    async fn keys_are_kept_for_half_their_life() {
        let (identity, count) = holding(29, true);
        assert!(identity.credentials().await.is_ok());
        assert_eq!((signs_with(&identity).as_str(), count.load(SeqCst)), ("old", 0));
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_starts_a_renewal_and_does_not_wait_for_it() {
        let (identity, count) = holding(31, true);
        assert_eq!([signs_with(&identity), signs_with(&identity)], ["old", "old"]);
        tokio::time::sleep(SHORTEST_GAP).await;
        assert_eq!((signs_with(&identity).as_str(), count.load(SeqCst)), ("new", 1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_failed_renewal_counts_only_in_the_last_minute() {
        assert!(holding(58, false).0.credentials().await.is_ok());
        let error = IdentityError::Unavailable("STS answered with no keys".into());
        assert_eq!(holding(59, false).0.credentials().await, Err(error));
    }

    #[tokio::test(start_paused = true)]
    async fn many_callers_share_one_failed_attempt() {
        let (identity, count) = holding(60, false);
        for attempts in 1..=2 {
            let outcomes = futures::future::join_all((0..10).map(|_| identity.credentials())).await;
            assert_eq!((outcomes.iter().all(Result::is_err), count.load(SeqCst)), (true, attempts));
            tokio::time::sleep(SHORTEST_GAP).await;
        }
    }
}
