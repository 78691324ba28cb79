//! Descriptors of caller-owned memory, and their validated conversion to Rust types.

use std::ffi::{CStr, c_char, c_void};
use std::str::FromStr;

use wasserkern::{Destination, Error, MatrixView, Real, Result, View};

use crate::status::build_invalid_error;

/// An input matrix. Element (i, j) is `data[i * row_stride + j * col_stride]`. A zeroed struct means no matrix.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct wk_matrix {
    pub data: *const c_void,
    /// 32 for float, or 64 for double.
    pub bits: u32,
    pub rows: usize,
    pub cols: usize,
    pub row_stride: usize,
    pub col_stride: usize,
}

/// A row-major output buffer. `len` is the exact element count. A zeroed struct means that the output is not requested.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct wk_buffer {
    pub data: *mut c_void,
    /// 32 for float, or 64 for double.
    pub bits: u32,
    pub len: usize,
}

/// Describes a row-major matrix of floats.
#[unsafe(no_mangle)]
pub extern "C" fn wk_f32(data: *const f32, rows: usize, cols: usize) -> wk_matrix {
    wk_matrix { data: data.cast(), bits: 32, rows, cols, row_stride: cols, col_stride: 1 }
}

/// Describes a row-major matrix of doubles.
#[unsafe(no_mangle)]
pub extern "C" fn wk_f64(data: *const f64, rows: usize, cols: usize) -> wk_matrix {
    wk_matrix { data: data.cast(), bits: 64, ..wk_f32(std::ptr::null(), rows, cols) }
}

/// Describes an output buffer of `len` floats.
#[unsafe(no_mangle)]
pub extern "C" fn wk_out_f32(data: *mut f32, len: usize) -> wk_buffer {
    wk_buffer { data: data.cast(), bits: 32, len }
}

/// Describes an output buffer of `len` doubles.
#[unsafe(no_mangle)]
pub extern "C" fn wk_out_f64(data: *mut f64, len: usize) -> wk_buffer {
    wk_buffer { data: data.cast(), bits: 64, len }
}

/// Checks that `data` is non-null and aligned, and that `len` elements occupy at most `isize::MAX` bytes.
fn check_array<T>(name: &'static str, data: *const T, len: usize) -> Result<()> {
    match data {
        _ if data.is_null() => Err(build_invalid_error(name, "is null")),
        _ if !data.is_aligned() => Err(build_invalid_error(name, "is not aligned for its type")),
        _ if len > isize::MAX as usize / size_of::<T>() => {
            Err(build_invalid_error(name, format!("is larger than isize::MAX bytes ({len} elements)")))
        }
        _ => Ok(()),
    }
}

/// Borrows a required input array.
pub unsafe fn borrow_slice<'a, T>(name: &'static str, data: *const T, len: usize) -> Result<&'a [T]> {
    // SAFETY: the crate's pointer contract, and `check_array` for null, alignment and size.
    check_array(name, data, len).map(|()| unsafe { std::slice::from_raw_parts(data, len) })
}

/// Borrows a required output array.
pub unsafe fn borrow_slice_mut<'a, T>(name: &'static str, data: *mut T, len: usize) -> Result<&'a mut [T]> {
    // SAFETY: the crate's pointer contract, and `check_array` for null, alignment and size.
    check_array(name, data, len).map(|()| unsafe { std::slice::from_raw_parts_mut(data, len) })
}

/// Borrows an input array, or returns `None` if `data` is null.
pub unsafe fn borrow_optional_slice<'a, T>(
    name: &'static str,
    data: *const T,
    len: usize,
) -> Result<Option<&'a [T]>> {
    // SAFETY: the caller upholds the crate's pointer contract.
    (!data.is_null()).then(|| unsafe { borrow_slice(name, data, len) }).transpose()
}

pub fn require_non_null<T>(name: &'static str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| build_invalid_error(name, "is null"))
}

/// Reads a NUL-terminated string, or returns `default` if `pointer` is null.
pub unsafe fn read_string<'a>(pointer: *const c_char, default: &'a CStr) -> std::borrow::Cow<'a, str> {
    // SAFETY: the caller upholds the crate's pointer contract.
    if pointer.is_null() { default } else { unsafe { CStr::from_ptr(pointer) } }.to_string_lossy()
}

/// Parses `name`, or returns `T::default()` if it is null.
pub unsafe fn parse_or_default<T: FromStr<Err = Error> + Default>(name: *const c_char) -> Result<T> {
    // SAFETY: the caller upholds the crate's pointer contract.
    if name.is_null() { Ok(T::default()) } else { unsafe { read_string(name, c"") }.parse() }
}

pub fn build_bits_error(name: &'static str, bits: u32) -> Error {
    build_invalid_error(name, format!("bits is {bits}; it must be 32 or 64"))
}

/// The memory that a descriptor's `data` points to.
#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    Host,
    Device,
}

impl wk_matrix {
    pub unsafe fn to_view<'a>(self, name: &'static str) -> Result<View<'a>> {
        // SAFETY: the caller upholds the crate's pointer contract.
        unsafe { self.to_view_in(name, Memory::Host) }
    }

    pub unsafe fn to_optional_view<'a>(self, name: &'static str) -> Result<Option<View<'a>>> {
        // SAFETY: the caller upholds the crate's pointer contract.
        unsafe { self.to_optional_view_in(name, Memory::Host) }
    }

    pub unsafe fn to_view_in<'a>(self, name: &'static str, memory: Memory) -> Result<View<'a>> {
        // SAFETY: the caller upholds the crate's pointer contract.
        unsafe {
            match self.bits {
                32 => self.to_typed_view::<f32>(name, memory),
                64 => self.to_typed_view::<f64>(name, memory),
                0 if self.data.is_null() => Err(build_invalid_error(name, "is missing")),
                bits => Err(build_bits_error(name, bits)),
            }
        }
    }

    pub unsafe fn to_optional_view_in<'a>(
        self,
        name: &'static str,
        memory: Memory,
    ) -> Result<Option<View<'a>>> {
        // SAFETY: the caller upholds the crate's pointer contract.
        (self.bits != 0 || !self.data.is_null()).then(|| unsafe { self.to_view_in(name, memory) }).transpose()
    }

    unsafe fn to_typed_view<'a, T: Real>(self, name: &'static str, memory: Memory) -> Result<View<'a>> {
        let Self { data, rows, cols, row_stride, col_stride, .. } = self;
        if rows == 0 || cols == 0 {
            return MatrixView::<T>::new(&[], rows, cols).map(View::from);
        }
        let last_offset =
            (rows - 1).saturating_mul(row_stride).saturating_add((cols - 1).saturating_mul(col_stride));
        let (data, len) = (data.cast::<T>(), last_offset.saturating_add(1));
        if memory == Memory::Device {
            check_array(name, data, len)?;
            // SAFETY: the crate's pointer contract, and `check_array` for null and alignment.
            let view = unsafe {
                MatrixView::<T>::on_card(data.addr() as u64, (rows, cols), (row_stride, col_stride))
            };
            return Ok(view.into());
        }
        // SAFETY: the crate's pointer contract covers offsets `0..=last_offset`.
        let span = unsafe { borrow_slice(name, data, len) }?;
        MatrixView::strided(span, rows, cols, row_stride, col_stride).map(View::from)
    }
}

impl wk_buffer {
    /// Returns the buffer as a destination, or `None` if the output is not requested.
    pub unsafe fn to_destination<'a>(self, name: &'static str) -> Result<Option<Destination<'a>>> {
        // SAFETY: the caller upholds the crate's pointer contract.
        unsafe { self.to_destination_in(name, Memory::Host) }
    }

    pub unsafe fn to_destination_in<'a>(
        self,
        name: &'static str,
        memory: Memory,
    ) -> Result<Option<Destination<'a>>> {
        // SAFETY: the caller upholds the crate's pointer contract.
        unsafe {
            match self.bits {
                32 => self.to_typed_destination::<f32>(name, memory).map(Some),
                64 => self.to_typed_destination::<f64>(name, memory).map(Some),
                0 if self.data.is_null() => Ok(None),
                bits => Err(build_bits_error(name, bits)),
            }
        }
    }

    unsafe fn to_typed_destination<'a, T: Real>(
        self,
        name: &'static str,
        memory: Memory,
    ) -> Result<Destination<'a>> {
        let (data, len) = (self.data.cast::<T>(), self.len);
        // SAFETY: the crate's pointer contract, and `check_array` for null, alignment and size.
        unsafe {
            match memory {
                Memory::Host => borrow_slice_mut(name, data, len).map(Destination::from),
                Memory::Device => check_array(name, data, len)
                    .map(|()| Destination::on_card(data.addr() as u64, len, T::DTYPE)),
            }
        }
    }

    /// Calls `write` on the buffer if the output is requested. An error about `out` is reported under `name`.
    pub unsafe fn write_if_requested(
        self,
        name: &'static str,
        write: impl FnOnce(Destination<'_>) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller upholds the crate's pointer contract.
        unsafe { self.to_destination(name) }?.map_or(Ok(()), write).map_err(|error| match error {
            Error::Invalid { argument: "out", reason } => build_invalid_error(name, reason),
            error => error,
        })
    }
}
