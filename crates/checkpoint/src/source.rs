//! Telling a folder from a hub id.

use std::path::{Path, PathBuf};

use crate::OpenOptions;
use crate::error::{Error, Result};
use crate::layout::CONFIG;

/// The folder of `model`. A hub id is downloaded unless it is cached, and `check` may refuse it before its weights are.
#[cfg_attr(not(feature = "hub"), allow(unused_variables))]
pub(crate) fn locate(
    model: &str,
    options: &OpenOptions,
    needs_tokenizer: bool,
    check: impl Fn(&Path) -> Result<()>,
) -> Result<PathBuf> {
    match Source::parse(model)? {
        Source::Folder(folder) => Ok(folder.to_owned()),
        #[cfg(not(feature = "hub"))]
        Source::Hub(id) => {
            let problem = "no such folder, and hub ids need the `hub` feature of russet-checkpoint".to_owned();
            Err(Error::Hub { id: id.to_owned(), problem })
        }
        #[cfg(feature = "hub")]
        Source::Hub(id) => {
            let environment = crate::hub::Environment::read(|name| std::env::var(name).ok());
            crate::hub::Repository::new(id, &environment, options, needs_tokenizer).fetch(check)
        }
    }
}

/// Where a model is.
enum Source<'a> {
    Folder(&'a Path),
    /// `owner/name`, in characters that are safe in a URL and in a file name.
    Hub(&'a str),
}

impl<'a> Source<'a> {
    /// Anything that exists on disk is taken as a path.
    fn parse(model: &'a str) -> Result<Self> {
        let path = Path::new(model);
        let problem = if path.join(CONFIG).exists() {
            return Ok(Self::Folder(path));
        } else if path.is_dir() {
            "this folder has no config.json, so it is not a checkpoint"
        } else if path.exists() {
            "this is a file; give the folder that holds config.json and the safetensors weights"
        } else if model.split_once('/').is_some_and(|(owner, name)| is_id_part(owner) && is_id_part(name)) {
            return Ok(Self::Hub(model));
        } else if model.contains("://") {
            "this is a URL; give the model's hub id, which has the form OWNER/NAME"
        } else {
            "no such folder (a model on the hub is named OWNER/NAME)"
        };
        Err(Error::file(path, problem))
    }
}

/// The cache joins an id's parts with `--`, so the hub forbids that within them.
fn is_id_part(part: &str) -> bool {
    part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !part.contains("--")
}
