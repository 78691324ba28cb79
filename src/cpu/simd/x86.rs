//! AVX2 with FMA, AVX-512 and its bf16 extension, through `core::arch`.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use super::{Simd, Vector};

macro_rules! define_token {
    ($name:ident, $f32:ident, $f64:ident, mr: $mr:literal, features: $($feature:tt),+) => {
        /// Proof that the processor has this instruction set.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub(crate) struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&+).then_some(Self(()))
            }
        }

        impl Simd for $name {
            type F32 = $f32;
            type F64 = $f64;
            const MR: usize = $mr;

            #[inline(always)]
            fn run_vectorised<R>(self, body: impl FnOnce() -> R) -> R {
                $(#[target_feature(enable = $feature)])+
                fn call_with_features<R>(body: impl FnOnce() -> R) -> R {
                    body()
                }
                // SAFETY: every token derives from a successful `detect`, which checked these features.
                unsafe { call_with_features(body) }
            }
        }
    };
}

define_token!(Avx2, F32x8, F64x4, mr: 6, features: "avx2", "fma", "bmi1", "popcnt");
// Without AVX-512VL, a vector that is later reduced can only be allocated to 16 of the 32 registers.
define_token!(Avx512, F32x16, F64x8, mr: 8,
    features: "avx512f", "avx512vl", "avx512dq", "avx2", "fma", "bmi1", "popcnt");

/// Evaluates intrinsics that touch no memory, in a method of a vector.
macro_rules! intrinsic {
    ($call:expr) => {
        // SAFETY: a vector or a token is in scope, and either exists only if `detect` found the features.
        unsafe { $call }
    };
}

macro_rules! impl_operator {
    ($name:ident, $trait:ident, $method:ident, $intrinsic:ident) => {
        impl $trait for $name {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(intrinsic!($intrinsic(self.0, other.0)))
            }
        }
    };
}

/// Defines a vector type from the intrinsics that every width has, and its remaining `$methods`.
macro_rules! define_vector {
    ($name:ident($register:ty): [$elem:ty; $lanes:literal] in $token:ident,
     $splat:ident, $load:ident, $store:ident, $add:ident, $sub:ident, $mul:ident, $div:ident,
     $fma:ident, $max:ident, $min:ident, $sqrt:ident; $($methods:item)*) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $name($register);

        impl_operator!($name, Add, add, $add);
        impl_operator!($name, Sub, sub, $sub);
        impl_operator!($name, Mul, mul, $mul);
        impl_operator!($name, Div, div, $div);

        impl Vector for $name {
            type Elem = $elem;
            type Simd = $token;
            const LANES: usize = $lanes;

            #[inline(always)]
            fn simd(self) -> $token {
                $token(())
            }

            #[inline(always)]
            fn splat(_: $token, value: $elem) -> Self {
                Self(intrinsic!($splat(value)))
            }

            #[inline(always)]
            unsafe fn read(_: $token, source: *const $elem) -> Self {
                // SAFETY: the token proves the features, and the caller guarantees `LANES` readable elements.
                Self(unsafe { $load(source) })
            }

            #[inline(always)]
            unsafe fn write(self, destination: *mut $elem) {
                // SAFETY: `self` proves the features, and the caller guarantees `LANES` writable elements.
                unsafe { $store(destination, self.0) }
            }

            #[inline(always)]
            fn mul_add(self, factor: Self, addend: Self) -> Self {
                Self(intrinsic!($fma(self.0, factor.0, addend.0)))
            }

            #[inline(always)]
            fn max(self, other: Self) -> Self {
                Self(intrinsic!($max(self.0, other.0)))
            }

            #[inline(always)]
            fn min(self, other: Self) -> Self {
                Self(intrinsic!($min(self.0, other.0)))
            }

            #[inline(always)]
            fn sqrt(self) -> Self {
                Self(intrinsic!($sqrt(self.0)))
            }

            $(#[inline(always)] $methods)*
        }
    };
}

/// Combines the eight f32 lanes of `$v` with a 128-bit operation.
macro_rules! reduce_ps {
    ($op:ident, $v:expr) => {{
        let four = $op(_mm256_castps256_ps128($v), _mm256_extractf128_ps::<1>($v));
        let two = $op(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($op(two, _mm_movehdup_ps(two)))
    }};
}

/// Combines the four f64 lanes of `$v` with a 128-bit operation.
macro_rules! reduce_pd {
    ($op:ident, $v:expr) => {{
        let two = $op(_mm256_castpd256_pd128($v), _mm256_extractf128_pd::<1>($v));
        _mm_cvtsd_f64($op(two, _mm_unpackhi_pd(two, two)))
    }};
}

/// A mask that selects the first `count` of eight 32-bit words.
#[inline(always)]
fn build_prefix_mask(count: usize) -> __m256i {
    const MASK_TABLE: [i32; 16] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&MASK_TABLE[8 - (count & 7)..][..8]))
}

define_vector! {
    F32x8(__m256): [f32; 8] in Avx2,
    _mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps,
    _mm256_fmadd_ps, _mm256_max_ps, _mm256_min_ps, _mm256_sqrt_ps;

    unsafe fn read_masked(_: Self::Simd, source: *const f32, count: usize) -> Self {
        // SAFETY: the token proves the features, and the mask selects only the caller's `count` elements.
        Self(unsafe { _mm256_maskload_ps(source, build_prefix_mask(count)) })
    }
    unsafe fn write_masked(self, destination: *mut f32, count: usize) {
        // SAFETY: `self` proves the features, and the mask selects only the caller's `count` elements.
        unsafe { _mm256_maskstore_ps(destination, build_prefix_mask(count), self.0) }
    }
    fn interleave(self, other: Self) -> [Self; 2] {
        let (low, high) = intrinsic!((_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0)));
        intrinsic!([Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high))])
    }
    fn and_bits(self, other: Self) -> Self {
        Self(intrinsic!(_mm256_and_ps(self.0, other.0)))
    }
    fn or_bits(self, other: Self) -> Self {
        Self(intrinsic!(_mm256_or_ps(self.0, other.0)))
    }
    fn rotate_words(self) -> Self {
        let (low, high) = (0x0504_0706_0100_0302, 0x0d0c_0f0e_0908_0b0a);
        let byte_order = intrinsic!(_mm256_setr_epi64x(low, high, low, high));
        Self(intrinsic!(_mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_castps_si256(self.0), byte_order))))
    }
    fn abs(self) -> Self {
        Self(intrinsic!(_mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0)))
    }
    fn select_less(self, other: Self, if_true: Self, if_false: Self) -> Self {
        Self(intrinsic!(_mm256_blendv_ps(if_false.0, if_true.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0))))
    }
    fn any_greater(self, other: Self) -> bool {
        intrinsic!(_mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(self.0, other.0))) != 0
    }
    fn to_nonzero_mask(self) -> u64 {
        intrinsic!(_mm256_movemask_ps(_mm256_cmp_ps::<_CMP_NEQ_UQ>(self.0, _mm256_setzero_ps()))) as u64
    }
    fn reduce_sum(self) -> f32 {
        intrinsic!(reduce_ps!(_mm_add_ps, self.0))
    }
    fn reduce_max(self) -> f32 {
        intrinsic!(reduce_ps!(_mm_max_ps, self.0))
    }
    fn shift_to_exponent(self) -> Self {
        Self(intrinsic!(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0)))))
    }
    fn extract_exponent_or(self, bits: Self) -> Self {
        let shifted = intrinsic!(_mm256_srli_epi32::<23>(_mm256_castps_si256(self.0)));
        Self(intrinsic!(_mm256_or_ps(_mm256_castsi256_ps(shifted), bits.0)))
    }
}

define_vector! {
    F64x4(__m256d): [f64; 4] in Avx2,
    _mm256_set1_pd, _mm256_loadu_pd, _mm256_storeu_pd, _mm256_add_pd, _mm256_sub_pd, _mm256_mul_pd, _mm256_div_pd,
    _mm256_fmadd_pd, _mm256_max_pd, _mm256_min_pd, _mm256_sqrt_pd;

    unsafe fn read_masked(_: Self::Simd, source: *const f64, count: usize) -> Self {
        // SAFETY: the token proves the features, and the mask selects only the caller's `count` elements.
        Self(unsafe { _mm256_maskload_pd(source, build_prefix_mask(2 * count)) })
    }
    unsafe fn write_masked(self, destination: *mut f64, count: usize) {
        // SAFETY: `self` proves the features, and the mask selects only the caller's `count` elements.
        unsafe { _mm256_maskstore_pd(destination, build_prefix_mask(2 * count), self.0) }
    }
    fn interleave(self, other: Self) -> [Self; 2] {
        let (low, high) = intrinsic!((_mm256_unpacklo_pd(self.0, other.0), _mm256_unpackhi_pd(self.0, other.0)));
        intrinsic!([Self(_mm256_permute2f128_pd::<0x20>(low, high)), Self(_mm256_permute2f128_pd::<0x31>(low, high))])
    }
    fn abs(self) -> Self {
        Self(intrinsic!(_mm256_andnot_pd(_mm256_set1_pd(-0.0), self.0)))
    }
    fn select_less(self, other: Self, if_true: Self, if_false: Self) -> Self {
        Self(intrinsic!(_mm256_blendv_pd(if_false.0, if_true.0, _mm256_cmp_pd::<_CMP_LT_OQ>(self.0, other.0))))
    }
    fn any_greater(self, other: Self) -> bool {
        intrinsic!(_mm256_movemask_pd(_mm256_cmp_pd::<_CMP_GT_OQ>(self.0, other.0))) != 0
    }
    fn to_nonzero_mask(self) -> u64 {
        intrinsic!(_mm256_movemask_pd(_mm256_cmp_pd::<_CMP_NEQ_UQ>(self.0, _mm256_setzero_pd()))) as u64
    }
    fn reduce_sum(self) -> f64 {
        intrinsic!(reduce_pd!(_mm_add_pd, self.0))
    }
    fn reduce_max(self) -> f64 {
        intrinsic!(reduce_pd!(_mm_max_pd, self.0))
    }
    fn shift_to_exponent(self) -> Self {
        Self(intrinsic!(_mm256_castsi256_pd(_mm256_slli_epi64::<52>(_mm256_castpd_si256(self.0)))))
    }
    fn extract_exponent_or(self, bits: Self) -> Self {
        let shifted = intrinsic!(_mm256_srli_epi64::<52>(_mm256_castpd_si256(self.0)));
        Self(intrinsic!(_mm256_or_pd(_mm256_castsi256_pd(shifted), bits.0)))
    }
}

define_vector! {
    F32x16(__m512): [f32; 16] in Avx512,
    _mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps,
    _mm512_fmadd_ps, _mm512_max_ps, _mm512_min_ps, _mm512_sqrt_ps;

    unsafe fn read_masked(_: Self::Simd, source: *const f32, count: usize) -> Self {
        // SAFETY: the token proves the features, and the mask selects only the caller's `count` elements.
        Self(unsafe { _mm512_maskz_loadu_ps((1 << count) - 1, source) })
    }
    unsafe fn write_masked(self, destination: *mut f32, count: usize) {
        // SAFETY: `self` proves the features, and the mask selects only the caller's `count` elements.
        unsafe { _mm512_mask_storeu_ps(destination, (1 << count) - 1, self.0) }
    }
    fn interleave(self, other: Self) -> [Self; 2] {
        let low = intrinsic!(_mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23));
        let high = intrinsic!(_mm512_add_epi32(low, _mm512_set1_epi32(8)));
        intrinsic!([Self(_mm512_permutex2var_ps(self.0, low, other.0)), Self(_mm512_permutex2var_ps(self.0, high, other.0))])
    }
    fn and_bits(self, other: Self) -> Self {
        Self(intrinsic!(_mm512_and_ps(self.0, other.0)))
    }
    fn or_bits(self, other: Self) -> Self {
        Self(intrinsic!(_mm512_or_ps(self.0, other.0)))
    }
    fn rotate_words(self) -> Self {
        Self(intrinsic!(_mm512_castsi512_ps(_mm512_rol_epi32::<16>(_mm512_castps_si512(self.0)))))
    }
    fn abs(self) -> Self {
        Self(intrinsic!(_mm512_abs_ps(self.0)))
    }
    fn select_less(self, other: Self, if_true: Self, if_false: Self) -> Self {
        let less = intrinsic!(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0));
        Self(intrinsic!(_mm512_mask_blend_ps(less, if_false.0, if_true.0)))
    }
    fn any_greater(self, other: Self) -> bool {
        intrinsic!(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(self.0, other.0)) != 0
    }
    fn to_nonzero_mask(self) -> u64 {
        // An integer test: a bf16 pair can have a denormal's bit pattern, which compares as zero in DAZ mode.
        let bits = intrinsic!(_mm512_castps_si512(self.0));
        intrinsic!(_mm512_test_epi32_mask(bits, bits)).into()
    }
    fn reduce_sum(self) -> f32 {
        intrinsic!(_mm512_reduce_add_ps(self.0))
    }
    fn reduce_max(self) -> f32 {
        intrinsic!(_mm512_reduce_max_ps(self.0))
    }
    fn shift_to_exponent(self) -> Self {
        Self(intrinsic!(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0)))))
    }
    fn extract_exponent_or(self, bits: Self) -> Self {
        let shifted = intrinsic!(_mm512_srli_epi32::<23>(_mm512_castps_si512(self.0)));
        Self(intrinsic!(_mm512_castsi512_ps(_mm512_or_si512(shifted, _mm512_castps_si512(bits.0)))))
    }
}

define_vector! {
    F64x8(__m512d): [f64; 8] in Avx512,
    _mm512_set1_pd, _mm512_loadu_pd, _mm512_storeu_pd, _mm512_add_pd, _mm512_sub_pd, _mm512_mul_pd, _mm512_div_pd,
    _mm512_fmadd_pd, _mm512_max_pd, _mm512_min_pd, _mm512_sqrt_pd;

    unsafe fn read_masked(_: Self::Simd, source: *const f64, count: usize) -> Self {
        // SAFETY: the token proves the features, and the mask selects only the caller's `count` elements.
        Self(unsafe { _mm512_maskz_loadu_pd((1 << count) - 1, source) })
    }
    unsafe fn write_masked(self, destination: *mut f64, count: usize) {
        // SAFETY: `self` proves the features, and the mask selects only the caller's `count` elements.
        unsafe { _mm512_mask_storeu_pd(destination, (1 << count) - 1, self.0) }
    }
    fn interleave(self, other: Self) -> [Self; 2] {
        let low = intrinsic!(_mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11));
        let high = intrinsic!(_mm512_add_epi64(low, _mm512_set1_epi64(4)));
        intrinsic!([Self(_mm512_permutex2var_pd(self.0, low, other.0)), Self(_mm512_permutex2var_pd(self.0, high, other.0))])
    }
    fn abs(self) -> Self {
        Self(intrinsic!(_mm512_abs_pd(self.0)))
    }
    fn select_less(self, other: Self, if_true: Self, if_false: Self) -> Self {
        let less = intrinsic!(_mm512_cmp_pd_mask::<_CMP_LT_OQ>(self.0, other.0));
        Self(intrinsic!(_mm512_mask_blend_pd(less, if_false.0, if_true.0)))
    }
    fn any_greater(self, other: Self) -> bool {
        intrinsic!(_mm512_cmp_pd_mask::<_CMP_GT_OQ>(self.0, other.0)) != 0
    }
    fn to_nonzero_mask(self) -> u64 {
        let bits = intrinsic!(_mm512_castpd_si512(self.0));
        intrinsic!(_mm512_test_epi64_mask(bits, bits)).into()
    }
    fn reduce_sum(self) -> f64 {
        intrinsic!(_mm512_reduce_add_pd(self.0))
    }
    fn reduce_max(self) -> f64 {
        intrinsic!(_mm512_reduce_max_pd(self.0))
    }
    fn shift_to_exponent(self) -> Self {
        Self(intrinsic!(_mm512_castsi512_pd(_mm512_slli_epi64::<52>(_mm512_castpd_si512(self.0)))))
    }
    fn extract_exponent_or(self, bits: Self) -> Self {
        let shifted = intrinsic!(_mm512_srli_epi64::<52>(_mm512_castpd_si512(self.0)));
        Self(intrinsic!(_mm512_castsi512_pd(_mm512_or_si512(shifted, _mm512_castpd_si512(bits.0)))))
    }
}

/// Proof that the processor has AVX-512's bf16 instructions. A lane of f32 carries a pair of bf16.
#[derive(Clone, Copy)]
pub(crate) struct Avx512Bf16(Avx512);

impl Avx512Bf16 {
    pub fn detect(simd: Avx512) -> Option<Self> {
        (is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512bw")).then_some(Self(simd))
    }

    #[inline(always)]
    pub fn to_avx512(self) -> Avx512 {
        self.0
    }

    /// Like [`Simd::run_vectorised`].
    #[inline(always)]
    pub fn run_vectorised<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512bf16,avx512bw,avx512f,avx512vl,avx512dq,avx2,fma,bmi1,popcnt")]
        fn call_with_features<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: only `detect` creates this token. It checked BF16 and BW, and its `Avx512` argument proves the rest.
        unsafe { call_with_features(body) }
    }

    /// Rounds the 32 lanes of `first` and `second` to bf16, in order.
    #[inline(always)]
    pub fn convert_to_bf16(self, first: F32x16, second: F32x16) -> F32x16 {
        F32x16(intrinsic!(transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(second.0, first.0))))
    }

    /// Adds the dot product of each lane's two pairs to `sum`.
    #[inline(always)]
    pub fn accumulate_dot(self, sum: F32x16, a: F32x16, b: F32x16) -> F32x16 {
        let [a, b] = intrinsic!(transmute::<[__m512; 2], [__m512bh; 2]>([a.0, b.0]));
        F32x16(intrinsic!(_mm512_dpbf16_ps(sum.0, b, a)))
    }
}
