//! Bringing one file into the cache.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::Path;

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use ring::digest;

use super::cache::Cache;
use super::client::{Client, RemoteFile};
use crate::error::{AtPath, Result};

const BUFFER_BYTES: usize = 1 << 20;
/// How many connections in a row may break without getting any further.
const ATTEMPTS: usize = 5;

/// Puts the file `name` into the snapshot of `commit`, unless it is there.
pub(super) fn fetch(client: &Client<'_>, cache: &Cache, commit: &str, name: &str, progress: bool) -> Result<()> {
    if cache.snapshot(commit).join(name).exists() {
        return Ok(());
    }
    let remote = client.locate(commit, name)?;
    cache.add(commit, name, &remote.etag, |draft| {
        tracing::info!(file = name, size = %HumanBytes(remote.size), "downloading");
        let bar = if progress { progress_bar(&remote) } else { ProgressBar::hidden() };
        transfer(client, &remote, draft, &bar)?;
        if !is_intact(&remote, draft).at(draft)? {
            fs::remove_file(draft).at(draft)?;
            return Err(client.error(format!("{name} arrived damaged, and was discarded; try again")));
        }
        Ok(())
    })
}

fn progress_bar(remote: &RemoteFile) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
    ProgressBar::new(remote.size)
        .with_style(style.expect("the template is valid"))
        .with_message(remote.name.clone())
        .with_finish(ProgressFinish::AndClear)
}

/// Extends `draft` to the size of `remote`, resuming wherever a connection breaks.
fn transfer(client: &Client<'_>, remote: &RemoteFile, draft: &Path, bar: &ProgressBar) -> Result<()> {
    let mut file = File::options().create(true).append(true).open(draft).at(draft)?;
    let mut cause = io::Error::from(io::ErrorKind::UnexpectedEof);
    let (mut furthest, mut attempts) = (0, 0);
    loop {
        let held = file.metadata().at(draft)?.len();
        if held >= remote.size {
            return file.sync_all().at(draft);
        }
        if held > furthest {
            (furthest, attempts) = (held, 0);
        }
        if attempts == ATTEMPTS {
            let (name, draft) = (&remote.name, draft.display());
            return Err(client.error(format!("downloading {name} to {draft} failed: {cause}; run again to resume")));
        }
        attempts += 1;
        let (body, start) = client.read(remote, held)?;
        file.set_len(start).at(draft)?;
        bar.set_position(start);
        bar.reset_eta();
        let mut body = BufReader::with_capacity(BUFFER_BYTES, bar.wrap_read(body.take(remote.size - start)));
        if let Err(error) = io::copy(&mut body, &mut file) {
            cause = error;
        }
    }
}

/// An etag is the SHA-256 of a large file, and git's id for a small one. A mirror may give the plain SHA-1 instead, or
/// something that is no hash.
fn is_intact(remote: &RemoteFile, draft: &Path) -> io::Result<bool> {
    let has_hash = |algorithm, prefix: &str| {
        let (mut file, mut hash) = (File::open(draft)?, digest::Context::new(algorithm));
        hash.update(prefix.as_bytes());
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = file.read(&mut buffer)? {
            hash.update(&buffer[..count]);
        }
        io::Result::Ok(hex(hash.finish()).eq_ignore_ascii_case(&remote.etag))
    };
    let sha1 = &digest::SHA1_FOR_LEGACY_USE_ONLY;
    match remote.etag.len() {
        64 => has_hash(&digest::SHA256, ""),
        40 => Ok(has_hash(sha1, &format!("blob {}\0", remote.size))? || has_hash(sha1, "")?),
        _ => Ok(draft.metadata()?.len() == remote.size),
    }
}

pub(super) fn hex(digest: digest::Digest) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
