//! What a cached revision lacks.
//!
//! Other programs share the cache. They fetch only the files that they want, in any order, and may be interrupted. So a
//! file that is not in a snapshot may or may not be in the repository.

use std::path::PathBuf;

use super::cache::Cache;
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::layout::{self, CONFIG, GENERATION_CONFIG, HEAD_FILES, INDEX, Index, PREPROCESSOR_CONFIG, PROCESSOR_CONFIG};

pub(super) const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";

/// The files that tell whether a model can be run.
pub(super) const CONFIGS: [&str; 4] = [CONFIG, GENERATION_CONFIG, PROCESSOR_CONFIG, PREPROCESSOR_CONFIG];
/// The other small files that loading and tokenizing read, where they exist.
pub(super) const COMPANIONS: [&str; 7] =
    [INDEX, TOKENIZER_CONFIG, "special_tokens_map.json", TEMPLATE, TOOL_TEMPLATE, PROCESSOR_TEMPLATE, TOKENIZER];

/// The cached files of one commit, among them all the weights.
pub(super) struct Snapshot {
    pub commit: String,
    pub folder: PathBuf,
}

impl Snapshot {
    /// The error names a weight file, or one of the `required`, that is missing.
    pub fn open(cache: &Cache, commit: String, required: &[&str]) -> Result<Self> {
        let folder = cache.snapshot(&commit);
        let listing = layout::list(&folder)?;
        if let Some(name) = required.iter().find(|name| !listing.contains(**name)) {
            return Err(Error::file(&folder.join(name), "missing"));
        }
        Index::read(&folder)?.weight_files(&listing, &folder)?;
        Ok(Self { commit, folder })
    }

    /// The files that Russet would read, and that are not here.
    pub fn absent(&self) -> impl Iterator<Item = &'static str> {
        CONFIGS.into_iter().chain(COMPANIONS).chain(HEAD_FILES).filter(|name| !self.folder.join(name).exists())
    }

    /// Whether the repository has one of those, or probably does.
    pub fn may_have_gaps(&self, cache: &Cache) -> bool {
        match cache.listing(&self.commit) {
            Some(listing) => self.absent().any(|name| listing.contains(name)),
            None => self.absent().any(|name| self.is_expected(name) && !cache.is_marked_absent(&self.commit, name)),
        }
    }

    /// An absent file that the repository is known to have, and without which the model may answer differently.
    pub fn harmful_gap(&self, cache: &Cache) -> Option<&'static str> {
        let listing = cache.listing(&self.commit)?;
        self.absent().find(|name| listing.contains(*name) && *name != INDEX && !HEAD_FILES.contains(name))
    }

    /// Whether most repositories with this snapshot's files have `name` too.
    fn is_expected(&self, name: &str) -> bool {
        match name {
            GENERATION_CONFIG | TOKENIZER_CONFIG => true,
            TEMPLATE => {
                !self.folder.join(PROCESSOR_TEMPLATE).exists()
                    && !Fields::read(&self.folder.join(TOKENIZER_CONFIG)).is_ok_and(|file| file.has("chat_template"))
            }
            _ => false,
        }
    }
}
