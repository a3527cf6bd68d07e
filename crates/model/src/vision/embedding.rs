//! Pixels to the first rows of an encoder: a projection of each patch, plus a learned row for its place.

use std::ops::Range;

use russet_checkpoint::{Encoding, Grid, Image, Loader, Pixels, Vision, Weight};
use russet_kernels::{Encoder, Result};

use crate::Loaded;

pub struct Embedding<B: Encoder> {
    /// The convolution's kernel as it is stored, since its stride is its size.
    projection: B::Matrix,
    /// For each column of `projection`, the byte of a patch that it weighs.
    sources: Vec<usize>,
    /// `[position_side, position_side, hidden_size]`.
    positions: Vec<f32>,
}

impl<B: Encoder> Embedding<B> {
    /// `frames` is the length of the kernel's axis of time, if it has one.
    pub fn load(
        vision: &Vision,
        weights: &Loader<'_>,
        kernel: &str,
        frames: Option<usize>,
        positions: &str,
        backend: &mut B,
    ) -> Loaded<Self> {
        let (kernel, rows) = (weights.at(kernel), vision.hidden_size);
        let extent: Vec<_> = frames.into_iter().chain([vision.patch_size; 2]).collect();
        // PyTorch puts the channels first, and MLX last.
        let (torch_shape, mlx_shape) = ([&[rows, 3], &extent[..]].concat(), [&[rows], &extent[..], &[3]].concat());
        let channels_last = mlx_shape != torch_shape && kernel.shape("weight") == Some(&mlx_shape);
        let values = kernel.floats("weight", if channels_last { &mlx_shape } else { &torch_shape })?;
        let (area, per_channel) = (vision.patch_size.pow(2), extent.iter().product::<usize>());
        let bias = Some(kernel.values("bias", &[rows])?);
        let projection = Weight { rows, columns: 3 * per_channel, encoding: Encoding::Dense(values), bias };
        let source =
            |column| if channels_last { column % (3 * area) } else { column % area * 3 + column / per_channel };
        Ok(Self {
            sources: (0..projection.columns).map(source).collect(),
            projection: backend.load_matrix(&[projection])?,
            positions: weights.matrix(positions, vision.position_side.pow(2), rows)?.to_f32(),
        })
    }

    /// The width of a patch's input.
    pub fn inputs(&self) -> usize {
        self.sources.len()
    }

    /// The rows of some `patches` of one `frame`.
    pub fn apply(
        &self,
        vision: &Vision,
        backend: &mut B,
        image: &Image,
        frame: usize,
        patches: Range<usize>,
    ) -> Result<B::Tensor> {
        let Pixels { scale, offset, .. } = vision.pixels;
        let (patch_bytes, frame_bytes) = (3 * vision.patch_size.pow(2), image.pixels.len() / image.grid.frames());
        let bytes = &image.pixels[frame * frame_bytes..][patches.start * patch_bytes..patches.end * patch_bytes];
        let mut inputs = Vec::with_capacity(patches.len() * self.inputs());
        for patch in bytes.chunks_exact(patch_bytes) {
            inputs.extend(self.sources.iter().map(|&byte| f32::from(patch[byte]) * scale[byte % 3] + offset[byte % 3]));
        }
        let inputs = backend.upload(&inputs, self.inputs())?;
        let x = backend.linear(&inputs, &self.projection)?;
        let positions = backend.upload(&self.interpolate(vision, image.grid, patches), vision.hidden_size)?;
        backend.add(x, &positions)
    }

    /// Stretches the table of positions over a frame, corner to corner. A tile has the table's own size.
    fn interpolate(&self, vision: &Vision, grid: Grid, patches: Range<usize>) -> Vec<f32> {
        let Vision { position_side: side, hidden_size: width, merge, .. } = *vision;
        let neighbours = |index: usize, count: usize| {
            let place = (index * (side - 1)) as f32 / (count - 1).max(1) as f32;
            [(place as usize, 1.0 - place.fract()), (place as usize + 1, place.fract())]
        };
        let mut rows = vec![0.0; patches.len() * width];
        for (patch, sums) in patches.zip(rows.chunks_exact_mut(width)) {
            let (row, column) = grid.patch_place(patch, merge);
            for (y, y_share) in neighbours(row, grid.rows * merge) {
                for (x, x_share) in neighbours(column, grid.columns * merge) {
                    // A neighbour beyond the table's edge has no share.
                    let share = y_share * x_share;
                    if share > 0.0 {
                        let learned = &self.positions[(y * side + x) * width..][..width];
                        sums.iter_mut().zip(learned).for_each(|(sum, value)| *sum += share * value);
                    }
                }
            }
        }
        rows
    }
}
