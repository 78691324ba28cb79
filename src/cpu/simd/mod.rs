//! The SIMD abstraction. Kernels are written once over [`Simd`] and [`Vector`], and dispatched at run time.
//!
//! A zero-sized token proves that its instruction set is present, and a vector can only be constructed from a token, so
//! every operation is safe. Generic code must be `#[inline(always)]` and run inside [`Simd::run_vectorised`], on each
//! thread. Otherwise it is compiled without the target features, and its intrinsics become slow function calls.

mod isa;
mod math;
mod portable;
mod shuffle;
pub(crate) mod special;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::{Add, Div, Mul, Sub};

pub use isa::Isa;
pub(crate) use isa::Token;
pub(crate) use math::{FloatFormat, UnaryOp, exp, exp2, exp2_each, log2, map_in_place};
pub(crate) use shuffle::{reduce_sum_each, transpose};
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::{Avx512, Avx512Bf16};

use crate::array::Real;

/// The maximum lane count of any vector.
pub(crate) const MAX_LANES: usize = 16;

/// A token for an instruction set.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    type F32: Vector<Elem = f32, Simd = Self>;
    type F64: Vector<Elem = f64, Simd = Self>;
    /// The rows of the GEMM microkernel's tile. Its `MR × 2` accumulator vectors must fit in registers.
    const MR: usize;

    /// Runs `body`, which should be an `#[inline(always)]` closure, compiled for this instruction set.
    fn run_vectorised<R>(self, body: impl FnOnce() -> R) -> R;

    #[inline(always)]
    fn splat<T: Float>(self, value: T) -> SimdVector<Self, T> {
        Vector::splat(self, value)
    }

    /// Every lane set to `value`, rounded to `T`.
    #[inline(always)]
    fn splat_as<T: Float>(self, value: f64) -> SimdVector<Self, T> {
        self.splat(T::from_f64(value))
    }

    /// Loads the first `LANES` elements of `source`.
    #[inline(always)]
    fn load<T: Float>(self, source: &[T]) -> SimdVector<Self, T> {
        let source = &source[..lane_count::<Self, T>()];
        // SAFETY: the slicing above checked that `source` has `LANES` elements.
        unsafe { Vector::read(self, source.as_ptr()) }
    }

    /// Loads up to `LANES` elements of `source`, and zeroes the remaining lanes.
    #[inline(always)]
    fn load_partial<T: Float>(self, source: &[T]) -> SimdVector<Self, T> {
        // SAFETY: `read_partial` reads at most `source.len()` elements.
        unsafe { Vector::read_partial(self, source.as_ptr(), source.len()) }
    }

    /// Loads one f64 vector from the first elements of `source`.
    #[inline(always)]
    fn load_as_f64<T: Real>(self, source: &[T]) -> Self::F64 {
        let mut promoted = [0.0; MAX_LANES];
        for (promoted, value) in promoted.iter_mut().zip(&source[..Self::F64::LANES]) {
            *promoted = value.to_f64();
        }
        self.load(&promoted)
    }

    /// Rounds `value` to `T`, into the first elements of `destination`.
    #[inline(always)]
    fn store_from_f64<T: Real>(self, value: Self::F64, destination: &mut [T]) {
        let mut lanes = [0.0; MAX_LANES];
        value.store(&mut lanes);
        for (out, value) in destination[..Self::F64::LANES].iter_mut().zip(lanes) {
            *out = T::from_f64(value);
        }
    }
}

/// The vector of `T` in the instruction set `I`.
pub(crate) type SimdVector<I, T> = <T as Float>::Vector<I>;

/// The number of lanes in [`SimdVector`].
pub(crate) const fn lane_count<I: Simd, T: Float>() -> usize {
    <SimdVector<I, T>>::LANES
}

/// An element type of the kernels.
pub(crate) trait Float: Real + FloatFormat {
    type Vector<I: Simd>: Vector<Elem = Self, Simd = I>;
}

impl Float for f32 {
    type Vector<I: Simd> = I::F32;
}

impl Float for f64 {
    type Vector<I: Simd> = I::F64;
}

/// One SIMD register of floats. Operations are lane-wise unless documented otherwise.
pub(crate) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    type Elem: Float;
    type Simd: Simd;
    const LANES: usize;

    fn simd(self) -> Self::Simd;
    fn splat(simd: Self::Simd, value: Self::Elem) -> Self;
    /// # Safety
    /// `source` must be valid for reading `LANES` elements. It need not be aligned.
    unsafe fn read(simd: Self::Simd, source: *const Self::Elem) -> Self;
    /// # Safety
    /// `destination` must be valid for writing `LANES` elements. It need not be aligned.
    unsafe fn write(self, destination: *mut Self::Elem);

    /// Reads `count` lanes, and zeroes the others.
    ///
    /// # Safety
    /// `count` must be below `LANES`, and `source` valid for reading `count` elements.
    #[inline(always)]
    unsafe fn read_masked(simd: Self::Simd, source: *const Self::Elem, count: usize) -> Self {
        let mut lanes = [Self::Elem::from_f64(0.0); MAX_LANES];
        for (k, lane) in lanes.iter_mut().enumerate().take(Self::LANES - 1) {
            if k < count {
                // SAFETY: `k < count`, and the caller guarantees `count` readable elements.
                *lane = unsafe { *source.add(k) };
            }
        }
        // SAFETY: `lanes` has `MAX_LANES ≥ LANES` elements.
        unsafe { Self::read(simd, lanes.as_ptr()) }
    }

    /// # Safety
    /// `count` must be below `LANES`, and `destination` valid for writing `count` elements.
    #[inline(always)]
    unsafe fn write_masked(self, destination: *mut Self::Elem, count: usize) {
        for (k, lane) in self.to_array().into_iter().enumerate().take(Self::LANES - 1) {
            if k < count {
                // SAFETY: `k < count`, and the caller guarantees `count` writable elements.
                unsafe { *destination.add(k) = lane };
            }
        }
    }

    /// `self · factor + addend`, fused if the instruction set has FMA.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger value. With a NaN, either operand.
    fn max(self, other: Self) -> Self;
    /// The smaller value. With a NaN, either operand.
    fn min(self, other: Self) -> Self;
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    /// `if_true` where `self < other`, and `if_false` elsewhere.
    fn select_less(self, other: Self, if_true: Self, if_false: Self) -> Self;
    /// Whether any lane has `self > other`.
    fn any_greater(self, other: Self) -> bool;
    /// A mask with bit `k` for lane `k`. A clear bit implies that the lane is zero.
    fn to_nonzero_mask(self) -> u64;
    /// The sum of the lanes.
    fn reduce_sum(self) -> Self::Elem;
    /// The largest lane.
    fn reduce_max(self) -> Self::Elem;
    /// Shifts the bits left by the mantissa width, which moves the low bits into the exponent field.
    fn shift_to_exponent(self) -> Self;
    /// `(self >> mantissa width) | bits`, on the bit patterns.
    fn extract_exponent_or(self, bits: Self) -> Self;

    /// `self & other`, on the bit patterns.
    #[inline(always)]
    fn and_bits(self, other: Self) -> Self {
        map_words(self, other, |word, other| word & other)
    }

    /// `self | other`, on the bit patterns.
    #[inline(always)]
    fn or_bits(self, other: Self) -> Self {
        map_words(self, other, |word, other| word | other)
    }

    /// Rotates each 32-bit word by 16 bits.
    #[inline(always)]
    fn rotate_words(self) -> Self {
        map_words(self, self, |word, _| word.rotate_left(16))
    }

    /// Alternates the lanes of `self` and `other`: their low halves in the first result, and their high halves in the
    /// second.
    fn interleave(self, other: Self) -> [Self; 2];

    /// # Safety
    /// `source` must be valid for reading `min(count, LANES)` elements.
    #[inline(always)]
    unsafe fn read_partial(simd: Self::Simd, source: *const Self::Elem, count: usize) -> Self {
        // SAFETY: the branch on `count` limits the access to the `min(count, LANES)` elements that the caller
        // guarantees.
        unsafe {
            if count >= Self::LANES {
                Self::read(simd, source)
            } else {
                Self::read_masked(simd, source, count)
            }
        }
    }

    /// # Safety
    /// `destination` must be valid for writing `min(count, LANES)` elements.
    #[inline(always)]
    unsafe fn write_partial(self, destination: *mut Self::Elem, count: usize) {
        // SAFETY: the branch on `count` limits the access to the `min(count, LANES)` elements that the caller
        // guarantees.
        unsafe {
            if count >= Self::LANES { self.write(destination) } else { self.write_masked(destination, count) }
        }
    }

    /// Stores the first `min(destination.len(), LANES)` lanes.
    #[inline(always)]
    fn store_partial(self, destination: &mut [Self::Elem]) {
        // SAFETY: `write_partial` writes at most `destination.len()` elements.
        unsafe { self.write_partial(destination.as_mut_ptr(), destination.len()) }
    }

    /// The lanes, padded with zeros.
    #[inline(always)]
    fn to_array(self) -> [Self::Elem; MAX_LANES] {
        let mut lanes = [Self::Elem::from_f64(0.0); MAX_LANES];
        self.store(&mut lanes);
        lanes
    }

    /// Whether no lane is NaN or infinite.
    #[inline(always)]
    fn is_finite(self) -> bool {
        (self * self.splat_like(0.0)).reduce_sum().to_f64() == 0.0
    }

    /// Zero where `condition < MIN_NORMAL`, and `self` elsewhere, also where `condition` is NaN.
    #[inline(always)]
    fn zero_unless_positive(self, condition: Self) -> Self {
        condition.select_less(self.splat_like(Self::Elem::MIN_NORMAL), self.splat_like(0.0), self)
    }

    /// Overwrites the first `LANES` elements of `destination`.
    #[inline(always)]
    fn store(self, destination: &mut [Self::Elem]) {
        let destination = &mut destination[..Self::LANES];
        // SAFETY: the slicing above checked that `destination` has `LANES` elements.
        unsafe { self.write(destination.as_mut_ptr()) }
    }

    /// A vector of this type with every lane set to `value`.
    #[inline(always)]
    fn splat_like(self, value: f64) -> Self {
        Self::splat(self.simd(), Self::Elem::from_f64(value))
    }
}

/// Applies `op` to each pair of 32-bit words. The compiler does not reliably vectorise it.
#[inline(always)]
fn map_words<V: Vector>(left: V, right: V, op: impl Fn(u32, u32) -> u32) -> V {
    let (mut lanes, right) = (left.to_array(), right.to_array());
    let words: &mut [u32] = bytemuck::cast_slice_mut(&mut lanes);
    words.iter_mut().zip(bytemuck::cast_slice(&right)).for_each(|(word, &right)| *word = op(*word, right));
    // SAFETY: `lanes` has `MAX_LANES ≥ LANES` elements.
    unsafe { V::read(left.simd(), lanes.as_ptr()) }
}

/// Prefetches a cache line into L2. The address need not be valid.
#[inline(always)]
#[allow(unused_variables, reason = "only x86-64 has a stable intrinsic")]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
}

/// Evaluates `$body` with `$simd` bound to the token inside an [`Isa`].
macro_rules! with_simd {
    ($isa:expr, $simd:ident => $body:expr) => {
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Token::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Token::Avx2($simd) => $body,
            $crate::cpu::simd::Token::Portable($simd) => $body,
            #[cfg(test)]
            $crate::cpu::simd::Token::Portable512($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

/// Evaluates `$body` compiled for the instruction set of the token `$simd`.
macro_rules! vectorised {
    ($simd:expr, $body:expr) => {
        $simd.run_vectorised(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorised;
