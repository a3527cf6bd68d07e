//! Array operations that `mlx-rs` lacks, or offers only through indexing that adds calls and panics on errors.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;

use mlx_rs::error::Exception;
use mlx_rs::{Array, Dtype, Stream};
use mlx_sys::{mlx_array, mlx_stream};

pub(crate) type Result<T> = std::result::Result<T, Exception>;

/// A box within a four-dimensional array.
pub(crate) type Region = [Range<usize>; 4];

/// A size or an index as MLX takes it.
pub(crate) fn dim(size: usize) -> i32 {
    i32::try_from(size).expect("an axis has fewer than 2^31 entries")
}

/// The size of an axis.
pub(crate) fn size(x: &Array, axis: usize) -> usize {
    x.shape()[axis] as usize
}

/// MLX's name for a storage type.
pub(crate) fn mlx_dtype(dtype: russet_checkpoint::Dtype) -> Dtype {
    match dtype {
        russet_checkpoint::Dtype::Bf16 => Dtype::Bfloat16,
        russet_checkpoint::Dtype::F16 => Dtype::Float16,
        russet_checkpoint::Dtype::F32 => Dtype::Float32,
    }
}

/// Reshapes, with no call if the shape is right already.
pub(crate) fn shaped<const N: usize>(x: Array, shape: [usize; N]) -> Result<Array> {
    let shape = shape.map(dim);
    if x.shape() == shape { Ok(x) } else { x.reshape(&shape) }
}

/// Converts, with no call if the type is right already.
pub(crate) fn cast(x: Array, dtype: Dtype) -> Result<Array> {
    if x.dtype() == dtype { Ok(x) } else { x.as_dtype(dtype) }
}

/// Views of `N` equal parts of an axis.
pub(crate) fn split<const N: usize>(x: &Array, axis: i32) -> Result<[Array; N]> {
    Ok(x.split_equal(dim(N), axis)?.try_into().expect("there are as many parts as were asked for"))
}

/// A one-dimensional array of indices.
pub(crate) fn indices(values: impl IntoIterator<Item = usize>) -> Array {
    let values: Vec<i32> = values.into_iter().map(dim).collect();
    Array::from_slice(&values, &[dim(values.len())])
}

/// The indices that pick `rows` out of `0..total`, or `None` if they would change nothing.
pub(crate) fn picker(rows: Vec<usize>, total: usize) -> Option<Array> {
    (!rows.iter().copied().eq(0..total)).then(|| indices(rows))
}

/// Applies a [`picker`].
pub(crate) fn pick(x: Array, picker: Option<&Array>) -> Result<Array> {
    match picker {
        Some(rows) => x.take_axis(rows, 0),
        None => Ok(x),
    }
}

/// Concatenates, with no call for a single part.
pub(crate) fn join(parts: Vec<Array>, axis: i32) -> Result<Array> {
    match <[Array; 1]>::try_from(parts) {
        Ok([whole]) => Ok(whole),
        Err(parts) => mlx_rs::ops::concatenate(&parts, axis),
    }
}

/// Copies `rows` rows of little-endian values, which may be unaligned.
pub(crate) fn from_bytes(bytes: &[u8], rows: usize, dtype: Dtype) -> Result<Array> {
    let shape = [dim(rows), dim(bytes.len() / rows)];
    // SAFETY: the shape covers at most `bytes`, which MLX copies before it returns.
    unsafe { Array::from_raw_data(bytes.as_ptr().cast(), &shape, Dtype::Uint8) }.view_dtype(dtype)
}

/// A view of `region`. It keeps the whole of `x` alive.
pub(crate) fn slice(x: &Array, region: Region) -> Result<Array> {
    let [start, stop, step] = bounds(region);
    view(x, &start, &stop, &step)
}

/// A view of `range` along one axis, with no call if that is all of it.
pub(crate) fn narrow(x: &Array, axis: usize, range: Range<usize>) -> Result<Array> {
    if range == (0..size(x, axis)) {
        return Ok(x.clone());
    }
    let (mut start, mut stop) = (vec![0; x.ndim()], x.shape().to_vec());
    (start[axis], stop[axis]) = (dim(range.start), dim(range.end));
    view(x, &start, &stop, &vec![1; x.ndim()])
}

fn view(x: &Array, start: &[i32], stop: &[i32], step: &[i32]) -> Result<Array> {
    let x = x.as_ptr();
    // SAFETY: each pointer comes with its length.
    call("slice", |out, stream| unsafe {
        mlx_sys::mlx_slice(
            out,
            x,
            start.as_ptr(),
            start.len(),
            stop.as_ptr(),
            stop.len(),
            step.as_ptr(),
            step.len(),
            stream,
        )
    })
}

/// `x`, but evaluating it evaluates `writes` too.
pub(crate) fn after(x: &Array, writes: &[Array]) -> Result<Array> {
    let writes: Vec<_> = writes.iter().map(Array::as_ptr).collect();
    // SAFETY: the vectors are made here and freed once, and a result is read only if there is one.
    call("depends", |out, _| unsafe {
        let inputs = mlx_sys::mlx_vector_array_new_value(x.as_ptr());
        let writes = mlx_sys::mlx_vector_array_new_data(writes.as_ptr(), writes.len());
        let mut outputs = mlx_sys::mlx_vector_array_new();
        let mut status = mlx_sys::mlx_depends(&raw mut outputs, inputs, writes);
        if status == 0 {
            status = mlx_sys::mlx_vector_array_get(out, outputs, 0);
        }
        for vector in [inputs, writes, outputs] {
            mlx_sys::mlx_vector_array_free(vector);
        }
        status
    })
}

/// `x` with `region` replaced by `part`. MLX writes in place if nothing else refers to `x` by then.
pub(crate) fn replace(x: &Array, region: Region, part: &Array) -> Result<Array> {
    let [start, stop, step] = bounds(region);
    let (x, part) = (x.as_ptr(), part.as_ptr());
    // SAFETY: each pointer is to four integers.
    call("slice_update", |out, stream| unsafe {
        mlx_sys::mlx_slice_update(out, x, part, start.as_ptr(), 4, stop.as_ptr(), 4, step.as_ptr(), 4, stream)
    })
}

/// `x` with each of `parts` written at an index of axis 0 and an index of axis 2, in place like [`replace`].
///
/// The shape of `parts` is that of the indices followed by that of one part.
///
/// # Safety
///
/// Every part must lie within `x`: MLX does not check indices.
pub(crate) unsafe fn scatter(x: &Array, at: &[Array; 2], parts: &Array) -> Result<Array> {
    let (at, axes) = (at.each_ref().map(Array::as_ptr), [0, 2]);
    // SAFETY: there are two index arrays and two axes, and the vector is freed once, after its last use.
    call("scatter", |out, stream| unsafe {
        let at = mlx_sys::mlx_vector_array_new_data(at.as_ptr(), 2);
        let status = mlx_sys::mlx_scatter(out, x.as_ptr(), at, parts.as_ptr(), axes.as_ptr(), 2, stream);
        mlx_sys::mlx_vector_array_free(at);
        status
    })
}

fn bounds(region: Region) -> [[i32; 4]; 3] {
    [region.each_ref().map(|range| dim(range.start)), region.map(|range| dim(range.end)), [1; 4]]
}

/// Runs an operation of the C API that writes one array.
pub(crate) fn call(name: &str, operation: impl FnOnce(*mut mlx_array, mlx_stream) -> c_int) -> Result<Array> {
    let stream = Stream::thread_local_or_default();
    // SAFETY: this only makes an empty handle.
    let mut handle = unsafe { mlx_sys::mlx_array_new() };
    let status = operation(&raw mut handle, stream.as_ptr());
    // SAFETY: the handle, filled or still empty, has no other owner.
    let array = unsafe { Array::from_ptr(handle) };
    if status == 0 { Ok(array) } else { Err(Exception::custom(format!("{name} refused its arguments"))) }
}
