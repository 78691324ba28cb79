//! Packs blocks of the GEMM operands into the layouts that the microkernel reads.
//!
//! Both operands are viewed with `k` as the column index: `a` itself, and the transpose of `b`.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;

use super::PackedPanels;
use super::arithmetic::{Arithmetic, FmaArithmetic, WordVector};
use crate::array::{Dtype, MatrixView, Operand, Real, View};
use crate::cpu::simd::{Float, MAX_LANES, Simd, Vector, lane_count, transpose, vectorised};

/// Rows of `a`, or panels of `b`, that start `stride` words apart.
#[derive(Clone, Copy)]
pub(super) struct PackedBlock<'a, T> {
    pub words: &'a [T],
    pub stride: usize,
}

/// `operand` without a copy, if its elements are `T` and its rows or its columns are contiguous.
pub(super) fn try_borrow<T: Real>(operand: Operand<'_>) -> Option<MatrixView<'_, T>> {
    let Operand::Real(view) = operand else { return None };
    view.typed().filter(|view| view.has_contiguous_rows() || view.transposed().has_contiguous_rows())
}

/// `operand[rows, k_range]` as `T`. It is converted into `staging` if [`try_borrow`] fails.
pub(super) fn load_block<'a, T: Real>(
    operand: Operand<'a>,
    rows: Range<usize>,
    k_range: Range<usize>,
    staging: &'a mut [T],
) -> MatrixView<'a, T> {
    fn stage_block<'a, S: Copy, T: Real>(
        block: MatrixView<'_, S>,
        staging: &'a mut [T],
        convert_row: impl Fn(MatrixView<'_, S>, usize, &mut [T]),
    ) -> MatrixView<'a, T> {
        let is_column_major = block.strides().0 < block.strides().1;
        let block = if is_column_major { block.transposed() } else { block };
        let staging = &mut staging[..block.rows() * block.cols()];
        staging.chunks_exact_mut(block.cols()).enumerate().for_each(|(i, out)| convert_row(block, i, out));
        let staged =
            MatrixView::new(staging, block.rows(), block.cols()).expect("staging has the block's size");
        if is_column_major { staged.transposed() } else { staged }
    }
    fn convert_elements<S: Copy + Into<f64>, T: Real>(block: MatrixView<'_, S>, i: usize, out: &mut [T]) {
        if block.has_contiguous_rows() {
            out.iter_mut().zip(block.row(i)).for_each(|(out, &x)| *out = T::from_f64(x.into()));
        } else {
            out.iter_mut().enumerate().for_each(|(j, out)| *out = T::from_f64(block.get(i, j).into()));
        }
    }
    fn build_half_converter<S: Copy + Into<f64>, T: Real>(
        convert: impl Fn(&[S], &mut [f32]),
    ) -> impl Fn(MatrixView<'_, S>, usize, &mut [T]) {
        move |block, i, out| match T::DTYPE {
            Dtype::F32 if block.has_contiguous_rows() => convert(block.row(i), bytemuck::cast_slice_mut(out)),
            _ => convert_elements(block, i, out),
        }
    }
    let convert_bf16 = |row: &[half::bf16], out: &mut [f32]| {
        out.iter_mut().zip(row).for_each(|(out, x)| *out = f32::from_bits(u32::from(x.to_bits()) << 16));
    };
    match (try_borrow(operand), operand) {
        (Some(view), _) => view.slice_block(rows, k_range),
        (_, Operand::Real(View::F32(view))) => {
            stage_block(view.slice_block(rows, k_range), staging, convert_elements)
        }
        (_, Operand::Real(View::F64(view))) => {
            stage_block(view.slice_block(rows, k_range), staging, convert_elements)
        }
        (_, Operand::Bf16(view)) => {
            stage_block(view.slice_block(rows, k_range), staging, build_half_converter(convert_bf16))
        }
        (_, Operand::F16(view)) => stage_block(
            view.slice_block(rows, k_range),
            staging,
            build_half_converter(<[half::f16]>::convert_to_f32_slice),
        ),
    }
}

/// Packs `block` as rows of words, `stride` apart. The row count and `stride` of `out` must be padded to whole vectors.
/// The skinny kernel also uses this layout for `bᵀ`.
pub(super) fn pack_a_block<A: Arithmetic>(
    arithmetic: A,
    block: MatrixView<'_, A::Accumulator>,
    stride: usize,
    out: &mut [A::Accumulator],
) {
    vectorised!(arithmetic, {
        if block.has_contiguous_rows() {
            pack_lines::<A, true, false>(arithmetic, block, out, stride, |word| word);
        } else {
            pack_lines::<A, false, true>(arithmetic, block.transposed(), out, stride, |word| word);
        }
        arithmetic.round_words(&mut out[..block.rows() * stride]);
    });
}

/// Copies `block`, whose rows or columns are contiguous, to rows of `out` that start `stride` apart. The row count and
/// `stride` of `out` must be padded to whole vectors. Lanes past the last column are zeroed.
pub(crate) fn copy_block<I: Simd, T: Float>(simd: I, block: MatrixView<'_, T>, stride: usize, out: &mut [T]) {
    pack_a_block(FmaArithmetic::<I, T>::new(simd, T::DTYPE.into()), block, stride, out);
}

/// Packs `block`, which is `bᵀ`, as [`PackedPanels`] that start `stride` apart. Each panel's `k` must be padded to
/// whole vectors. Lanes past the last column are zeroed, but a vector entirely past it is not written.
pub(crate) fn pack_b_block<A: Arithmetic>(
    arithmetic: A,
    block: MatrixView<'_, A::Accumulator>,
    stride: usize,
    out: &mut [A::Accumulator],
) {
    vectorised!(arithmetic, {
        let nr = PackedPanels::<A::Simd, A::Accumulator>::NR;
        let compute_offset = |column: usize| column / nr * stride + column % nr;
        if block.transposed().has_contiguous_rows() {
            pack_lines::<A, false, false>(arithmetic, block.transposed(), out, nr, compute_offset);
        } else {
            pack_lines::<A, true, true>(arithmetic, block, out, nr, compute_offset);
        }
        arithmetic.round_words(&mut out[..block.rows().div_ceil(nr) * stride]);
    });
}

/// Packs `lines`, whose contiguous axis is `k` if `LINES_ALONG_K`, one `LANES × LANES` square of words at a time.
/// Output lines are `stride` apart, and transposed if `TRANSPOSE`. `compute_offset` locates a vector within one.
#[inline(always)]
fn pack_lines<A: Arithmetic, const LINES_ALONG_K: bool, const TRANSPOSE: bool>(
    arithmetic: A,
    lines: MatrixView<'_, A::Accumulator>,
    out: &mut [A::Accumulator],
    stride: usize,
    compute_offset: impl Fn(usize) -> usize,
) {
    let (lanes, source_stride) = (lane_count::<A::Simd, A::Accumulator>(), lines.strides().0);
    let (lines_per_word, elements_per_word) =
        if LINES_ALONG_K { (1, A::K_PER_WORD) } else { (A::K_PER_WORD, 1) };
    assert!(lines.has_contiguous_rows());
    for line in (0..lines.rows().div_ceil(lines_per_word)).step_by(lanes) {
        for position in (0..lines.cols().div_ceil(elements_per_word)).step_by(lanes) {
            let source =
                lines.data()[line * lines_per_word * source_stride + position * elements_per_word..].as_ptr();
            let remaining =
                (lines.rows() - line * lines_per_word, lines.cols() - position * elements_per_word);
            let full_extent = (lanes * lines_per_word, lanes * elements_per_word);
            let start = if TRANSPOSE {
                position * stride + compute_offset(line)
            } else {
                line * stride + compute_offset(position)
            };
            let out = &mut out[start..][..(lanes - 1) * stride + lanes];
            // SAFETY: `remaining` is the extent of `lines` from `source` on, the assertion checked that its rows are
            // contiguous, and the slicing of `out` checked its length. The first branch only makes the extent constant.
            unsafe {
                if remaining.0 >= full_extent.0 && remaining.1 >= full_extent.1 {
                    pack_square::<A, LINES_ALONG_K, TRANSPOSE>(
                        arithmetic,
                        (source, source_stride),
                        full_extent,
                        (out, stride),
                    );
                } else {
                    pack_square::<A, LINES_ALONG_K, TRANSPOSE>(
                        arithmetic,
                        (source, source_stride),
                        remaining,
                        (out, stride),
                    );
                }
            }
        }
    }
}

/// Packs one square of words, padded with zeros.
///
/// # Safety
/// `source` must be valid for `line_count` lines of `line_len` elements, `source_stride` apart. `out` must have
/// `(LANES - 1) · stride + LANES` elements.
#[inline(always)]
unsafe fn pack_square<A: Arithmetic, const LINES_ALONG_K: bool, const TRANSPOSE: bool>(
    arithmetic: A,
    (source, source_stride): (*const A::Accumulator, usize),
    (line_count, line_len): (usize, usize),
    (out, stride): (&mut [A::Accumulator], usize),
) {
    let (simd, lanes) = (arithmetic.simd(), lane_count::<A::Simd, A::Accumulator>());
    let mut words = [simd.splat_as::<A::Accumulator>(0.0); MAX_LANES];
    for (r, words) in words.iter_mut().enumerate().take(lanes) {
        let line = if LINES_ALONG_K { r } else { r * A::K_PER_WORD };
        let (second_line, second_offset) = if LINES_ALONG_K { (line, lanes) } else { (line + 1, 0) };
        let lens = [
            if line < line_count { line_len } else { 0 },
            if second_line < line_count { line_len.saturating_sub(second_offset) } else { 0 },
        ];
        // SAFETY: `lens` is zero past `line_count` and clamped to `line_len`, which the caller guarantees.
        let (first, second) = unsafe {
            let first =
                WordVector::<A>::read_partial(simd, source.wrapping_add(line * source_stride), lens[0]);
            let second = source.wrapping_add(second_line * source_stride + second_offset);
            (
                first,
                if A::K_PER_WORD == 2 { WordVector::<A>::read_partial(simd, second, lens[1]) } else { first },
            )
        };
        *words = if LINES_ALONG_K {
            arithmetic.pack_along_k(first, second)
        } else {
            arithmetic.pack_across_k(first, second)
        };
    }
    let words = if TRANSPOSE { transpose(words) } else { words };
    for (r, words) in words.iter().enumerate().take(lanes) {
        // SAFETY: `r < LANES`, and the caller guarantees the length of `out`.
        unsafe { words.write(out.as_mut_ptr().add(r * stride)) };
    }
}

/// Adds the sum of each row of `block` to `out`.
pub(super) fn add_row_sums<A: Arithmetic>(
    arithmetic: A,
    block: MatrixView<'_, A::Accumulator>,
    out: &mut [A::Accumulator],
) {
    let (simd, transposed) = (arithmetic.simd(), block.transposed());
    vectorised!(simd, {
        let lanes = lane_count::<A::Simd, A::Accumulator>();
        if transposed.has_contiguous_rows() {
            for line in 0..transposed.rows() {
                for (out, line) in out.chunks_mut(lanes).zip(transposed.row(line).chunks(lanes)) {
                    (simd.load_partial(out) + simd.load_partial(line)).store_partial(out);
                }
            }
        } else {
            for (i, out) in out.iter_mut().enumerate() {
                *out = A::Accumulator::from_f64(
                    block.row(i).iter().fold(out.to_f64(), |sum, x| sum + x.to_f64()),
                );
            }
        }
    });
}
