//! The GEMM microkernel, `out[i][j] = Σ_k op(a[i][k], b[j][k])`, whose tiles go to an epilogue in registers.
//!
//! The structure is that of BLIS (Van Zee and van de Geijn, 2015). A tile is `MR × NR`, with `NR` two SIMD vectors, so
//! each `k` loads two vectors of `b` and broadcasts one element from each of `MR` rows of `a`. `a` is row-major, and
//! `b` is packed into [`PackedPanels`].
//!
//! Cost tiles and the neighbour search call [`compute_pairwise`] with their own epilogues. Dense layers call
//! [`matmul()`], which adds cache blocking, threads and other tile shapes.

mod arithmetic;
mod blocking;
mod dense;
mod epilogue;
mod matmul;
mod pack;
mod panels;
mod rhs;
mod skinny;
mod sparse;

pub(crate) use arithmetic::{FmaArithmetic, with_arithmetic};
pub(crate) use matmul::matmul;
pub(crate) use pack::{copy_block, pack_b_block};
pub(crate) use panels::PackedPanels;
pub(crate) use rhs::pack_rhs;

use super::simd::{Float, Simd, SimdVector, Vector, lane_count};

/// The largest `MR` of any instruction set.
const MAX_MR: usize = 8;

/// The term that one pair of coordinates adds to an accumulator.
pub(crate) trait PairwiseOp {
    fn accumulate<V: Vector>(accumulator: V, a: V, b: V) -> V;
}

/// `a b`.
pub(crate) struct Product;
/// `(a - b)²`. Unlike the expanded square, it does not cancel for nearby points.
pub(crate) struct SquaredDifference;
/// `|a - b|`.
pub(crate) struct AbsoluteDifference;

impl PairwiseOp for Product {
    #[inline(always)]
    fn accumulate<V: Vector>(accumulator: V, a: V, b: V) -> V {
        a.mul_add(b, accumulator)
    }
}

impl PairwiseOp for SquaredDifference {
    #[inline(always)]
    fn accumulate<V: Vector>(accumulator: V, a: V, b: V) -> V {
        let difference = a - b;
        difference.mul_add(difference, accumulator)
    }
}

impl PairwiseOp for AbsoluteDifference {
    #[inline(always)]
    fn accumulate<V: Vector>(accumulator: V, a: V, b: V) -> V {
        accumulator + (a - b).abs()
    }
}

/// Computes `Σ_k P(a[i][k], b[j][k])` for the row-major `rows × k_len` matrix `a` and every column `j` of `b`, which
/// has the layout of [`PackedPanels`]. Calls `epilogue(i, first_column, accumulators)` for each row and panel.
///
/// Panels are the outer loop, so that one stays in cache for all rows of `a`.
#[inline(always)]
pub(crate) fn compute_pairwise<I: Simd, T: Float, P: PairwiseOp>(
    simd: I,
    a: &[T],
    rows: usize,
    (b, k_len): (&[T], usize),
    epilogue: impl FnMut(usize, usize, [SimdVector<I, T>; 2]),
) {
    compute_pairwise_strided::<I, T, P>(simd, (a, k_len), rows, (b, k_len), epilogue);
}

/// [`compute_pairwise`] for rows of `a` that start `stride` apart.
#[inline(always)]
#[allow(clippy::redundant_closure, reason = "the shim that calls a function item is not inlined")]
pub(crate) fn compute_pairwise_strided<I: Simd, T: Float, P: PairwiseOp>(
    simd: I,
    (a, stride): (&[T], usize),
    rows: usize,
    (b, k_len): (&[T], usize),
    mut epilogue: impl FnMut(usize, usize, [SimdVector<I, T>; 2]),
) {
    let nr = PackedPanels::<I, T>::NR;
    assert!(stride >= k_len && a.len() / stride >= rows);
    for (index, panel) in b.chunks_exact(nr * k_len).enumerate() {
        let b_columns = [panel.as_ptr(), panel[lane_count::<I, T>()..].as_ptr()];
        let mut first_row = 0;
        while first_row < rows {
            let a_rows = compute_row_pointers::<T, MAX_MR>(
                a.as_ptr().wrapping_add(first_row * stride),
                stride,
                rows - first_row,
            );
            // SAFETY: the assertion gives each of the `rows` rows `k_len` elements, `compute_row_pointers` clamps to
            // those rows, and `chunks_exact` gives the panel `k_len · NR` elements.
            let accumulators = unsafe {
                run_microkernel(
                    simd,
                    a_rows,
                    b_columns,
                    k_len,
                    #[inline(always)]
                    |accumulator, a, b| P::accumulate(accumulator, a, b),
                )
            };
            for (r, &accumulators) in accumulators.iter().enumerate().take(I::MR) {
                if first_row + r < rows {
                    epilogue(first_row + r, index * nr, accumulators);
                }
            }
            first_row += I::MR;
        }
    }
}

/// Pointers to a tile's rows. If `row_count < ROWS`, the last row is duplicated.
#[inline(always)]
fn compute_row_pointers<T, const ROWS: usize>(
    first_row: *const T,
    stride: usize,
    row_count: usize,
) -> [*const T; ROWS] {
    let mut a_rows = [first_row; ROWS];
    for (r, pointer) in a_rows.iter_mut().enumerate() {
        *pointer = first_row.wrapping_add(r.min(row_count - 1) * stride);
    }
    a_rows
}

/// `min(ROWS, I::MR)`.
const fn clamp_mr<I: Simd, const ROWS: usize>() -> usize {
    if ROWS < I::MR { ROWS } else { I::MR }
}

/// Accumulates a tile of `min(ROWS, MR)` rows by `VECTORS` vectors, as `k_len` rank-1 updates.
///
/// # Safety
/// Each of `a_rows` must be valid for `k_len` elements, and each of `b_columns` for a vector at every offset `k · NR`
/// with `k < k_len`.
#[inline(always)]
unsafe fn run_microkernel<I: Simd, T: Float, const ROWS: usize, const VECTORS: usize>(
    simd: I,
    a_rows: [*const T; ROWS],
    b_columns: [*const T; VECTORS],
    k_len: usize,
    accumulate: impl Fn(SimdVector<I, T>, SimdVector<I, T>, SimdVector<I, T>) -> SimdVector<I, T>,
) -> [[SimdVector<I, T>; VECTORS]; ROWS] {
    let mut b = [simd.splat_as::<T>(0.0); VECTORS];
    let mut accumulators = [b; ROWS];
    macro_rules! add_outer_product {
        ($k:expr) => {
            for v in 0..VECTORS {
                // SAFETY: both loops below keep `k < k_len`, for which the caller guarantees a vector.
                b[v] = unsafe { Vector::read(simd, b_columns[v].add($k * PackedPanels::<I, T>::NR)) };
            }
            for r in 0..clamp_mr::<I, ROWS>() {
                // SAFETY: `k < k_len`, and the caller guarantees `k_len` elements in each row.
                let a = simd.splat(unsafe { *a_rows[r].add($k) });
                for v in 0..VECTORS {
                    accumulators[r][v] = accumulate(accumulators[r][v], a, b[v]);
                }
            }
        };
    }
    // Without unrolling, the loop's own instructions cost a tenth of the throughput on AVX2.
    let mut k = 0;
    while k + 4 <= k_len {
        add_outer_product!(k);
        add_outer_product!(k + 1);
        add_outer_product!(k + 2);
        add_outer_product!(k + 3);
        k += 4;
    }
    for k in k..k_len {
        add_outer_product!(k);
    }
    accumulators
}
