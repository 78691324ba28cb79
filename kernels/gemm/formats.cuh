// The tensor cores' number formats, and the packed layout of their operands.
//
// A k-tile is 16 rows by 64 bytes of the reduction dimension k. It is two 512-byte fragments in the order that
// `load_matrices` reads, so copies are linear and free of bank conflicts. An operand is stored as
// [k / BLOCK_K][rows / 16][k-tile].
//
// A split format stores x = hi + lo, with the rounded value hi in the first fragment and the remainder lo in the
// second. a_lo b_hi + a_hi b_lo + a_hi b_hi then has the accuracy of f32 (Ootomo and Yokota, 2022).
#pragma once
#include "common/base.cuh"
#if ARCHITECTURE == 90
#include "common/ptx_sm90.cuh"
#endif

enum Format { SPLIT_TF32, SPLIT_F16, PLAIN_TF32, PLAIN_BF16, PLAIN_F16, PLAIN_F64 };

constexpr int K_TILE_BYTES = 1024;
constexpr int FRAGMENT_BYTES = K_TILE_BYTES / 2;

template <Format F> struct Accumulator {
    typedef float Type;
};
template <> struct Accumulator<PLAIN_F64> {
    typedef double Type;
};

template <Format F> constexpr bool IS_SPLIT = F == SPLIT_TF32 || F == SPLIT_F16;
template <Format F> constexpr bool IS_16_BIT = F == SPLIT_F16 || F == PLAIN_BF16 || F == PLAIN_F16;
// The elements along k in one fragment, and in one k-tile.
template <Format F> constexpr int MMA_K = F == PLAIN_F64 ? 4 : IS_16_BIT<F> ? 16 : 8;
template <Format F> constexpr int BLOCK_K = (IS_SPLIT<F> ? 1 : 2) * MMA_K<F>;

// The operand row at each of a fragment's 16 indices. The permutation gives a thread four adjacent output columns.
DEVICE int permute_row(int index) { return index % 8 / 2 * 4 + index / 8 * 2 + index % 2; }

DEVICE double join_words(u32 low, u32 high) { return __longlong_as_double((u64)high << 32 | low); }

// Clears the low `DROPPED_BITS` bits of an f32, rounding to nearest even.
template <int DROPPED_BITS> DEVICE u32 round_mantissa(float x) {
    const u32 bits = __float_as_uint(x);
    const u32 mask = (1u << DROPPED_BITS) - 1;
    return x != x ? 0x7fc00000 : (bits + mask / 2 + (bits >> DROPPED_BITS & 1)) & ~mask;
}

// Returns the bits of `x` in format `F`. For a split format, it replaces `x` by the remainder.
template <Format F> DEVICE u32 encode_element(float& x) {
    if constexpr (F == PLAIN_BF16) {
        return round_mantissa<16>(x) >> 16;
    } else if constexpr (IS_16_BIT<F>) {
        const unsigned short bits = to_f16(x);
        x -= from_f16(bits);
        return bits;
    } else {
#if ARCHITECTURE == 90
        u32 bits = to_tf32(x);
#else
        u32 bits = round_mantissa<13>(x);
#endif
        // Truncates a finite value that would round up to infinity.
        if (F == SPLIT_TF32 && isinf(__uint_as_float(bits))) {
            bits = __float_as_uint(x) & ~0x1fffu;
        }
        x -= __uint_as_float(bits);
        return bits;
    }
}

// The word that holds `values[0]`, and in a 16-bit format also `values[1]`. See `encode_element`.
template <Format F> DEVICE u32 encode_word(float* values) {
#if ARCHITECTURE == 90
    if constexpr (F == PLAIN_BF16) {
        return to_bf16_pair(values[0], values[1]);
    }
#endif
    if constexpr (IS_16_BIT<F>) {
        return encode_element<F>(values[0]) | encode_element<F>(values[1]) << 16;
    } else {
        return encode_element<F>(values[0]);
    }
}

// One warp packs k-tile `index` of a `rows` x `cols` operand. `load(i, k)` returns elements k to k + 3 of row i.
template <Format F, class Load> DEVICE void pack_k_tile(char* packed, i64 rows, i64 cols, i64 index, Load load) {
    const i64 k_tile_count = div_ceil(cols, BLOCK_K<F>);
    const i64 row_block_count = pad_to_tile(rows) / 16;
    const i64 row_block = index / k_tile_count;
    const i64 k_tile = index - row_block * k_tile_count;
    if (row_block >= row_block_count) {
        return;
    }
    constexpr int VECTOR_COUNT = IS_16_BIT<F> ? 2 : 1;
    const int lane = threadIdx.x % 32;
    const int half = lane / 16;
    const i64 i = 16 * row_block + permute_row(lane % 16);
    Vec4<typename Accumulator<F>::Type> vectors[2][VECTOR_COUNT];
#pragma unroll
    for (int fragment = 0; fragment < (IS_SPLIT<F> ? 1 : 2); fragment++) {
        const i64 k = k_tile * BLOCK_K<F> + fragment * MMA_K<F> + (F == PLAIN_F64 ? 0 : 4 * VECTOR_COUNT * half);
#pragma unroll
        for (int vector = 0; vector < VECTOR_COUNT; vector++) {
            vectors[fragment][vector] = load(i, k + 4 * vector);
        }
    }
#pragma unroll
    for (int fragment = 0; fragment < 2; fragment++) {
        auto& values = vectors[IS_SPLIT<F> ? 0 : fragment];
        Vec4<u32> words;
#pragma unroll
        for (int w = 0; w < 4; w++) {
            if constexpr (F == PLAIN_F64) {
                // A lane loads one word from each half of a row, so the halves hold the low and the high words.
                words.at[w] = (u64)__double_as_longlong(values[0].at[w]) >> 32 * half;
            } else {
                words.at[w] = encode_word<F>(IS_16_BIT<F> ? &values[w / 2].at[w % 2 * 2] : &values[0].at[w]);
            }
        }
        char* k_tile_start = packed + (k_tile * row_block_count + row_block) * K_TILE_BYTES;
        global_ref<Vec4<u32>>(k_tile_start + fragment * FRAGMENT_BYTES + 16 * lane) = words;
    }
}

// Elements k to k + 3 of row i of a packed operand with `rows` rows. `k` is a multiple of four.
template <Format F>
DEVICE Vec4<typename Accumulator<F>::Type> unpack_vector(const char* packed, i64 rows, i64 i, u64 k) {
    static_assert(F != SPLIT_F16, "only the formats of dense layers are unpacked");
    constexpr int HALF_BYTES = FRAGMENT_BYTES / 2;
    const int row = i & 15;
    const char* source = packed + (k / BLOCK_K<F> * (pad_to_tile(rows) >> 4) + (i >> 4)) * K_TILE_BYTES +
                         k % BLOCK_K<F> / MMA_K<F> * FRAGMENT_BYTES + k % MMA_K<F> / (MMA_K<F> / 2) * HALF_BYTES +
                         16 * (row / 4 * 2 + row / 2 % 2 * 8 + row % 2);
    Vec4<typename Accumulator<F>::Type> vector;
    if constexpr (IS_16_BIT<F>) {
        const u64 bits = global_ref<u64>(source + k % 8 * 2);
#pragma unroll
        for (int e = 0; e < 4; e++) {
            const unsigned short element = bits >> 16 * e;
            vector.at[e] = F == PLAIN_BF16 ? __uint_as_float((u32)element << 16) : from_f16(element);
        }
    } else {
        const Vec4<u32> first = global_ref<Vec4<u32>>(source);
        const Vec4<u32> second =
            F == PLAIN_TF32 ? Vec4<u32>{} : global_ref<Vec4<u32>>(source + (IS_SPLIT<F> ? FRAGMENT_BYTES : HALF_BYTES));
#pragma unroll
        for (int e = 0; e < 4; e++) {
            vector.at[e] = F == PLAIN_F64 ? join_words(first.at[e], second.at[e])
                                          : __uint_as_float(first.at[e]) + __uint_as_float(second.at[e]);
        }
    }
    return vector;
}
