//! Tests that cross crates.

#![forbid(unsafe_code)]

pub mod agents;
pub mod faults;
pub mod matrix;
#[cfg(any(feature = "mlx", all(target_os = "macos", target_arch = "aarch64")))]
pub mod mlx;
pub mod models;
pub mod pictures;
pub mod reference;
pub mod teacher;
pub mod vision;
