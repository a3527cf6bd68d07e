//! Models from the Hugging Face hub, in the cache that its Python library uses.

mod cache;
mod client;
mod download;
mod environment;
#[cfg(test)]
mod mock;
mod snapshot;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use self::cache::Cache;
use self::client::Client;
pub use self::client::http_agent_config;
pub(crate) use self::environment::Environment;
use self::snapshot::{COMPANIONS, CONFIGS, Snapshot, TOKENIZER};
use crate::OpenOptions;
use crate::error::{Error, Result};
use crate::layout::{CONFIG, HEAD_FILES, Index};

/// One model on the hub, and its part of the cache.
pub(crate) struct Repository<'a> {
    client: Client<'a>,
    cache: Cache,
    options: &'a OpenOptions,
    offline: bool,
    required: &'static [&'static str],
}

impl<'a> Repository<'a> {
    /// An MTP head that is published by itself has no tokenizer.
    pub fn new(id: &'a str, environment: &'a Environment, options: &'a OpenOptions, needs_tokenizer: bool) -> Self {
        Self {
            client: Client::new(environment, id),
            cache: Cache::new(&environment.cache, id),
            options,
            offline: options.offline || environment.offline,
            required: if needs_tokenizer { &[CONFIG, TOKENIZER] } else { &[CONFIG] },
        }
    }

    /// The model's folder. Cached weights are used as they are, without asking the hub for newer ones. `check` sees the
    /// folder before weights are downloaded, and may refuse the model.
    pub fn fetch(&self, check: impl Fn(&Path) -> Result<()>) -> Result<PathBuf> {
        match self.cache.main().map(|commit| Snapshot::open(&self.cache, commit, self.required)) {
            Some(Ok(snapshot)) => self.complete(snapshot),
            _ if !self.offline => self.download(check),
            Some(Err(gap)) => {
                Err(self.client.error(format!("offline mode is on, and the cached copy is incomplete: {gap}")))
            }
            None => {
                let cache = self.cache.root().display();
                Err(self
                    .client
                    .error(format!("offline mode is on, and this is neither a folder nor cached in {cache}")))
            }
        }
    }

    /// Fetches what `snapshot` lacks. If that fails, it is still used unless it is known to have a harmful gap.
    fn complete(&self, snapshot: Snapshot) -> Result<PathBuf> {
        if !snapshot.may_have_gaps(&self.cache) {
            return Ok(snapshot.folder);
        }
        let Snapshot { commit, folder } = &snapshot;
        let fill = || {
            let (_, listing) = self.client.revision(commit)?;
            // A cache that is read-only may have all that it needs.
            self.cache.set_listing(commit, &listing).ok();
            snapshot.absent().filter(|name| listing.contains(*name)).try_for_each(|name| self.fetch_file(commit, name))
        };
        let cause = match (!self.offline).then(fill) {
            None => "offline mode is on".to_owned(),
            Some(Ok(())) => return Ok(snapshot.folder),
            Some(Err(Error::Hub { problem, .. })) => problem,
            Some(Err(other)) => other.to_string(),
        };
        let Some(name) = snapshot.harmful_gap(&self.cache) else { return Ok(snapshot.folder) };
        Err(self.client.error(format!(
            "the cached copy is incomplete, since it has no {name}, and {cause}. Start once with access to the hub; or, \
             to use the copy as it is, give {} as the model",
            folder.display()
        )))
    }

    /// Fetches one commit, wherever `main` moves meanwhile. Only then does the cache's `main` name it.
    fn download(&self, check: impl Fn(&Path) -> Result<()>) -> Result<PathBuf> {
        let (commit, listing) = self.client.revision("main")?;
        let folder = self.cache.snapshot(&commit);
        let require = |name: &str| match listing.contains(name) {
            true => Ok(()),
            false => Err(self.client.error(format!("the repository has no {name}, which is required"))),
        };
        let fetch_listed = |names: &[&str]| {
            names.iter().filter(|name| listing.contains(**name)).try_for_each(|name| self.fetch_file(&commit, name))
        };
        require(CONFIG)?;
        self.cache.set_listing(&commit, &listing)?;
        fetch_listed(&CONFIGS)?;
        check(&folder)?;
        self.required.iter().copied().try_for_each(require)?;
        // The weights come last, so the folder cannot be loaded before it has all the rest.
        fetch_listed(&COMPANIONS)?;
        let weight_files = Index::read(&folder)?.weight_files(&listing, Path::new(self.client.id))?;
        self.check_size(weight_files.iter().map(|name| Ok(self.client.locate(&commit, name)?.size)))?;
        fetch_listed(&HEAD_FILES)?;
        weight_files.iter().try_for_each(|name| self.fetch_file(&commit, name))?;
        self.cache.set_main(&commit)?;
        Ok(folder)
    }

    fn fetch_file(&self, commit: &str, name: &str) -> Result<()> {
        download::fetch(&self.client, &self.cache, commit, name, self.options.progress)
    }

    /// Refuses weights by the `sizes` of their files. Those to be quantized may be f32, which shrinks the most.
    fn check_size(&self, mut sizes: impl Iterator<Item = Result<u64>>) -> Result<()> {
        let Some(available) = self.options.memory_bytes else { return Ok(()) };
        let stored = sizes.try_fold(0, |sum: usize, size| Ok(sum.saturating_add(size? as usize)))?;
        let needed = self.options.quantize.map_or(stored, |bits| (stored / 32).saturating_mul(bits));
        if needed > available { Err(Error::TooLarge { needed, available }) } else { Ok(()) }
    }
}
