//! Large allocations that fail with an error instead of aborting.

use bytemuck::Zeroable;

use crate::error::{Error, Result};

pub(crate) const CACHE_LINE: usize = 64;

/// A zeroed `rows × cols` array whose pages are not committed until they are written.
pub(crate) fn allocate_zeroed<T: Zeroable>(
    rows: usize,
    cols: usize,
    purpose: &'static str,
) -> Result<Vec<T>> {
    let bytes = (rows as u128 * cols as u128).saturating_mul(size_of::<T>() as u128);
    let data = rows.checked_mul(cols).and_then(|len| bytemuck::try_zeroed_vec(len).ok());
    let mut data = data.ok_or(Error::Allocation { what: purpose, bytes })?;
    request_huge_pages(&mut data);
    Ok(data)
}

/// Page faults on 4 KiB pages take longer than computing the pages' contents. Huge pages take a tenth of that time.
#[cfg(target_os = "linux")]
pub(crate) fn request_huge_pages<T>(data: &mut [T]) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = data.as_mut_ptr().cast::<u8>();
    let offset = start.align_offset(HUGE_PAGE);
    let len = size_of_val(data).saturating_sub(offset) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: `offset + len` is at most the size of `data`, and this advice leaves its contents unchanged.
        unsafe { libc::madvise(start.add(offset).cast(), len, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn request_huge_pages<T>(_: &mut [T]) {}
