//! The state folder: JSON files that are replaced whole, an audit log, and a lock that one process holds.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::engine::audit::{Audit, Lines};
use crate::gateway::host_id;

const FORMAT: u32 = 1;

pub struct Folder {
    pub path: PathBuf,
    pub identity: Identity,
    pub audit: Arc<dyn Audit>,
    /// Equal for two processes only if they lock the same file.
    pub seat: String,
    _lock: File,
}

/// It is written once, and keeps one job's state from being taken for another's.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    format: u32,
    /// In words, with the endpoints.
    job: String,
    pub uid: String,
    pub created: jiff::Timestamp,
}

/// What no later run of a move may change.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Begun {
    pub route_bucket: Option<String>,
}

impl Folder {
    pub fn open(path: &Path, job: &str) -> anyhow::Result<Self> {
        let opening = || {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            let lock = File::create(path.join("lock"))?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => bail!("another sluice is running with it"),
                locked => locked?,
            }
            let identity = match read::<Identity>(&path.join("job.json"))? {
                Some(identity) => identity,
                None => {
                    let (uid, created) = (uuid::Uuid::new_v4().to_string(), jiff::Timestamp::now());
                    let identity = Identity { format: FORMAT, job: job.to_owned(), uid, created };
                    write(&path.join("job.json"), &identity).map(|()| identity)?
                }
            };
            ensure!(identity.format == FORMAT, "a newer sluice has written it");
            ensure!(identity.job == job, "it has the state of {}; choose another with --state-dir", identity.job);
            let log = File::options().create(true).append(true).open(path.join("audit.jsonl"))?;
            let seat = format!("{}-{}-{}", host_id(), lock.metadata()?.dev(), lock.metadata()?.ino());
            Ok(Self { path: path.to_owned(), identity, audit: Arc::new(Lines(log.into())), seat, _lock: lock })
        };
        opening().with_context(|| format!("cannot use the folder {}", path.display()))
    }

    /// The folder of one task: a bucket's, or a policy's. It is made when it is first written to.
    pub fn of_task(&self, name: &str) -> anyhow::Result<PathBuf> {
        let is_plain = |char: char| char.is_ascii_alphanumeric() || "._-".contains(char);
        let fits = name.starts_with(|char: char| char.is_ascii_alphanumeric()) && name.len() <= 255;
        ensure!(fits && name.chars().all(is_plain), "{name:?} must be letters, digits, dots, dashes and underscores");
        Ok(tasks(&self.path).join(name))
    }

    pub fn status_of(&self, task: &str) -> anyhow::Result<PathBuf> {
        Ok(self.of_task(task)?.join("status.json"))
    }

    /// `None` until a run has gone beyond planning.
    pub fn begun(&self) -> anyhow::Result<Option<Begun>> {
        read(&self.path.join("begun.json"))
    }

    pub fn begin(&self, begun: &Begun) -> anyhow::Result<()> {
        write(&self.path.join("begun.json"), begun)
    }
}

pub fn tasks(folder: &Path) -> PathBuf {
    folder.join("tasks")
}

/// `None` if there is no such file.
pub fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Option<T>> {
    let reading = || match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(None),
        bytes => Ok(Some(serde_json::from_slice(&bytes?)?)),
    };
    reading().with_context(|| format!("cannot read {}", path.display()))
}

/// Once it returns the file outlasts a power cut, and before that the old one is whole.
pub fn write(path: &Path, value: &impl Serialize) -> anyhow::Result<()> {
    let writing = || {
        let folder = path.parent().context("it is in no folder")?;
        fs::create_dir_all(folder)?;
        let mut draft = NamedTempFile::new_in(folder)?;
        draft.write_all(&serde_json::to_vec_pretty(value)?)?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        anyhow::Ok(File::open(folder)?.sync_all()?)
    };
    writing().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_serves_one_process_and_one_job() {
        let place = tempfile::tempdir().unwrap();
        let refusal = |job| format!("{:#}", Folder::open(place.path(), job).err().unwrap());
        let first = Folder::open(place.path(), "the move from a to b").unwrap();
        assert!(refusal("the move from a to b").ends_with("another sluice is running with it"));
        let (uid, seat) = (first.identity.uid.clone(), first.seat.clone());
        drop(first);
        assert!(refusal("the move from b to a").contains("it has the state of the move from a to b"));
        let again = Folder::open(place.path(), "the move from a to b").unwrap();
        assert_eq!((&again.identity.uid, &again.seat), (&uid, &seat));
        assert!(["..", "", "a/b", ".hidden"].into_iter().all(|name| again.of_task(name).is_err()));
    }
}
