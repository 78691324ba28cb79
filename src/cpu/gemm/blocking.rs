//! The cache-blocking loops around the GEMM microkernel, for one task's rectangle of the output.
//!
//! For each block of `kc`, a task packs its `MC × kc` block of `a`, which stays in the L2 cache. It then packs
//! `kc × nc` blocks of `b` just before their use, while it prefetches the next. The names are those of BLIS (Van Zee
//! and van de Geijn, 2015), but `nc` is only a few panels, since each task packs `b` for itself.
//!
//! If `b` is prepacked, the roles are exchanged: a wide block of `b` stays in the L2 cache, and `MR` rows of `a` in the
//! L1 cache. Those are read in place, and the output is written in long runs.

use std::ops::Range;

use super::arithmetic::{Arithmetic, FmaArithmetic};
use super::epilogue::{Epilogue, TileRegion};
use super::pack::{PackedBlock, add_row_sums, load_block, pack_a_block, try_borrow};
use super::rhs::{RhsPacker, compute_panel_stride, compute_row_stride};
use super::sparse::SparseLhsKernel;
use super::{PackedPanels, dense, skinny};
use crate::array::MatrixView;
use crate::backend::{Matmul, Rhs};
use crate::cpu::context::CpuContext;
use crate::cpu::partition::split_range;
use crate::cpu::scratch::with_thread_scratch;
use crate::cpu::simd::MAX_LANES;
use crate::error::Result;

/// The maximum number of rows in a task, before rounding up to a multiple of `MR`.
pub(super) const MC: usize = 256;
/// The size of a packed block of `a`, for the L2 cache.
const A_BLOCK_BYTES: usize = 512 << 10;
/// The upper limit on `kc`, in words. It applies when `a` has few rows.
const MAX_KC_WORDS: usize = 2048;
/// The target size of a packed block of `b`, for the L1 cache. A block has at least one panel.
const B_BLOCK_BYTES: usize = 16 << 10;
/// The same for a prepacked `b`, for half of the smallest common L2 cache.
const PREPACKED_BLOCK_BYTES: usize = 256 << 10;
/// Rows that are a multiple of this many bytes apart share their L1 cache sets.
const CONFLICT_STRIDE_BYTES: usize = 2048;

pub(super) struct BlockedGemm<'a, A: Arithmetic> {
    arithmetic: A,
    matmul: &'a Matmul<'a>,
    epilogue: Epilogue<A::Accumulator>,
    k_len: usize,
    kc: usize,
    is_skinny: bool,
    /// Whether the microkernel reads `a` without packing it.
    reads_a_in_place: bool,
}

impl<'a, A: Arithmetic> BlockedGemm<'a, A> {
    const NR: usize = PackedPanels::<A::Simd, A::Accumulator>::NR;

    pub fn new(arithmetic: A, matmul: &'a Matmul<'a>, epilogue: Epilogue<A::Accumulator>) -> Self {
        let [rows, k_len, cols] = matmul.get_dimensions();
        let is_skinny = skinny::is_profitable::<A>(k_len, cols);
        let readable_a = try_borrow::<A::Accumulator>(matmul.a)
            .filter(|a| !arithmetic.needs_rounding_pass() && a.has_contiguous_rows());
        let reads_a_in_place = readable_a.is_some_and(|a| {
            let has_conflicts =
                (a.strides().0 * size_of::<A::Accumulator>()).is_multiple_of(CONFLICT_STRIDE_BYTES);
            let is_prepacked = matches!(matmul.b, Rhs::Packed(_));
            is_skinny
                || (A::K_PER_WORD == 1
                    && (cols <= 2 * Self::NR || rows == 1 || (is_prepacked && !has_conflicts)))
        });
        // The skinny kernel reads each row once, so its block of `a` need not stay in cache.
        let cached_rows = if is_skinny && reads_a_in_place { 1 } else { rows.min(MC) };
        let max_kc =
            (A_BLOCK_BYTES / size_of::<A::Accumulator>() / cached_rows).min(MAX_KC_WORDS) * A::K_PER_WORD;
        let kc = k_len.div_ceil(k_len.div_ceil(max_kc)).next_multiple_of(2 * MAX_LANES).min(k_len);
        Self { arithmetic, matmul, epilogue, k_len, kc, is_skinny, reads_a_in_place }
    }

    /// Computes `region`, and adds the sums of its rows of `a` to `row_sums`. Returns whether every result is finite.
    ///
    /// # Safety
    /// `region` must satisfy the contract of [`Epilogue::apply_and_store`].
    pub unsafe fn compute_region(
        &self,
        region: TileRegion,
        mut row_sums: Option<&mut [A::Accumulator]>,
        cpu: CpuContext<'_>,
    ) -> Result<bool> {
        let (arithmetic, a, rows) = (self.arithmetic, self.matmul.a, region.row..region.row + region.rows);
        // The skinny kernel reads unpacked numbers, and converts them to words in registers.
        let a_stride = compute_row_stride::<A>(self.kc * if self.is_skinny { A::K_PER_WORD } else { 1 });
        let compute_staging_len = |operand, row_count| {
            if try_borrow::<A::Accumulator>(operand).is_some() { 0 } else { row_count * self.kc }
        };
        let max_nc = self.choose_nc(region.rows).max(SparseLhsKernel::<A>::NR);
        let column_len = compute_row_stride::<A>(self.kc).max(compute_panel_stride::<A>(self.kc) / Self::NR);
        let [b_len, b_staging_len] = match self.matmul.b {
            Rhs::Plain(b) => [max_nc * column_len, compute_staging_len(b, max_nc)],
            Rhs::Packed(_) => [0, 0],
        };
        let a_len =
            if self.reads_a_in_place { 0 } else { region.rows.next_multiple_of(MAX_LANES) * a_stride };
        let lengths = [
            a_len,
            b_len,
            SparseLhsKernel::<A>::compute_scratch_len(region.rows, a_stride),
            compute_staging_len(a, region.rows),
            b_staging_len,
        ];

        with_thread_scratch(lengths, |[a_words, words, sparse_scratch, a_staging, staging]| {
            let (mut b, mut is_finite) = (RhsPacker { arithmetic, rhs: self.matmul.b, words, staging }, true);
            for k_range in split_range(0..self.k_len, self.kc) {
                cpu.poll_observer()?;
                let source = load_block(a, rows.clone(), k_range.clone(), a_staging);
                let a = self.prepare_a_block(source, a_stride, a_words);
                if let Some(row_sums_out) = &mut row_sums {
                    add_row_sums(arithmetic, source, row_sums_out);
                }
                let mut epilogue =
                    Epilogue { accumulate: self.epilogue.accumulate || k_range.start > 0, ..self.epilogue };
                if k_range.end < self.k_len {
                    (epilogue.bias, epilogue.relu, epilogue.mask) = (None, false, None);
                }
                // SAFETY: `region` is the caller's, under the same contract.
                is_finite &= unsafe {
                    match self.is_skinny {
                        true => skinny::compute_region(
                            arithmetic,
                            [a, b.get_rows(region.cols, k_range.clone())],
                            k_range.len(),
                            region,
                            &epilogue,
                        ),
                        false => self.run_macrokernel(a, &mut b, k_range, region, &epilogue, sparse_scratch),
                    }
                };
            }
            Ok(is_finite)
        })
    }

    /// The number of columns that the dense kernel takes at a time. A single row needs four panels for its `1 × 8`
    /// tile.
    fn choose_nc(&self, rows: usize) -> usize {
        let bytes =
            if matches!(self.matmul.b, Rhs::Packed(_)) { PREPACKED_BLOCK_BYTES } else { B_BLOCK_BYTES };
        let panels = bytes / size_of::<A::Accumulator>() / compute_panel_stride::<A>(self.kc);
        panels.max(if rows == 1 { 4 } else { 1 }) * Self::NR
    }

    /// Packs `source` into `words`, unless the microkernel reads it in place.
    fn prepare_a_block<'s>(
        &self,
        source: MatrixView<'s, A::Accumulator>,
        stride: usize,
        words: &'s mut [A::Accumulator],
    ) -> PackedBlock<'s, A::Accumulator> {
        if self.reads_a_in_place {
            return PackedBlock { words: source.data(), stride: source.strides().0 };
        }
        match self.is_skinny {
            true => pack_a_block(
                FmaArithmetic::new(self.arithmetic.simd(), self.matmul.precision),
                source,
                stride,
                words,
            ),
            false => pack_a_block(self.arithmetic, source, stride, words),
        }
        PackedBlock { words, stride }
    }

    /// Computes one `kc` block, with the sparse kernel where it is faster and the dense one elsewhere.
    ///
    /// # Safety
    /// `region` must satisfy the contract of [`Epilogue::apply_and_store`].
    unsafe fn run_macrokernel(
        &self,
        a: PackedBlock<'_, A::Accumulator>,
        b: &mut RhsPacker<'_, '_, A>,
        k_range: Range<usize>,
        region: TileRegion,
        epilogue: &Epilogue<A::Accumulator>,
        sparse_scratch: &mut [A::Accumulator],
    ) -> bool {
        let (word_count, nc) = (k_range.len().div_ceil(A::K_PER_WORD), self.choose_nc(region.rows));
        let mut sparse =
            SparseLhsKernel::new(self.arithmetic, a, [region.rows, word_count, region.cols], sparse_scratch);
        let (mut remaining, mut is_finite) = (region.col..region.col + region.cols, true);
        while !remaining.is_empty() {
            let sparse = sparse.as_mut().filter(|sparse| sparse.is_profitable(remaining.len()));
            let columns =
                split_off_front(&mut remaining, if sparse.is_some() { SparseLhsKernel::<A>::NR } else { nc });
            let (region, next_columns) = (
                TileRegion { col: columns.start, cols: columns.len(), ..region },
                split_off_front(&mut remaining.clone(), columns.len()),
            );
            // SAFETY: `columns` was split off the caller's column range, so `region` lies inside the caller's.
            is_finite &= unsafe {
                if let Some(sparse) = sparse {
                    sparse.compute_region(b, k_range.clone(), next_columns, region, epilogue)
                } else {
                    let prefetcher = b.build_prefetcher(next_columns, k_range.clone());
                    dense::compute_region(
                        self.arithmetic,
                        [a, b.get_panels(columns, k_range.clone())],
                        word_count,
                        region,
                        epilogue,
                        prefetcher,
                    )
                }
            };
        }
        is_finite
    }
}

/// Removes and returns up to `count` indices from the front of `range`.
fn split_off_front(range: &mut Range<usize>, count: usize) -> Range<usize> {
    let front = range.start..range.end.min(range.start + count);
    range.start = front.end;
    front
}
