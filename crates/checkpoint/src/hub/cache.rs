//! One model's part of the hub cache.
//!
//! ```text
//! models--OWNER--NAME/blobs/ETAG                the contents of a file
//!                     snapshots/COMMIT/FILE     a link to its blob
//!                     refs/main                 a commit
//!                     listings/COMMIT.json      the files that the commit has
//!                     trees/COMMIT.json         the same with their hashes, from Python
//!                     .no_exist/COMMIT/FILE     a file that Python asked for in vain
//! .locks/models--OWNER--NAME/ETAG.lock          held while a blob is written
//! ```

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use serde_json::{Map, json};

use crate::error::{AtPath, Error, Result};
use crate::fields::Fields;
use crate::layout::Listing;

pub(super) struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(cache: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { root: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// The commit that `main` named when it was last fetched.
    pub fn main(&self) -> Option<String> {
        Some(fs::read_to_string(self.root.join("refs/main")).ok()?.trim().to_owned())
    }

    pub fn set_main(&self, commit: &str) -> Result<()> {
        self.put("refs", "main", commit)
    }

    /// The files that `commit` has on the hub, if anyone has noted them.
    pub fn listing(&self, commit: &str) -> Option<Listing> {
        ["listings", "trees"].into_iter().find_map(|folder| {
            let file = Fields::read(&self.root.join(format!("{folder}/{commit}.json"))).ok()?;
            Some(file.object("files").ok()??.object_keys().map(str::to_owned).collect())
        })
    }

    pub fn set_listing(&self, commit: &str, listing: &Listing) -> Result<()> {
        let files: Map<_, _> = listing.iter().map(|name| (name.clone(), json!({}))).collect();
        self.put("listings", &format!("{commit}.json"), &json!({"files": files}).to_string())
    }

    /// Whether Python found that `commit` has no file `name`.
    pub fn is_marked_absent(&self, commit: &str, name: &str) -> bool {
        self.root.join(".no_exist").join(commit).join(name).exists()
    }

    /// Writes a small file, which nobody sees in part.
    fn put(&self, folder: &str, name: &str, text: &str) -> Result<()> {
        let _lock = self.lock(name)?;
        let path = in_folder(self.root.join(folder), name)?;
        // Python would take any file in `refs` for a branch.
        let draft = self.root.join(format!("{name}.incomplete"));
        fs::write(&draft, text).at(&draft)?;
        fs::rename(&draft, &path).at(&path)
    }

    /// Puts the blob `etag` into a snapshot as `name`. Unless the blob is cached, `write` makes it at the path it is
    /// given, where an interrupted attempt may have left a beginning. Nobody sees a blob before it is whole.
    pub fn add(&self, commit: &str, name: &str, etag: &str, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let _lock = self.lock(etag)?;
        let blob = in_folder(self.root.join("blobs"), etag)?;
        if !blob.exists() {
            let draft = blob.with_added_extension("incomplete");
            write(&draft)?;
            fs::rename(&draft, &blob).at(&blob)?;
        }
        let (link, blobs) = match name.split_once('/') {
            Some((folder, name)) => (in_folder(self.snapshot(commit).join(folder), name)?, "../../../blobs"),
            None => (in_folder(self.snapshot(commit), name)?, "../../blobs"),
        };
        if !link.exists() {
            if link.is_symlink() {
                fs::remove_file(&link).at(&link)?;
            }
            std::os::unix::fs::symlink(Path::new(blobs).join(etag), &link).at(&link)?;
        }
        Ok(())
    }

    /// Excludes other threads and processes, Python's included, until the file is dropped.
    fn lock(&self, name: &str) -> Result<File> {
        let path = in_folder(self.locks.clone(), &format!("{name}.lock"))?;
        let file = File::create(&path).at(&path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                tracing::info!(lock = %path.display(), "waiting for another download of the same file");
                file.lock().at(&path)?;
            }
            Err(TryLockError::Error(error)) => return Err(Error::file(&path, error)),
        }
        Ok(file)
    }
}

/// The path of `name` in `folder`, which is created if need be.
fn in_folder(folder: PathBuf, name: &str) -> Result<PathBuf> {
    fs::create_dir_all(&folder).map_err(|error| {
        Error::file(&folder, format!("cannot write to the hub cache: {error}; set HF_HOME to a writable folder"))
    })?;
    Ok(folder.join(name))
}
