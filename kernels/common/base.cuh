// Scalar types, index arithmetic and error flags.
//
// Each argument struct and enum has a mirror of the same name in src/cuda. Every scalar field has eight bytes.
// src/cuda/mirror.rs appends `static_assert`s on their layout to the file that defines them.
#pragma once
#include "common/ptx.cuh"

// The emulator defines both. It runs one block at a time, so a block that waits for another must yield.
#ifndef DEVICE_NOINLINE
#define DEVICE_NOINLINE inline __device__ __noinline__
DEVICE void yield_block() {}
#endif

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned u32;
#ifdef REAL
typedef REAL T;
#endif

constexpr int BLOCK_THREADS = 128;
constexpr u32 FULL_MASK = 0xffffffff;
constexpr double LOG2_E = 1.4426950408889634;
constexpr double LN_2 = 0.6931471805599453;

// For the layout assertions: whether a field is a double or an array of them.
template <class V> constexpr bool IS_DOUBLE = false;
template <> constexpr bool IS_DOUBLE<double> = true;
template <int N> constexpr bool IS_DOUBLE<double[N]> = true;

DEVICE double infinity() { return __longlong_as_double(0x7ff0000000000000); }
DEVICE double fast_sqrt(double x) { return sqrt(x); }
template <class V> DEVICE V min_of(V a, V b) { return b < a ? b : a; }
DEVICE i64 div_ceil(i64 a, i64 b) { return (a + b - 1) / b; }
DEVICE i64 get_global_thread_index() { return (i64)blockIdx.x * BLOCK_THREADS + threadIdx.x; }

// The number of leading indices below `len` for which `predicate` holds.
template <class Predicate> DEVICE i64 find_partition_point(i64 len, Predicate predicate) {
    i64 low = 0;
    while (low < len) {
        const i64 middle = (low + len) / 2;
        if (predicate(middle)) {
            low = middle + 1;
        } else {
            len = middle;
        }
    }
    return low;
}

// The terms of exp(y) from degree K to 13, divided by y^K. FACTORIAL is K!.
template <int K = 0, i64 FACTORIAL = 1> DEVICE double sum_exp_series(double y) {
    if constexpr (K == 13) {
        return 1.0 / FACTORIAL;
    } else {
        return fma(sum_exp_series<K + 1, (K + 1) * FACTORIAL>(y), y, 1.0 / FACTORIAL);
    }
}

// 2^x for x < 1023, without branches: 2^round(x) times a Taylor series of degree 13. Subnormal results become zero.
DEVICE double fast_exp2(double x) {
    const double shifted = x + 0x1.8p52;
    const double sum = sum_exp_series((x - (shifted - 0x1.8p52)) * LN_2);
    return x < -1021 ? 0 : sum * __longlong_as_double((__double_as_longlong(shifted) + 1023) << 52);
}

// Packed operands and their vectors are padded to a multiple of 128 rows, so tile loads need no bounds checks.
DEVICE i64 pad_to_tile(i64 len) { return (len + 127) & ~127LL; }

// Four consecutive elements, loaded and stored by 16-byte instructions.
template <class V> struct alignas(16) Vec4 {
    V at[4];
};

// Shared by the kernels of one backend call. Both fields start as zero.
struct ErrorFlags {
    u64 non_finite;
    // `~i` for the first row i whose prior is all zero, so that `atomicMax` finds the minimum.
    u64 inverted_zero_prior_row;

    DEVICE void check_finite(bool is_finite) {
        if (!is_finite) {
            non_finite = 1;
        }
    }
};
