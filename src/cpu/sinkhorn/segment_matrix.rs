//! A sparse matrix in block CSR format with `1 × LANES` blocks, whose rows are appended in parallel.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::cost_tiles::CostTiles;
use super::storage::MAX_KERNEL_BYTES;
use crate::cpu::partition::Partition;
use crate::cpu::scratch::ScratchBuffer;
use crate::cpu::simd::{Float, Simd, SimdVector, Vector, lane_count};
use crate::error::Result;

/// The capacity of an arena over its expected segment count. It covers the unused ends of extents.
const CAPACITY_FACTOR: f64 = 1.4;

/// The bytes for one stored segment: its values and its column index.
pub(super) const fn get_segment_bytes<I: Simd, T: Float>() -> usize {
    lane_count::<I, T>() * size_of::<T>() + size_of::<u32>()
}

/// The scalars of one row. Its values are relative to `row_max`.
#[derive(Clone, Copy, Default)]
pub(super) struct RowScale {
    pub row_max: f64,
    /// An upper bound on `2^(score - row_max)` over the entries that are not stored.
    pub max_omitted: f64,
}

#[derive(Clone, Copy, Default)]
struct RowHeader {
    first_segment: u32,
    /// Always even.
    segment_count: u32,
    scale: RowScale,
}

/// Receives a chunk's row range, and appends each of its rows in order.
type ChunkFiller<'f, T> = &'f (dyn Fn(Range<usize>, &mut RowWriter<'_, '_, T>) -> Result<()> + Sync);
/// A part of the arena: its first segment, its column indices and its values.
type Extent<'r, T> = (usize, &'r mut [u32], &'r mut [T]);

pub(super) struct SegmentMatrix<'a, I, T> {
    simd: I,
    padded_cols: usize,
    /// The first column of each segment, and its values. The columns of stored rows are at most `padded_cols - LANES`.
    arena: Option<(ScratchBuffer<'a, u32>, ScratchBuffer<'a, T>)>,
    headers: Vec<RowHeader>,
    /// The number of stored segments.
    pub segment_count: usize,
}

impl<'a, I: Simd, T: Float> SegmentMatrix<'a, I, T> {
    const LANES: usize = lane_count::<I, T>();

    pub fn new(tiles: &CostTiles<'a, I, T>) -> Self {
        let headers = vec![RowHeader::default(); tiles.row_count];
        Self { simd: tiles.simd, padded_cols: tiles.padded_cols, arena: None, headers, segment_count: 0 }
    }

    /// Replaces the rows by those that `fill_chunk` appends. Returns `false` if they exceed the memory budget, or an
    /// allocation fails.
    pub fn fill_rows(
        &mut self,
        tiles: &CostTiles<'a, I, T>,
        (partition, expected_segments): (Partition, f64),
        fill_chunk: ChunkFiller<'_, T>,
    ) -> Result<bool> {
        let segments_per_row = self.padded_cols / Self::LANES;
        // A chunk fills one extent before it claims another. It leaves an extent only when a row does not fit.
        let rows_per_extent = (512 / segments_per_row).max(4);
        let extent_len = segments_per_row * rows_per_extent;
        let max_extents = (tiles.row_count.div_ceil(rows_per_extent) + partition.chunk_count())
            .min(MAX_KERNEL_BYTES / get_segment_bytes::<I, T>() / extent_len);
        let expected_extents = (CAPACITY_FACTOR * expected_segments) as usize / extent_len;
        let mut extent_count = (expected_extents + 2 * partition.chunk_count()).min(max_extents);
        loop {
            let capacity = extent_count * extent_len;
            if self.arena.as_ref().is_none_or(|(columns, _)| columns.len() < capacity) {
                self.arena = None;
                let scratch = tiles.cpu.scratch;
                self.arena =
                    scratch.acquire(capacity, 1).ok().zip(scratch.acquire(capacity, Self::LANES).ok());
            }
            if self.fill_arena(tiles, (partition, extent_len), fill_chunk)? {
                return Ok(true);
            }
            if extent_count == max_extents {
                return Ok(false);
            }
            extent_count = max_extents;
        }
    }

    fn fill_arena(
        &mut self,
        tiles: &CostTiles<'a, I, T>,
        (partition, extent_len): (Partition, usize),
        fill_chunk: ChunkFiller<'_, T>,
    ) -> Result<bool> {
        self.headers.fill(RowHeader::default());
        let Some((columns, values)) = &mut self.arena else { return Ok(false) };
        // The assignment of extents to chunks depends on timing, but no summation order does.
        let extents =
            columns.chunks_exact_mut(extent_len).zip(values.chunks_exact_mut(extent_len * Self::LANES));
        let (extents, is_full) = (Mutex::new(extents.enumerate()), AtomicBool::new(false));
        let claim_extent = || {
            let extent = extents.lock().ok().and_then(|mut free| free.next());
            is_full.fetch_or(extent.is_none(), Ordering::Relaxed);
            extent.map(|(index, (columns, values))| (index * extent_len, columns, values))
        };
        let last_column = (self.padded_cols - Self::LANES) as u32;
        let counts =
            tiles.cpu.map_chunks(partition.zip_chunks(&mut self.headers, 1), |(rows, headers)| {
                let mut writer = RowWriter {
                    claim_extent: &claim_extent,
                    extent: (0, &mut [], &mut []),
                    headers: headers.iter_mut(),
                    last_column,
                    segment_count: 0,
                };
                if !is_full.load(Ordering::Relaxed) {
                    fill_chunk(rows, &mut writer)?;
                }
                Ok(writer.segment_count)
            })?;
        self.segment_count = counts.iter().sum();
        Ok(!is_full.into_inner())
    }

    #[inline(always)]
    pub fn iter_rows(&self, rows: Range<usize>) -> impl Iterator<Item = SegmentRow<'_, I, T>> {
        let (columns, values): (&[u32], &[T]) =
            self.arena.as_ref().map_or((&[], &[]), |(columns, values)| (columns, values));
        self.headers[rows].iter().map(move |header| {
            let (start, count) = (header.first_segment as usize, header.segment_count as usize);
            SegmentRow {
                simd: self.simd,
                scale: header.scale,
                padded_cols: self.padded_cols,
                columns: &columns[start..][..count],
                values: &values[start * Self::LANES..][..count * Self::LANES],
            }
        })
    }
}

/// Appends the rows of one chunk.
pub(super) struct RowWriter<'w, 'r, T> {
    claim_extent: &'w (dyn Fn() -> Option<Extent<'r, T>> + Sync),
    /// The unused remainder of the last claimed extent.
    extent: Extent<'r, T>,
    headers: std::slice::IterMut<'w, RowHeader>,
    last_column: u32,
    segment_count: usize,
}

impl<'r, T: Float> RowWriter<'_, 'r, T> {
    /// Appends a row with segments at `columns`, and returns its values for the caller to write. An odd count is padded
    /// by a segment of `padding`. `None` if the arena is full.
    #[inline(always)]
    pub fn append_row<I: Simd>(
        &mut self,
        padding: SimdVector<I, T>,
        columns: impl ExactSizeIterator<Item = u32>,
        scale: RowScale,
    ) -> Option<&'r mut [T]> {
        let (count, lanes) = (columns.len().next_multiple_of(2), lane_count::<I, T>());
        if self.extent.1.len() < count {
            self.extent = (self.claim_extent)()?;
        }
        let (start, free_columns, free_values) = &mut self.extent;
        let (indices, values) =
            (free_columns.split_off_mut(..count)?, free_values.split_off_mut(..count * lanes)?);
        if let Some(last) = count.checked_sub(1) {
            indices[last] = 0;
            padding.store(&mut values[last * lanes..]);
        }
        for (index, column) in indices.iter_mut().zip(columns) {
            *index = column.min(self.last_column);
        }
        *self.headers.next()? =
            RowHeader { first_segment: *start as u32, segment_count: count as u32, scale };
        (*start, self.segment_count) = (*start + count, self.segment_count + count);
        Some(values)
    }
}

/// One stored row.
#[derive(Clone, Copy)]
pub(super) struct SegmentRow<'c, I, T> {
    simd: I,
    pub scale: RowScale,
    padded_cols: usize,
    /// Each is at most `padded_cols - LANES`.
    columns: &'c [u32],
    values: &'c [T],
}

impl<I: Simd, T: Float> SegmentRow<'_, I, T> {
    /// The first column of each segment.
    #[inline(always)]
    pub fn get_columns(&self) -> &[u32] {
        self.columns
    }

    /// Calls `visit(parity, column, values)` for each segment.
    #[inline(always)]
    fn for_each_segment(self, mut visit: impl FnMut(usize, usize, SimdVector<I, T>)) {
        let lanes = lane_count::<I, T>();
        for (columns, values) in
            self.columns.as_chunks::<2>().0.iter().zip(self.values.chunks_exact(2 * lanes))
        {
            visit(0, columns[0] as usize, self.simd.load(values));
            visit(1, columns[1] as usize, self.simd.load(&values[lanes..]));
        }
    }

    /// Calls `visit(parity, values, gathered)` for each segment, with the elements of `dense` at its columns.
    #[inline(always)]
    pub fn zip_dense(self, dense: &[T], mut visit: impl FnMut(usize, SimdVector<I, T>, SimdVector<I, T>)) {
        assert!(dense.len() >= self.padded_cols);
        self.for_each_segment(
            #[inline(always)]
            |parity, column, values| {
                // SAFETY: `append_row` limits `column` to `padded_cols - LANES`, and the assertion checks that `dense`
                // has `padded_cols` elements.
                visit(parity, values, unsafe { Vector::read(self.simd, dense.as_ptr().add(column)) });
            },
        );
    }

    /// Adds `u K` to the first `padded_cols` sums and, if `WITH_SQUARES`, `w K²` to the next `padded_cols`.
    #[inline(always)]
    pub fn add_to_column_sums<const WITH_SQUARES: bool>(self, sums: &mut [T], [u, w]: [T; 2]) {
        assert!(sums.len() >= self.padded_cols * (1 + usize::from(WITH_SQUARES)));
        let (simd, sums) = (self.simd, sums.as_mut_ptr());
        let (u, w) = (simd.splat(u), simd.splat(w));
        self.for_each_segment(
            #[inline(always)]
            |_, column, kernel| {
                // SAFETY: `append_row` limits `column` to `padded_cols - LANES`, and the assertion checks the length of
                // both halves of `sums`.
                unsafe {
                    let sum = sums.add(column);
                    kernel.mul_add(u, Vector::read(simd, sum)).write(sum);
                    if WITH_SQUARES {
                        let square = sum.add(self.padded_cols);
                        (kernel * w).mul_add(kernel, Vector::read(simd, square)).write(square);
                    }
                }
            },
        );
    }
}
