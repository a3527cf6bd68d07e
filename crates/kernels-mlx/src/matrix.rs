//! Weight matrices on the device.

use mlx_rs::error::Exception;
use mlx_rs::transforms::eval;
use mlx_rs::{Array, Dtype};
use russet_checkpoint::{Encoding, Floats, Weight};

use crate::ops::{Result, dim, from_bytes, join, mlx_dtype, size};
use crate::quantized::{Format, Quantized};

/// On an M5, MLX 0.32.2's quantized product for sorted experts reads past a last, partial tile of this many columns
/// (ml-explore/mlx#4009).
const SORTED_TILE: usize = 64;

/// A weight matrix, or one for each expert: one product for each run of parts that share a format.
pub struct Matrix {
    blocks: Vec<Block>,
    bias: Option<Array>,
    dtype: Dtype,
    /// The number of outputs.
    pub(crate) height: usize,
}

enum Block {
    /// The second is a transposed view of the first.
    Dense {
        values: Array,
        transposed: Array,
    },
    Quantized(Quantized),
}

impl Matrix {
    /// Every float is cast to `dtype` now: one of a wider type would widen all the activations after it.
    pub(crate) fn load<'a>(parts: impl IntoIterator<Item = &'a Weight>, dtype: Dtype) -> Result<Self> {
        Self::load_each(&[parts.into_iter().collect()], &[], dtype)
    }

    /// Loads the parts of each expert.
    pub(crate) fn stack(experts: &[Vec<&Weight>], dtype: Dtype) -> Result<Self> {
        let kind = |part: &&Weight| (part.rows, part.columns, Format::of(&part.encoding));
        if !experts.iter().all(|parts| parts.iter().map(kind).eq(experts[0].iter().map(kind))) {
            return Err(Exception::custom("the experts of a layer differ in shape or quantization"));
        }
        Self::load_each(experts, &[dim(experts.len())], dtype)
    }

    /// `leading` is the shape of `matrices`.
    fn load_each(matrices: &[Vec<&Weight>], leading: &[i32], dtype: Dtype) -> Result<Self> {
        let (mut blocks, mut first) = (Vec::new(), 0);
        for run in matrices[0].chunk_by(|left, right| Format::of(&left.encoding) == Format::of(&right.encoding)) {
            let parts: Vec<_> = matrices.iter().flat_map(|parts| &parts[first..first + run.len()]).copied().collect();
            blocks.push(Block::load(&parts, leading, dtype)?);
            first += run.len();
        }
        let parts = || matrices.iter().flatten();
        let height = matrices[0].iter().map(|part| part.rows).sum();
        let bias = parts().any(|part| part.bias.is_some()).then(|| {
            let values: Vec<_> = parts().flat_map(|part| part.bias.clone().unwrap_or(vec![0.0; part.rows])).collect();
            let shape = [leading, &[1, dim(height)]].concat();
            let bias = Array::from_slice(&values, &shape).as_dtype(dtype)?;
            bias.eval().map(|()| bias)
        });
        Ok(Self { blocks, bias: bias.transpose()?, dtype, height })
    }

    pub(crate) fn multiply(&self, x: &Array) -> Result<Array> {
        let products = self.blocks.iter().map(|block| match block {
            Block::Dense { transposed, .. } => x.matmul(transposed),
            Block::Quantized(matrix) => matrix.multiply(x),
        });
        let product = join(products.collect::<Result<_>>()?, -1)?;
        match &self.bias {
            Some(bias) => product.add(bias),
            None => Ok(product),
        }
    }

    /// Multiplies each `[1, columns]` matrix of `x` by the one of a stack that `experts` names.
    pub(crate) fn multiply_by(&self, x: &Array, experts: &Array, sorted: bool) -> Result<Array> {
        let whole_tiles = size(x, x.ndim() - 1).is_multiple_of(SORTED_TILE);
        let products = self.blocks.iter().map(|block| match block {
            Block::Dense { transposed, .. } => mlx_rs::ops::gather_mm(x, transposed, None, experts, sorted),
            Block::Quantized(matrices) => matrices.multiply_by(x, experts, sorted && whole_tiles),
        });
        let product = join(products.collect::<Result<_>>()?, -1)?;
        match &self.bias {
            Some(biases) => product.add(biases.take_axis(experts, 0)?),
            None => Ok(product),
        }
    }

    /// The given rows of a matrix that was loaded from one part.
    pub(crate) fn rows(&self, rows: &Array) -> Result<Array> {
        match &self.blocks[0] {
            Block::Dense { values, .. } => values.take_axis(rows, 0),
            Block::Quantized(matrix) => matrix.rows(rows, self.dtype),
        }
    }
}

impl Block {
    fn load(parts: &[&Weight], leading: &[i32], dtype: Dtype) -> Result<Self> {
        let mut planes: [Vec<Array>; 3] = Default::default();
        for part in parts {
            let floats =
                |floats: &Floats| from_bytes(&floats.bytes, part.rows, mlx_dtype(floats.dtype))?.as_dtype(dtype);
            let codes = |codes| from_bytes(codes, part.rows, Dtype::Uint32);
            let arrays = match &part.encoding {
                Encoding::Dense(values) => vec![floats(values)?],
                Encoding::Affine(affine) => {
                    vec![codes(&affine.codes)?, floats(&affine.scales)?, floats(&affine.biases)?]
                }
                Encoding::Mxfp4(mx) => vec![codes(&mx.codes)?, from_bytes(&mx.exponents, part.rows, Dtype::Uint8)?],
            };
            planes.iter_mut().zip(arrays).for_each(|(plane, array)| plane.push(array));
        }
        let arrays = planes.into_iter().filter(|plane| !plane.is_empty()).map(|plane| {
            let whole = join(plane, 0)?;
            whole.reshape(&[leading, &[-1, whole.dim(1)]].concat())
        });
        let mut arrays: Vec<_> = arrays.collect::<Result<_>>()?;
        // Evaluating now frees the separate parts before the next matrix is read.
        eval(&arrays)?;
        if let Some(format) = Format::of(&parts[0].encoding) {
            return Ok(Self::Quantized(Quantized { format, arrays }));
        }
        let values = arrays.remove(0);
        let transposed = values.swap_axes(-1, -2)?;
        transposed.eval()?;
        Ok(Self::Dense { values, transposed })
    }
}
