//! Finds the policy to undo and the others on its bucket, and says which of them would take a restored key again.

use anyhow::{Context, ensure};

use super::Args;
use crate::api::policy::{LifecyclePolicy, PolicySpec};
use crate::cli::input;
use crate::cli::plan::{Manifest, manifest};
use crate::core::history::History;
use crate::core::lifecycle::{Circumstances, Why};

pub struct Policies {
    pub own: Manifest,
    /// Those on the bucket that may delete now or once they are resumed, which can include `own`.
    acting: Vec<Manifest>,
}

impl Policies {
    pub async fn find(args: &Args) -> anyhow::Result<Self> {
        let (own, mut all) = match &args.filename {
            None => {
                let session = args.access.session(None).await?;
                let own = Manifest::try_from(session.get::<LifecyclePolicy>(&args.policy).await?)?;
                let all = session.all::<LifecyclePolicy>(false).await?;
                (own, all.into_iter().filter_map(|policy| Manifest::try_from(policy).ok()).collect())
            }
            Some(path) => {
                let (manifests, lacking) = (manifest::read(path)?, "give --bucket, since the manifest names none");
                let mut all = manifests.policies;
                if let Some(set) = manifests.sets.iter().find(|set| set.name == args.policy) {
                    let own = Manifest::try_from(set.policy_for(args.bucket.as_ref().context(lacking)?))?;
                    all.push(Manifest { name: args.policy.clone(), ..own });
                }
                let own = all.iter_mut().rfind(|policy| policy.name == args.policy);
                let own =
                    own.with_context(|| format!("{} has no policy or set named {}", input::name(path), args.policy))?;
                if own.spec.bucket.is_empty() {
                    own.spec.bucket = args.bucket.clone().context(lacking)?;
                }
                let bucket = &own.spec.bucket;
                ensure!(
                    args.bucket.iter().all(|given| given == bucket),
                    "the policy's bucket is {bucket}; leave out --bucket"
                );
                (own.clone(), all)
            }
        };
        let place = |spec: &PolicySpec| (spec.pool_ref.clone(), spec.bucket.clone());
        all.retain(|other| place(&other.spec) == place(&own.spec) && !other.spec.dry_run);
        Ok(Self { own, acting: all })
    }

    /// The name of each policy whose rules take one of these versions, with whether one does so at once.
    pub fn taking(&self, history: &History, at: &Circumstances<'_>) -> Vec<(String, bool)> {
        let taker = |Manifest { name, policy, .. }: &Manifest| {
            let verdict = policy.evaluate(history, at);
            let is_waiting = verdict.stays.iter().any(|stay| matches!(stay.why, Why::NotDue { .. }));
            // Whether these take it turns on the other keys.
            let may_rank =
                policy.enabled().any(|rule| rule.needs_listing() && history.key.starts_with(&rule.filter.prefix));
            let is_due = !verdict.actions.is_empty();
            (is_due || is_waiting || may_rank || !verdict.unread.is_empty()).then(|| (name.clone(), is_due))
        };
        self.acting.iter().filter_map(taker).collect()
    }
}
