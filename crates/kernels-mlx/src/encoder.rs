//! The [`Encoder`] implementation.

use std::ops::Range;

use mlx_rs::fast::scaled_dot_product_attention;
use mlx_rs::transforms::eval;
use mlx_rs::{Array, Dtype};
use russet_kernels::{Encoder, Gelu, NormSpec, Result};

use crate::MlxBackend;
use crate::backend::{Local, failure, local};
use crate::norms::LayerNorm;
use crate::ops::{self, dim, join, mlx_dtype, narrow, shaped, size, split};

/// The queries, keys and values of one image.
pub struct Patches {
    /// Each is `[1, heads, rows, width]`.
    qkv: [Array; 3],
}

impl Patches {
    fn new(qkv: Array, heads: usize, angles: Option<&[f32]>) -> ops::Result<Self> {
        let (rows, width) = (size(&qkv, 0), size(&qkv, 1) / (3 * heads));
        let mut x = shaped(qkv, [1, rows, 3 * heads, width])?;
        if let Some(angles) = angles {
            let angles = Array::from_slice(angles, &[rows, 1, width / 2].map(dim));
            let turned = turn(&narrow(&x, 2, 0..2 * heads)?, &angles)?;
            x = join(vec![turned, narrow(&x, 2, 2 * heads..3 * heads)?], 2)?;
        }
        let qkv = split(&x.swap_axes(1, 2)?, 1)?;
        eval(&qkv)?;
        Ok(Self { qkv })
    }

    fn attend(&self, rows: Range<usize>) -> ops::Result<Array> {
        let [queries, keys, values] = &self.qkv;
        let scale = (size(keys, 3) as f32).sqrt().recip();
        let result = scaled_dot_product_attention(narrow(queries, 2, rows.clone())?, keys, values, scale, None, None)?;
        result.swap_axes(1, 2)?.reshape(&[dim(rows.len()), -1])
    }
}

/// Turns the two halves of each head, in f32.
fn turn(heads: &Array, angles: &Array) -> ops::Result<Array> {
    let ([low, high], cosines, sines) = (split(heads, 3)?, angles.cos()?, angles.sin()?);
    let turned_low = low.multiply(&cosines)?.subtract(high.multiply(&sines)?)?;
    let turned_high = high.multiply(&cosines)?.add(low.multiply(&sines)?)?;
    join(vec![turned_low.as_dtype(heads.dtype())?, turned_high.as_dtype(heads.dtype())?], 3)
}

impl Encoder for MlxBackend {
    type LayerNorm = Local<LayerNorm>;
    type Patches = Local<Patches>;

    fn load_layer_norm(&mut self, norm: &NormSpec, bias: &[f32]) -> Result<Self::LayerNorm> {
        local(Ok(LayerNorm::load(norm, bias)))
    }

    fn upload(&mut self, values: &[f32], width: usize) -> Result<Self::Tensor> {
        let rows = Array::from_slice(values, &[values.len() / width, width].map(dim));
        local(rows.as_dtype(mlx_dtype(self.states.layout.dtype())))
    }

    fn download(&mut self, x: &Self::Tensor) -> Result<Vec<f32>> {
        let values = x.0.as_dtype(Dtype::Float32).and_then(|x| x.contiguous()).map_err(failure)?;
        values.eval().map_err(failure)?;
        Ok(values.as_slice().to_vec())
    }

    fn evaluate(&mut self, x: &Self::Tensor) -> Result<()> {
        x.0.eval().map_err(failure)
    }

    fn layer_norm(&mut self, x: &Self::Tensor, norm: &Self::LayerNorm) -> Result<Self::Tensor> {
        local(norm.0.apply(&x.0))
    }

    fn gelu(&mut self, x: Self::Tensor, form: Gelu) -> Result<Self::Tensor> {
        local(match form {
            Gelu::Exact => self.formulas.exact_gelu.of([&x.0]),
            Gelu::Tanh => self.formulas.tanh_gelu.of([&x.0]),
        })
    }

    fn reshape(&mut self, x: Self::Tensor, width: usize) -> Result<Self::Tensor> {
        local(x.0.reshape(&[-1, dim(width)]))
    }

    fn join_rows(&mut self, parts: Vec<Self::Tensor>) -> Result<Self::Tensor> {
        local(join(parts.into_iter().map(|part| part.0).collect(), 0))
    }

    fn patches(&mut self, qkv: Self::Tensor, heads: usize, angles: Option<&[f32]>) -> Result<Self::Patches> {
        local(Patches::new(qkv.0, heads, angles))
    }

    fn attend_all(&mut self, patches: &Self::Patches, rows: Range<usize>) -> Result<Self::Tensor> {
        local(patches.0.attend(rows))
    }
}
