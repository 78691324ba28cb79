//! The packed right operand of the microkernel.

use std::marker::PhantomData;
use std::ops::Range;

use super::copy_block;
use crate::array::MatrixView;
use crate::cpu::context::CpuContext;
use crate::cpu::partition::{Partition, split_range};
use crate::cpu::scratch::{DetachedBuffer, ScratchBuffer};
use crate::cpu::simd::{Float, Simd, lane_count};
use crate::error::Result;

/// Columns of `k_len` elements, laid out as `[panel][k][column in panel]`, and padded with zero columns.
pub(crate) struct PackedPanels<'a, I, T> {
    data: ScratchBuffer<'a, T>,
    k_len: usize,
    simd: PhantomData<I>,
}

impl<'a, I: Simd, T: Float> PackedPanels<'a, I, T> {
    /// The number of columns in a panel: two SIMD vectors.
    pub const NR: usize = 2 * lane_count::<I, T>();

    /// Packs `column_count` columns and pads them to `padded_cols`, a multiple of [`Self::NR`]. `write_columns` writes
    /// a range of columns contiguously. Its results are returned in column order.
    pub fn pack<R: Send>(
        column_count: usize,
        padded_cols: usize,
        k_len: usize,
        cpu: CpuContext<'a>,
        write_columns: impl Fn(Range<usize>, &mut [T]) -> R + Sync,
    ) -> Result<(Self, Vec<R>)> {
        assert!(k_len > 0 && column_count <= padded_cols && padded_cols.is_multiple_of(Self::NR));
        let mut data = cpu.scratch.acquire::<T>(padded_cols, k_len)?;
        let partition = Partition::with_alignment(padded_cols / Self::NR, (padded_cols * k_len) >> 15, 1);
        // Enough columns to amortise a call of `write_columns`, and few enough to stay in the L1 cache.
        let panels_per_batch = (256 / k_len).clamp(1, 16);
        let results =
            cpu.map_chunks(partition.zip_chunks(&mut data, Self::NR * k_len), |(panels, data)| {
                let mut columns = cpu.scratch.acquire::<T>(panels_per_batch * Self::NR, k_len)?;
                let batches = split_range(panels, panels_per_batch)
                    .zip(data.chunks_mut(panels_per_batch * Self::NR * k_len));
                let results = batches.map(|(panels, data)| {
                    let range = (panels.start * Self::NR).min(column_count)
                        ..(panels.end * Self::NR).min(column_count);
                    let (valid, padding) = columns[..data.len()].split_at_mut(range.len() * k_len);
                    padding.fill(T::zeroed());
                    let result = write_columns(range, valid);
                    Self::interleave_columns(&columns, data, k_len);
                    result
                });
                Ok(results.collect::<Vec<_>>())
            })?;
        Ok((Self { data, k_len, simd: PhantomData }, results.into_iter().flatten().collect()))
    }

    fn interleave_columns(columns: &[T], panels: &mut [T], k_len: usize) {
        let panel_len = Self::NR * k_len;
        for (columns, panel) in columns.chunks_exact(panel_len).zip(panels.chunks_exact_mut(panel_len)) {
            for (k, panel_row) in panel.chunks_exact_mut(Self::NR).enumerate() {
                for (j, out) in panel_row.iter_mut().enumerate() {
                    // SAFETY: `j < NR` and `k < k_len`, and `chunks_exact` gives `columns` `NR · k_len` elements.
                    *out = unsafe { *columns.get_unchecked(j * k_len + k) };
                }
            }
        }
    }

    pub fn k_len(&self) -> usize {
        self.k_len
    }

    /// The columns as rows that start `stride` apart, a multiple of the lane count. Each is padded with zeros.
    pub fn unpack<'c>(&self, simd: I, stride: usize, cpu: CpuContext<'c>) -> Result<ScratchBuffer<'c, T>> {
        let (data, k_len) = (&*self.data, self.k_len);
        let panel_count = data.len() / (Self::NR * k_len);
        let mut rows = cpu.scratch.acquire::<T>(panel_count * Self::NR, stride)?;
        let partition = Partition::with_alignment(panel_count, data.len() >> 17, 1);
        cpu.map_chunks(partition.zip_chunks(&mut rows, Self::NR * stride), |(panels, rows)| {
            for (index, rows) in panels.zip(rows.chunks_exact_mut(Self::NR * stride)) {
                let panel =
                    MatrixView::strided(&data[index * Self::NR * k_len..], Self::NR, k_len, 1, Self::NR)?;
                copy_block(simd, panel, stride, rows);
                rows.chunks_exact_mut(stride).for_each(|row| row[k_len..].fill(T::zeroed()));
            }
            Ok(())
        })?;
        Ok(rows)
    }

    /// See [`ScratchBuffer::detach`].
    pub fn detach(&mut self) -> DetachedBuffer {
        self.data.detach()
    }

    /// All panels. Element `k` of column `j` is at `get_offset(j) + k · NR`.
    #[inline(always)]
    pub fn as_slice(&self) -> &[T] {
        &self.data
    }

    #[inline(always)]
    pub fn get_offset(&self, column: usize) -> usize {
        Self::compute_offset(column, self.k_len)
    }

    /// [`Self::get_offset`] for any panels with this `k_len`.
    #[inline(always)]
    pub fn compute_offset(column: usize, k_len: usize) -> usize {
        column / Self::NR * Self::NR * k_len + column % Self::NR
    }
}
