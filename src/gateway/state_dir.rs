//! What a replica keeps on its own host: how to reach the pools when the API server cannot say, and a lock that shows
//! the replicas beside it whether it still runs.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

const POOLS: &str = "pools";
const REPLICAS: &str = "replicas";

pub struct StateDir {
    path: PathBuf,
    id: String,
    _lock: File,
}

impl StateDir {
    /// Only this user can read what it makes, since that has the pools' keys.
    pub fn open(path: PathBuf, id: &str) -> io::Result<Self> {
        for folder in [POOLS, REPLICAS] {
            DirBuilder::new().recursive(true).mode(0o700).create(path.join(folder))?;
        }
        // It is locked before it has the name that others look for.
        let lock = File::create(path.join(id))?;
        lock.lock()?;
        fs::rename(path.join(id), path.join(REPLICAS).join(id))?;
        Ok(Self { path, id: id.to_owned(), _lock: lock })
    }

    fn names(&self, folder: &str) -> Vec<String> {
        let files = fs::read_dir(self.path.join(folder)).into_iter().flatten().flatten();
        files.filter_map(|file| file.file_name().into_string().ok()).collect()
    }

    pub fn pools(&self) -> Vec<String> {
        self.names(POOLS)
    }

    pub fn pool<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.path.join(POOLS).join(file_name(name)?)).ok()?).ok()
    }

    pub fn keep_pool(&self, name: &str, settings: &impl Serialize) -> io::Result<()> {
        let (draft, name) = (self.path.join(&self.id), file_name(name).ok_or(io::ErrorKind::InvalidFilename)?);
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(&serde_json::to_vec(settings)?)?;
        fs::rename(draft, self.path.join(POOLS).join(name))
    }

    /// The ids of the replicas that have left their file and no longer hold its lock.
    pub fn killed(&self) -> Vec<String> {
        let is_free =
            |id: &String| File::open(self.path.join(REPLICAS).join(id)).is_ok_and(|file| file.try_lock().is_ok());
        self.names(REPLICAS).into_iter().filter(|id| *id != self.id).filter(is_free).collect()
    }

    pub fn forget(&self, id: &str) {
        // Another replica may have done so.
        drop(fs::remove_file(self.path.join(REPLICAS).join(id)));
    }
}

/// A pool's name comes from a route, which whoever has the store's keys can write.
fn file_name(name: &str) -> Option<&str> {
    Some(name).filter(|name| {
        !name.starts_with('.') && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
    })
}
