//! A task's blockers in one file, which both the task and `sluice blockers` edit.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::folder;
use crate::api::blocker::LifecycleBlocker;

const KEPT_WHEN_RESOLVED: SignedDuration = SignedDuration::from_hours(24);

#[derive(Clone)]
pub struct BlockerFile(PathBuf);

impl BlockerFile {
    pub fn of_task(task: &Path) -> Self {
        Self(task.join("blockers.json"))
    }

    /// Every blocker of a state folder, each with its file. It needs no lock on the folder.
    pub fn all_in(state: &Path) -> anyhow::Result<Vec<(Self, LifecycleBlocker)>> {
        let tasks = fs::read_dir(folder::tasks(state));
        let mut all = Vec::new();
        for task in tasks.with_context(|| format!("{} is not a state folder of Sluice's", state.display()))? {
            let file = Self::of_task(&task?.path());
            all.extend(file.read()?.into_iter().map(|blocker| (file.clone(), blocker)));
        }
        all.sort_by_key(|(_, blocker)| (blocker.spec.bucket.clone(), blocker.spec.key.clone()));
        Ok(all)
    }

    pub fn read(&self) -> anyhow::Result<Vec<LifecycleBlocker>> {
        Ok(folder::read(&self.0)?.unwrap_or_default())
    }

    /// Adds the blocker, or replaces the version of it that was read. `None` if someone else has written it since.
    pub fn write(&self, mut blocker: LifecycleBlocker) -> anyhow::Result<Option<LifecycleBlocker>> {
        self.0.parent().map(fs::create_dir_all).transpose()?;
        let lock = File::create(self.0.with_extension("lock"))?;
        lock.lock()?;
        let mut all = self.read()?;
        let before = all.extract_if(.., |known| known.metadata.name == blocker.metadata.name).next();
        if before.is_some_and(|before| before.resource_version() != blocker.resource_version()) {
            return Ok(None);
        }
        let is_old = |time| Timestamp::now().duration_since(time) > KEPT_WHEN_RESOLVED;
        all.retain(|known| !known.status.as_ref().and_then(|status| status.resolved_time).is_some_and(is_old));
        blocker.metadata.resource_version = Some(uuid::Uuid::new_v4().simple().to_string());
        all.push(blocker.clone());
        folder::write(&self.0, &all).map(|()| Some(blocker))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_never_covers_one_that_it_has_not_seen() {
        let place = tempfile::tempdir().unwrap();
        let file = BlockerFile::of_task(&folder::tasks(place.path()).join("logs"));
        let new = LifecycleBlocker::new("one", Default::default());
        let stored = file.write(new.clone()).unwrap().unwrap();
        let answered = file.write(stored.clone()).unwrap().unwrap();
        assert_eq!([new, stored].map(|stale| file.write(stale).unwrap()), [None, None]);
        let found: Vec<_> = BlockerFile::all_in(place.path()).unwrap().into_iter().map(|(_, it)| it).collect();
        assert_eq!(found, [answered]);
    }
}
