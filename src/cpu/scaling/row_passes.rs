//! The passes of matrix scaling over a chunk of rows, with lanes along each row.
//!
//! Arrays with an element for each column are padded to whole vectors. Rows of the cost and the kernel need not be.

use crate::array::{CACHE_LINE, MatrixView, Output, Real, with_output};
use crate::cpu::simd::{Float, Simd, SimdVector, Vector, exp2, prefetch, vectorised};

/// The rows that share each load of `v` and each update of the column sums.
pub(super) const BLOCK_ROWS: usize = 4;
/// The size of the rows that are read twice in turn, first for their sums and then for the column sums. It is half of
/// the L1 cache, and for short rows holds enough of them to hide the latency of their divisions.
const PANEL_BYTES: usize = 16 << 10;
/// The terms that a lane accumulates in `T` before its sum moves into f64.
const MAX_LANE_TERMS: usize = 256;

/// The columns of one vector within a row. Bounds checks in the loops below would take as long as their arithmetic, so
/// each loop asserts its lengths once.
#[derive(Clone, Copy)]
struct Segment<I> {
    simd: I,
    start: usize,
    len: usize,
}

impl<I: Simd> Segment<I> {
    /// # Safety
    /// `row` must include this segment's columns.
    #[inline(always)]
    unsafe fn read<T: Float>(self, row: &[T]) -> SimdVector<I, T> {
        // SAFETY: the caller guarantees the range.
        self.simd.load_partial(unsafe { row.get_unchecked(self.start..self.start + self.len) })
    }

    /// # Safety
    /// `row` must include this segment's columns.
    #[inline(always)]
    unsafe fn write<T: Float>(self, value: SimdVector<I, T>, row: &mut [T]) {
        // SAFETY: the caller guarantees the range.
        value.store_partial(unsafe { row.get_unchecked_mut(self.start..self.start + self.len) })
    }

    /// The whole vector, for an array that is padded.
    #[inline(always)]
    fn pad<T: Float>(self) -> Self {
        Self { len: SimdVector::<I, T>::LANES, ..self }
    }
}

/// Evaluates `$body` for each [`Segment`] of `$columns`, which starts at a whole vector. The last may be partial.
macro_rules! for_each_segment {
    ($simd:expr, $columns:expr, $segment:ident => $body:block) => {{
        let (std::ops::Range { start, end }, lanes) = ($columns, SimdVector::<I, T>::LANES);
        for index in 0..(end - start) / lanes {
            let $segment = Segment { simd: $simd, start: start + index * lanes, len: lanes };
            $body
        }
        let len = (end - start) % lanes;
        if len > 0 {
            let $segment = Segment { simd: $simd, start: end - len, len };
            $body
        }
    }};
}

/// Panics unless each array has `column_count` elements, padded to whole vectors.
#[inline(always)]
fn assert_padded<I: Simd, T: Float>(arrays: &[&[T]], column_count: usize) {
    assert!(
        arrays.iter().all(|array| array.len() >= column_count.next_multiple_of(SimdVector::<I, T>::LANES))
    );
}

/// Lowers `minima` to the costs of each row with a positive weight in `a`.
pub(super) fn reduce_column_minima<I: Simd, T: Float>(
    simd: I,
    costs: MatrixView<'_, T>,
    a: &[T],
    minima: &mut [T],
) {
    assert_padded::<I, T>(&[minima], costs.cols());
    vectorised!(simd, {
        for i in (0..costs.rows()).filter(|&i| a[i] > T::zeroed()) {
            let row = costs.row(i);
            for_each_segment!(simd, 0..row.len(), segment => {
                let padded = segment.pad::<T>();
                // SAFETY: the segment is within `row`, and `assert_padded` checked `minima`.
                unsafe { padded.write(segment.read(row).min(padded.read(minima)), minima) };
            });
        }
    })
}

/// The rows of a kernel, each `stride` long, with their offsets.
pub(super) struct KernelRows<'a, T> {
    pub entries: &'a mut [T],
    pub stride: usize,
    pub alpha: &'a mut [T],
}

/// Writes `K` and `alpha`, and adds `Kᵀ exp(-alpha / eps)` to `sums`. `beta` is negative infinity for a column without
/// weight. `alpha` is zero for a row without weight, and infinite for one with an invalid cost or no finite one.
pub(super) fn exponentiate_rows<I: Simd, T: Float>(
    simd: I,
    (costs, a): (MatrixView<'_, T>, &[T]),
    (beta, scale): (&[T], f64),
    KernelRows { entries, stride, alpha }: KernelRows<'_, T>,
    sums: &mut [T],
) {
    let m = costs.cols();
    assert_padded::<I, T>(&[beta, sums], m);
    let is_padded = stride >= m.next_multiple_of(SimdVector::<I, T>::LANES);
    assert!(stride >= m);
    vectorised!(simd, {
        let (zero, scale) = (simd.splat_as::<T>(0.0), simd.splat_as::<T>(scale));
        for (i, (out, alpha)) in entries.chunks_exact_mut(stride).zip(alpha).enumerate() {
            let (row, mut row_max, mut checks) =
                (costs.row(i), zero.splat_like(f64::NEG_INFINITY), [zero; 2]);
            for_each_segment!(simd, 0..m, segment => {
                // SAFETY: the segment is within `row`, and `assert_padded` checked `beta`.
                let (beta, cost) = unsafe { (segment.pad::<T>().read(beta), segment.read(row)) };
                row_max = row_max.max(beta - cost);
                // The term is NaN at NaN and at negative infinity, and otherwise not negative. Two sums alternate.
                checks = [checks[1], checks[0] + (cost + cost.abs())];
            });
            let is_valid = !(checks[0] + checks[1]).reduce_sum().to_f64().is_nan();
            if a[i] == T::zeroed() || !is_valid {
                *alpha = T::from_f64(if is_valid { 0.0 } else { f64::INFINITY });
                out.fill(T::zeroed());
                continue;
            }
            let row_max = row_max.reduce_max();
            *alpha = T::from_f64(-row_max.to_f64());
            let row_max = simd.splat(row_max);
            let u = exp2(row_max * scale);
            let next_row = row.as_ptr().wrapping_add(costs.strides().0);
            for_each_segment!(simd, 0..m, segment => {
                prefetch(next_row.wrapping_add(segment.start));
                let padded = segment.pad::<T>();
                // SAFETY: the segment is within `row` and `out`, `is_padded` checked the whole vector of `out`, and
                // `assert_padded` checked the others.
                unsafe {
                    let kernel = exp2((padded.read(beta) - segment.read(row) - row_max) * scale);
                    if is_padded { padded } else { segment }.write(kernel, out);
                    padded.write(kernel.mul_add(u, padded.read(sums)), sums);
                }
            });
        }
    })
}

/// The block of rows from `first`. The last row is repeated to fill it.
#[inline(always)]
fn get_block<T>(kernel: &[T], stride: usize, first: usize) -> [&[T]; BLOCK_ROWS] {
    std::array::from_fn(
        #[inline(always)]
        |k| &kernel[((first + k) * stride).min(kernel.len() - stride)..][..stride],
    )
}

/// `u = a / Kv` for one block. A row without weight gets zero.
#[inline(always)]
fn scale_block<I: Simd, T: Float>(simd: I, rows: [&[T]; BLOCK_ROWS], v: &[T], a: &[T], u: &mut [T]) {
    let (lanes, stride, zero) = (SimdVector::<I, T>::LANES, rows[0].len(), simd.splat_as::<T>(0.0));
    assert_padded::<I, T>(&[v], stride);
    assert!(rows.iter().all(|row| row.len() == stride));
    let (mut totals, mut start) = ([T::MIN_NORMAL; BLOCK_ROWS], 0);
    while start < stride {
        let end = stride.min(start + 2 * lanes * MAX_LANE_TERMS);
        // Two sums for each row alternate, which hides the latency of the multiply-adds.
        let mut sums = [[zero; 2]; BLOCK_ROWS];
        let pair_count = (end - start) / (2 * lanes);
        for pair in 0..pair_count {
            #[allow(
                clippy::needless_range_loop,
                reason = "half is also an offset, and indexes the inner arrays"
            )]
            for half in 0..2 {
                let segment = Segment { simd, start: start + (2 * pair + half) * lanes, len: lanes };
                for k in 0..BLOCK_ROWS {
                    // SAFETY: the segment is within `stride`, for which the assertions checked the rows and `v`.
                    sums[k][half] = unsafe { segment.read(rows[k]).mul_add(segment.read(v), sums[k][half]) };
                }
            }
        }
        for_each_segment!(simd, start + pair_count * 2 * lanes..end, segment => {
            for k in 0..BLOCK_ROWS {
                // SAFETY: as above, and `v` is padded.
                sums[k][0] = unsafe { segment.read(rows[k]).mul_add(segment.pad::<T>().read(v), sums[k][0]) };
            }
        });
        for k in 0..BLOCK_ROWS {
            totals[k] += (sums[k][0] + sums[k][1]).reduce_sum().to_f64();
        }
        start = end;
    }
    for k in 0..BLOCK_ROWS {
        u[k] = T::from_f64(a[k].to_f64() / totals[k]);
    }
}

/// `u = a / Kv` and `sums = Kᵀu`, reading `kernel` from memory once. `a` and `u` are padded to whole blocks.
pub(super) fn scale_rows<I: Simd, T: Float>(
    simd: I,
    (kernel, stride): (&[T], usize),
    (v, a): (&[T], &[T]),
    u: &mut [T],
    sums: &mut [T],
) {
    assert_padded::<I, T>(&[sums], stride);
    vectorised!(simd, {
        let lanes = SimdVector::<I, T>::LANES;
        let panel_rows = (PANEL_BYTES / (BLOCK_ROWS * stride * size_of::<T>())).max(1) * BLOCK_ROWS;
        sums.fill(T::zeroed());
        for (panel, (u, a)) in u.chunks_mut(panel_rows).zip(a.chunks(panel_rows)).enumerate() {
            let first = panel * panel_rows;
            for (block, (u, a)) in u.chunks_exact_mut(BLOCK_ROWS).zip(a.chunks_exact(BLOCK_ROWS)).enumerate()
            {
                scale_block(simd, get_block(kernel, stride, first + block * BLOCK_ROWS), v, a, u);
            }
            // Memory would be idle while this panel is read from the cache, so the next is prefetched.
            let next_panel = kernel.as_ptr().wrapping_add((first + panel_rows) * stride);
            for (block, u) in u.chunks_exact(BLOCK_ROWS).enumerate() {
                let rows = get_block(kernel, stride, first + block * BLOCK_ROWS);
                let u = [simd.splat(u[0]), simd.splat(u[1]), simd.splat(u[2]), simd.splat(u[3])];
                let next_block = next_panel.wrapping_add(block * BLOCK_ROWS * stride);
                for_each_segment!(simd, 0..stride, segment => {
                    for line in 0..BLOCK_ROWS * lanes * size_of::<T>() / CACHE_LINE {
                        prefetch(next_block.wrapping_add(BLOCK_ROWS * segment.start).wrapping_byte_add(line * CACHE_LINE));
                    }
                    let padded = segment.pad::<T>();
                    // SAFETY: `get_block` gives rows of `stride` elements, and `assert_padded` checked `sums`.
                    unsafe {
                        let mut sum = padded.read(sums);
                        for k in 0..BLOCK_ROWS {
                            sum = segment.read(rows[k]).mul_add(u[k], sum);
                        }
                        padded.write(sum, sums);
                    }
                });
            }
        }
    })
}

/// The rows of a plan, and the kernel that they are computed from.
pub(super) enum PlanRows<'a, T> {
    /// The plan overwrites its kernel.
    InPlace(&'a mut [T]),
    Separate {
        kernel: &'a [T],
        stride: usize,
        plan: Output<'a>,
    },
}

/// `u = a / Kv`, and `P = mass · diag(u) K diag(v)` with `m` columns, while each block is in the cache.
pub(super) fn write_plan_rows<I: Simd, T: Float>(
    simd: I,
    mut rows: PlanRows<'_, T>,
    (v, a): (&[T], &[T]),
    u: &mut [T],
    (m, mass): (usize, f64),
) {
    assert_padded::<I, T>(&[v], m);
    vectorised!(simd, {
        let masses = simd.splat_as::<T>(mass);
        for (block, (u, a)) in u.chunks_exact_mut(BLOCK_ROWS).zip(a.chunks_exact(BLOCK_ROWS)).enumerate() {
            let first = block * BLOCK_ROWS;
            let (kernel, stride) = match &rows {
                PlanRows::InPlace(kernel) => (&**kernel, m),
                PlanRows::Separate { kernel, stride, .. } => (*kernel, *stride),
            };
            scale_block(simd, get_block(kernel, stride, first), v, a, u);
            for (i, &u) in (first..kernel.len() / stride).zip(&*u) {
                let factor = simd.splat(u);
                match &mut rows {
                    PlanRows::InPlace(plan) => {
                        let row = &mut plan[i * m..][..m];
                        let next_block = row.as_ptr().wrapping_add(BLOCK_ROWS * m);
                        for_each_segment!(simd, 0..m, segment => {
                            prefetch(next_block.wrapping_add(segment.start));
                            // SAFETY: `row` has `m` elements, and `assert_padded` checked `v`.
                            unsafe { segment.write(segment.read(row) * segment.pad::<T>().read(v) * factor * masses, row) };
                        });
                    }
                    PlanRows::Separate { kernel, plan, .. } if plan.dtype() == T::DTYPE => {
                        let (row, out) =
                            (&kernel[i * stride..][..m], &mut plan.reborrow().elements::<T>()[i * m..][..m]);
                        for_each_segment!(simd, 0..m, segment => {
                            // SAFETY: `row` and `out` have `m` elements, and `assert_padded` checked `v`.
                            unsafe { segment.write(segment.read(row) * segment.pad::<T>().read(v) * factor * masses, out) };
                        });
                    }
                    PlanRows::Separate { kernel, plan, .. } => with_output!(plan, plan => {
                        for ((out, entry), v) in plan[i * m..][..m].iter_mut().zip(&kernel[i * stride..]).zip(v) {
                            *out = Real::from_f64(entry.to_f64() * v.to_f64() * u.to_f64() * mass);
                        }
                    }),
                }
            }
        }
    })
}

/// `<diag(u) K diag(v), C>`.
pub(super) fn sum_transport_cost<I: Simd, T: Float>(
    simd: I,
    costs: MatrixView<'_, T>,
    (kernel, stride): (&[T], usize),
    (u, v): (&[T], &[T]),
) -> f64 {
    assert_padded::<I, T>(&[v], costs.cols());
    vectorised!(simd, {
        let (lanes, zero, mut total) = (SimdVector::<I, T>::LANES, simd.splat_as::<T>(0.0), 0.0);
        for (i, &u) in u.iter().enumerate().take(costs.rows()) {
            let (row, entries, u) = (costs.row(i), &kernel[i * stride..][..costs.cols()], simd.splat(u));
            for start in (0..row.len()).step_by(lanes * MAX_LANE_TERMS) {
                let mut sum = zero;
                for_each_segment!(simd, start..row.len().min(start + lanes * MAX_LANE_TERMS), segment => {
                    // SAFETY: `entries` is as long as `row`, and `assert_padded` checked `v`.
                    let (entry, cost) = unsafe { (segment.read(entries) * segment.pad::<T>().read(v) * u, segment.read(row)) };
                    sum = entry.mul_add(zero.select_less(entry, cost, zero), sum);
                });
                total += sum.reduce_sum().to_f64();
            }
        }
        total
    })
}
