//! The named tensors of safetensors files.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use memmap2::{Mmap, MmapOptions};
use safetensors::tensor::{SafeTensorError, SafeTensors, TensorInfo};

use crate::error::{AtPath, Error, Result};
use crate::layout::{self, Index};
use crate::{Dtype, Floats};

/// One safetensors file.
#[derive(Debug)]
struct Shard {
    path: PathBuf,
    file: File,
}

impl Shard {
    #[allow(unsafe_code)]
    fn map(&self, options: &MmapOptions) -> Result<Mmap> {
        // SAFETY: the map is read-only and only ever seen as bytes. As with any loader that maps its weights, the file
        // must not be rewritten in place while it is mapped; downloads only ever add files, by renaming.
        unsafe { options.map(&self.file) }.at(&self.path)
    }
}

/// By name.
pub(crate) type Tensors = BTreeMap<String, Tensor>;

/// A tensor whose bytes have not been read.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    name: String,
    info: TensorInfo,
    shard: Arc<Shard>,
    /// Where the shard's header ends.
    base: usize,
}

impl Tensor {
    pub fn error(&self, problem: impl Display) -> Error {
        Error::file(&self.shard.path, format!("tensor `{}` {problem}", self.name))
    }

    pub fn shape(&self) -> &[usize] {
        &self.info.shape
    }

    pub fn stored_bytes(&self) -> usize {
        self.info.data_offsets.1 - self.info.data_offsets.0
    }

    pub fn float_type(&self) -> Option<Dtype> {
        match self.info.dtype {
            safetensors::Dtype::BF16 => Some(Dtype::Bf16),
            safetensors::Dtype::F16 => Some(Dtype::F16),
            safetensors::Dtype::F32 => Some(Dtype::F32),
            _ => None,
        }
    }

    pub fn floats(&self, shape: &[usize]) -> Result<Floats> {
        let dtype = self.float_type().ok_or_else(|| self.wrong_type("BF16, F16 or F32"))?;
        Ok(Floats { dtype, bytes: self.bytes(shape)? })
    }

    /// Quantized codes, packed in 32-bit words.
    pub fn words(&self, shape: &[usize]) -> Result<Bytes> {
        if self.info.dtype == safetensors::Dtype::U32 { self.bytes(shape) } else { Err(self.wrong_type("U32")) }
    }

    /// MXFP4's exponents, or its codes as OpenAI packs them.
    pub fn octets(&self, shape: &[usize]) -> Result<Bytes> {
        if self.info.dtype == safetensors::Dtype::U8 { self.bytes(shape) } else { Err(self.wrong_type("U8")) }
    }

    /// Whether `other` has the same type and shape, but other values.
    pub fn differs_in_values(&self, other: &Self) -> Result<bool> {
        let is_alike = (self.info.dtype, self.shape()) == (other.info.dtype, other.shape());
        Ok(is_alike && self.bytes(self.shape())? != other.bytes(self.shape())?)
    }

    fn wrong_type(&self, expected: &str) -> Error {
        self.error(format!("has type {:?}, where {expected} is expected", self.info.dtype))
    }

    /// Each tensor has a map of its own, so its pages stop being resident as soon as a backend has repacked it.
    fn bytes(&self, shape: &[usize]) -> Result<Bytes> {
        if self.info.shape != shape {
            return Err(self.error(format!("has shape {:?}, but config.json implies {shape:?}", self.info.shape)));
        }
        let offset = (self.base + self.info.data_offsets.0) as u64;
        self.shard.map(MmapOptions::new().offset(offset).len(self.stored_bytes()).populate()).map(Bytes::from_owner)
    }
}

/// Reads the headers of the weight files in `folder`.
pub(crate) fn open(folder: &Path) -> Result<Tensors> {
    let index = Index::read(folder)?;
    let mut tensors = Tensors::new();
    for file_name in index.weight_files(&layout::list(folder)?, folder)? {
        for tensor in read_header(folder.join(&file_name))? {
            if let Some(earlier) = tensors.get(&tensor.name) {
                match index.file_of(&tensor.name) {
                    Some(indexed) if indexed == file_name => {}
                    Some(_) => continue,
                    None => return Err(tensor.error(format!("is also in {}", earlier.shard.path.display()))),
                }
            }
            tensors.insert(tensor.name.clone(), tensor);
        }
    }
    Ok(tensors)
}

/// Reads the header of one file.
pub(crate) fn open_file(path: &Path) -> Result<Tensors> {
    Ok(read_header(path.to_owned())?.into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect())
}

fn read_header(path: PathBuf) -> Result<Vec<Tensor>> {
    let shard = Arc::new(Shard { file: File::open(&path).at(&path)?, path });
    let bytes = shard.map(&MmapOptions::new())?;
    let (length, header) = SafeTensors::read_metadata(&bytes).map_err(|error| {
        let problem = match error {
            _ if bytes.starts_with(b"version https://git-lfs") => {
                "this is a Git LFS pointer, not the weights; run `git lfs pull`".to_owned()
            }
            SafeTensorError::HeaderTooSmall
            | SafeTensorError::InvalidHeaderLength
            | SafeTensorError::MetadataIncompleteBuffer => {
                format!("truncated or damaged: its header does not match its {} bytes; fetch it again", bytes.len())
            }
            other => format!("not a valid safetensors file: {other}"),
        };
        Error::file(&shard.path, problem)
    })?;
    let base = size_of::<u64>() + length;
    let tensor = |(name, info): (String, &TensorInfo)| Tensor { name, info: info.clone(), shard: shard.clone(), base };
    Ok(header.tensors().into_iter().map(tensor).collect())
}
