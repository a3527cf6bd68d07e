//! Which files of a checkpoint matter.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::error::{AtPath, Error, Result};
use crate::fields::Fields;

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const PROCESSOR_CONFIG: &str = "processor_config.json";
pub(crate) const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// Where converters put an MTP head beside the weights.
pub(crate) const HEAD_FILES: [&str; 3] = ["mtp.safetensors", "mtp/weights.safetensors", "model-mtp.safetensors"];
const UNSHARDED: &str = "model.safetensors";

/// The names of the files directly in a folder or repository.
pub(crate) type Listing = BTreeSet<String>;

/// Lists `folder`. A link whose target has gone is left out.
pub(crate) fn list(folder: &Path) -> Result<Listing> {
    let entries = folder.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>).at(folder)?;
    let files = entries.into_iter().filter(|entry| entry.path().is_file());
    Ok(files.filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// The file that each tensor is said to be in. Published indexes are often stale or incomplete, so this only helps to
/// choose files; their own headers say what they hold.
#[derive(Debug, Default)]
pub(crate) struct Index(BTreeMap<String, String>);

impl Index {
    /// Empty if `folder` has no index.
    pub fn read(folder: &Path) -> Result<Self> {
        match Fields::read_if_present(&folder.join(INDEX))? {
            Some(fields) => Ok(Self(fields.get("weight_map")?.unwrap_or_default())),
            None => Ok(Self::default()),
        }
    }

    pub fn file_of(&self, tensor: &str) -> Option<&str> {
        self.0.get(tensor).map(String::as_str)
    }

    /// The files of `listing` that hold the weights. `origin` is the listed place, for errors.
    pub fn weight_files(&self, listing: &Listing, origin: &Path) -> Result<Listing> {
        let mut indexed: Listing = self.0.values().cloned().collect();
        // As in transformers, a whole file wins over shards that an earlier save left behind.
        if listing.contains(UNSHARDED) && !(indexed.contains(UNSHARDED) && indexed.is_subset(listing)) {
            return Ok([UNSHARDED.to_owned()].into());
        }
        let indexed_series: BTreeSet<_> = self.0.values().filter_map(|name| Series::of(name)).collect();
        let in_indexed_series = |name: &&String| Series::of(name).is_some_and(|of| indexed_series.contains(&of));
        indexed.extend(listing.iter().filter(in_indexed_series).cloned());

        let listed_series: BTreeSet<_> = listing.iter().filter_map(|name| Series::of(name)).collect();
        let whole = |series: &Series<'_>| {
            // GPT-OSS numbers its shards from zero.
            let listed = listing.iter().filter(|name| Series::of(name).as_ref() == Some(series));
            series.files().into_iter().chain(listed.cloned()).collect()
        };
        let numbered = listed_series.iter().filter(|series| ["model", UNSHARDED].contains(&series.stem)).map(whole);
        let mut first_missing = None;
        for files in std::iter::once(indexed).chain(numbered).filter(|files| !files.is_empty()) {
            let Some(missing) = files.difference(listing).next().cloned() else { return Ok(files) };
            first_missing.get_or_insert(missing);
        }
        Err(match first_missing {
            Some(name) => Error::file(&origin.join(name), "this shard of the weights is missing"),
            None => Error::file(origin, format!("there is no {UNSHARDED}; only safetensors weights are supported")),
        })
    }
}

/// Files named `STEM-00001-of-COUNT.safetensors` and so on.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Series<'a> {
    stem: &'a str,
    count: u16,
    digits: u8,
    count_as_written: &'a str,
}

impl<'a> Series<'a> {
    fn of(name: &'a str) -> Option<Self> {
        let (front, count_as_written) = name.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
        let (stem, number) = front.rsplit_once('-')?;
        Some(Self {
            stem,
            count: count_as_written.parse().ok()?,
            digits: number.len().try_into().ok()?,
            count_as_written,
        })
    }

    fn files(&self) -> Listing {
        let Self { stem, count, digits, count_as_written } = *self;
        let digits = usize::from(digits);
        (1..=count).map(|number| format!("{stem}-{number:0digits$}-of-{count_as_written}.safetensors")).collect()
    }
}
