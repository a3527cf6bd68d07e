//! The backend for Apple's MLX: Metal on Apple Silicon, or MLX's CPU build on Linux with the `mlx` feature.
//! Anywhere else the crate is empty.
//!
//! The operations of a step build a graph. Submitting it starts an asynchronous evaluation, and the next step's graph
//! can be built on its unfinished results. A step that finds the device idle hands over its first layers early.

#![cfg(any(feature = "mlx", all(target_os = "macos", target_arch = "aarch64")))]

mod attention;
mod backend;
mod buffer;
mod delta;
mod device;
mod encoder;
mod flight;
mod formulas;
mod grid;
mod group;
mod history;
mod images;
mod layout;
mod matrix;
mod mlp;
mod norms;
mod ops;
mod quantized;
mod rotary;
mod select;
mod sight;
mod step;
mod store;

pub use backend::{MlxBackend, MlxOptions};
pub use device::MemoryUse;
