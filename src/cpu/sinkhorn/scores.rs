//! Computes a block of scores, `bias[j] + scale · tile[i][j]`, together with each row's maximum.
//!
//! For points this is the epilogue of the GEMM microkernel, so the tile never goes to memory unscaled.

use std::ops::Range;

use super::cost_tiles::MAX_BLOCK_ROWS;
use crate::array::{MatrixView, Real};
use crate::cpu::gemm::{
    AbsoluteDifference, PackedPanels, PairwiseOp, Product, SquaredDifference, compute_pairwise,
};
use crate::cpu::simd::{Float, Simd, SimdVector, Vector, lane_count, vectorised};
use crate::geometry::Cost;

/// The size of the packed column points that is assumed to stay in the L2 cache.
const MAX_CACHED_BYTES: usize = 256 << 10;

/// All row points, and some columns with their bias.
#[derive(Clone, Copy)]
pub(super) struct ScoreOperands<'w, T> {
    pub cost: Cost,
    pub x: &'w [T],
    /// Laid out as [`PackedPanels`].
    pub y: &'w [T],
    pub dimension: usize,
    pub bias: &'w [T],
    pub scale: f64,
}

impl<T: Float> ScoreOperands<'_, T> {
    /// Writes a block's scores to `out`, and each row's maximum to `row_maxes`.
    pub fn compute_scores<I: Simd>(self, simd: I, block: Range<usize>, out: &mut [T], row_maxes: &mut [f64]) {
        let epilogue = ScoreEpilogue { simd, bias: self.bias, scale: T::from_f64(self.scale) };
        match self.cost {
            Cost::SqEuclidean | Cost::Cosine => {
                epilogue.score_points::<Product, false>(self, block, out, row_maxes)
            }
            Cost::Euclidean => epilogue.score_points::<SquaredDifference, true>(self, block, out, row_maxes),
            Cost::L1 => epilogue.score_points::<AbsoluteDifference, false>(self, block, out, row_maxes),
        }
    }
}

/// The epilogue that turns tiles into scores.
#[derive(Clone, Copy)]
pub(super) struct ScoreEpilogue<'b, I, T> {
    pub simd: I,
    pub bias: &'b [T],
    pub scale: T,
}

impl<I: Simd, T: Float> ScoreEpilogue<'_, I, T> {
    /// Scores one panel of one row, and updates the running `row_max`.
    #[inline(always)]
    fn score_panel(
        self,
        tile: [SimdVector<I, T>; 2],
        bias: &[T],
        out: &mut [T],
        row_max: &mut SimdVector<I, T>,
    ) {
        let (simd, lanes) = (self.simd, lane_count::<I, T>());
        let left = tile[0].mul_add(simd.splat(self.scale), simd.load(bias));
        let right = tile[1].mul_add(simd.splat(self.scale), simd.load(&bias[lanes..]));
        left.store(out);
        right.store(&mut out[lanes..]);
        *row_max = row_max.max(left.max(right));
    }

    /// The `row_max` of a row without a finite score. It is finite, so that subtracting it gives no NaN.
    #[inline(always)]
    fn get_initial_max(self) -> SimdVector<I, T> {
        self.simd.splat_as::<T>(T::MIN_FINITE)
    }

    fn score_points<P: PairwiseOp, const TAKES_SQRT: bool>(
        self,
        operands: ScoreOperands<'_, T>,
        block: Range<usize>,
        out: &mut [T],
        row_maxes: &mut [f64],
    ) {
        let (x, columns) =
            (&operands.x[block.start * operands.dimension..], (operands.y, operands.dimension));
        let (padded_cols, row_count) = (self.bias.len(), block.len());
        assert!(out.len() >= row_count * padded_cols && operands.y.len() <= padded_cols * operands.dimension);
        vectorised!(self.simd, {
            let mut lane_maxes = [self.get_initial_max(); MAX_BLOCK_ROWS];
            let lane_maxes = &mut lane_maxes[..row_count];
            // With few coordinates, a tile's setup takes longer than its products, unless its row count is a constant.
            // That order reads `y` once for each tile row, so it needs `y` in the L2 cache or a block of one tile row.
            let is_y_cached = size_of_val(operands.y) <= MAX_CACHED_BYTES || row_count == I::MR;
            let fixed_rows = if is_y_cached { row_count / I::MR * I::MR } else { 0 };
            for first_row in (0..fixed_rows).step_by(I::MR) {
                let (x, out) = (&x[first_row * operands.dimension..], &mut out[first_row * padded_cols..]);
                // SAFETY: the assertion above covers `y`, and these `MR` rows of `out`.
                unsafe {
                    self.score_tile_rows::<P, TAKES_SQRT>(
                        (x, columns),
                        out,
                        &mut lane_maxes[first_row..][..I::MR],
                    )
                };
            }
            if fixed_rows < row_count {
                let (x, out) = (&x[fixed_rows * operands.dimension..], &mut out[fixed_rows * padded_cols..]);
                // SAFETY: the assertion above covers `y`, and the remaining rows of `out`.
                unsafe {
                    self.score_tile_rows::<P, TAKES_SQRT>((x, columns), out, &mut lane_maxes[fixed_rows..])
                };
            }
            for (row_max, lane_maxes) in row_maxes.iter_mut().zip(lane_maxes) {
                *row_max = lane_maxes.reduce_max().to_f64();
            }
        });
    }

    /// Scores one row of `x` for each of `lane_maxes`.
    ///
    /// # Safety
    /// `columns` must have at most `bias.len()` columns, and `out` a row of that length for each of `lane_maxes`.
    #[inline(always)]
    unsafe fn score_tile_rows<P: PairwiseOp, const TAKES_SQRT: bool>(
        self,
        (x, columns): (&[T], (&[T], usize)),
        out: &mut [T],
        lane_maxes: &mut [SimdVector<I, T>],
    ) {
        let (padded_cols, nr) = (self.bias.len(), PackedPanels::<I, T>::NR);
        compute_pairwise::<I, T, P>(
            self.simd,
            x,
            lane_maxes.len(),
            columns,
            #[inline(always)]
            |r, j, [left, right]| {
                let (tile, start) = (
                    if TAKES_SQRT { [left.sqrt(), right.sqrt()] } else { [left, right] },
                    r * padded_cols + j,
                );
                // SAFETY: `compute_pairwise` passes whole panels of `columns` and `r < lane_maxes.len()`, for which the
                // caller guarantees `bias` and `out`.
                let (bias, out) =
                    unsafe { (self.bias.get_unchecked(j..j + nr), out.get_unchecked_mut(start..start + nr)) };
                self.score_panel(tile, bias, out, &mut lane_maxes[r]);
            },
        );
    }

    /// Scores a row of tiles, which may be unpadded, and returns its maximum.
    #[inline(always)]
    pub fn score_row(self, tile: &[T], out: &mut [T]) -> f64 {
        let nr = PackedPanels::<I, T>::NR;
        let vectorised_len = tile.len() / nr * nr;
        let mut row_max = self.get_initial_max();
        for ((tile, bias), out) in
            tile.chunks_exact(nr).zip(self.bias.chunks_exact(nr)).zip(out.chunks_exact_mut(nr))
        {
            self.score_panel(
                [self.simd.load(tile), self.simd.load(&tile[nr / 2..])],
                bias,
                out,
                &mut row_max,
            );
        }
        if vectorised_len < out.len() {
            out[vectorised_len..tile.len()].copy_from_slice(&tile[vectorised_len..]);
            self.score_in_place(vectorised_len, tile.len(), out, &mut row_max);
        }
        row_max.reduce_max().to_f64()
    }

    /// Scores the tiles in `row[start..end]`, and the padding after them.
    #[inline(always)]
    fn score_in_place(self, start: usize, end: usize, row: &mut [T], row_max: &mut SimdVector<I, T>) {
        let nr = PackedPanels::<I, T>::NR;
        row[end..].fill(T::zeroed());
        for (bias, out) in self.bias[start..].chunks_exact(nr).zip(row[start..].chunks_exact_mut(nr)) {
            self.score_panel([self.simd.load(out), self.simd.load(&out[nr / 2..])], bias, out, row_max);
        }
    }

    pub fn score_matrix<S: Real>(
        self,
        c: MatrixView<'_, S>,
        block: Range<usize>,
        out: &mut [T],
        row_maxes: &mut [f64],
    ) {
        let padded_cols = self.bias.len();
        vectorised!(self.simd, {
            if !c.has_contiguous_rows() {
                for j in 0..c.cols() {
                    for (r, i) in block.clone().enumerate() {
                        out[r * padded_cols + j] = T::from_f64(c.get(i, j).to_f64());
                    }
                }
            }
            for ((i, out), row_max) in block.zip(out.chunks_exact_mut(padded_cols)).zip(row_maxes) {
                if c.has_contiguous_rows() && S::DTYPE == T::DTYPE {
                    *row_max = self.score_row(bytemuck::cast_slice(c.row(i)), out);
                    continue;
                }
                if c.has_contiguous_rows() {
                    out.iter_mut().zip(c.row(i)).for_each(|(out, c)| *out = T::from_f64(c.to_f64()));
                }
                let mut lane_maxes = self.get_initial_max();
                self.score_in_place(0, c.cols(), out, &mut lane_maxes);
                *row_max = lane_maxes.reduce_max().to_f64();
            }
        });
    }
}
