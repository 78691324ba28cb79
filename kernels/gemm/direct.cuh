// One warp's 32 x 32 tile of a b^T, from operands that it loads straight into registers and rounds there.
//
// Each tile converts its operands again, which costs less than a packing launch only for small products. A step
// covers 16 values of k, and lane l holds rows 4 (l / 4) to 4 (l / 4) + 3 by the four values of k from 4 (l % 4). That
// 4 x 4 block is four vector loads whether an operand is row-major or column-major. Both operands permute k alike, so
// the products are unchanged.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/mainloop_sm80.cuh"

constexpr int DIRECT_TILE = 32;
constexpr int DIRECT_STEP = 16;

// This lane's blocks of an operand with elements of type T, or of a packed one. Out-of-range elements are zero.
struct BlockLoader {
    const Matrix& x;
    const i64 row;
    const bool is_packed, is_column_major;

    DEVICE BlockLoader(const Matrix& x, i64 first_row, bool is_packed)
        : x(x),
          row(first_row + threadIdx.x % 32 / 4 * 4),
          is_packed(is_packed),
          is_column_major(!is_packed && x.row_stride == 1 && x.col_stride != 1) {}

    // Starts the loads of the block from column `k`. A column-major block is transposed until `orient_block`.
    DEVICE void load_block(Vec4<T> (&block)[4], i64 k) const {
        if (is_packed) {
#pragma unroll
            for (int v = 0; v < 4; v++) {
                block[v] = k < x.cols ? unpack_vector<FORMAT>((const char*)x.data, x.rows, row + v, k) : Vec4<T>{};
            }
            return;
        }
        const T* source = (const T*)x.data + row * x.row_stride + k * x.col_stride;
        const i64 outer_stride = is_column_major ? x.col_stride : x.row_stride;
        const i64 inner_stride = is_column_major ? 1 : x.col_stride;
        const int row_count = min_of(x.rows - row, 4LL);
        const int k_count = min_of(x.cols - k, 4LL);
        const int outer_len = is_column_major ? k_count : row_count;
        const int inner_len = is_column_major ? row_count : k_count;
        if (inner_stride == 1 && (outer_stride | (is_column_major ? x.rows : x.cols)) % 4 == 0 &&
            (u64)x.data % 16 == 0) {
#pragma unroll
            for (int v = 0; v < 4; v++) {
                block[v] = v < outer_len && inner_len > 0 ? global_ref<Vec4<T>>(source + v * outer_stride) : Vec4<T>{};
            }
        } else {
#pragma unroll
            for (int index = 0; index < 16; index++) {
                const int v = index / 4;
                const int e = index % 4;
                block[v].at[e] =
                    v < outer_len && e < inner_len ? global_ref<T>(source + v * outer_stride + e * inner_stride) : 0;
            }
        }
    }

    DEVICE void orient_block(Vec4<T> (&block)[4], const Vec4<T> (&loaded)[4]) const {
#pragma unroll
        for (int index = 0; index < 16; index++) {
            block[index / 4].at[index % 4] =
                is_column_major ? loaded[index % 4].at[index / 4] : loaded[index / 4].at[index % 4];
        }
    }
};

// A block in the format F: `words[fragment][row]`, where a split format's fragment 1 is the remainder. One `mma` takes
// two words of each row.
template <Format F> struct EncodedBlock {
    static constexpr int MMA_COUNT = DIRECT_STEP / MMA_K<F>;
    u32 words[IS_SPLIT<F> ? 2 : 1][4][2 * MMA_COUNT];

    template <class V> DEVICE explicit EncodedBlock(Vec4<V> (&block)[4]) {
#pragma unroll
        for (int index = 0; index < (IS_SPLIT<F> ? 8 : 4); index++) {
            V* values = block[index % 4].at;
#pragma unroll
            for (int w = 0; w < 2 * MMA_COUNT; w++) {
                u32& word = words[index / 4][index % 4][w];
                if constexpr (F == PLAIN_F64) {
                    word = (u64)__double_as_longlong(values[w / 2]) >> 32 * (w % 2);
                } else {
                    word = encode_word<F>(values + (IS_16_BIT<F> ? 2 * w : w));
                }
            }
        }
    }
};

// sums[r][c] += the products of one step, for row 4 (l / 4) + r and column 8 (l % 4) + c.
template <Format F> DEVICE void accumulate_step(T (&sums)[4][8], const EncodedBlock<F>& a, const EncodedBlock<F>& b) {
    // As in `Mainloop`, a split format accumulates each step from zero.
    T step_sums[4][8] = {};
    auto& d = IS_SPLIT<F> ? step_sums : sums;
    auto multiply_fragments = [&](int a_fragment, int b_fragment) {
#pragma unroll
        for (int index = 0; index < 8 * EncodedBlock<F>::MMA_COUNT; index++) {
            const int w = index / 8 * 2;
            const int r = index / 4 % 2 * 2;
            const int c = index % 4;
            const auto& rows = a.words[a_fragment];
            const u32 a_words[4] = {rows[r][w], rows[r + 1][w], rows[r][w + 1], rows[r + 1][w + 1]};
            const u32 b_words[4] = {b.words[b_fragment][c][w], b.words[b_fragment][c][w + 1]};
            mma<F>(d[r][c], d[r][c + 4], d[r + 1][c], d[r + 1][c + 4], a_words, b_words, 0);
        }
    };
    if constexpr (IS_SPLIT<F>) {
        multiply_fragments(1, 0);
        multiply_fragments(0, 1);
    }
    multiply_fragments(0, 0);
    if constexpr (IS_SPLIT<F>) {
#pragma unroll
        for (int index = 0; index < 32; index++) {
            sums[index / 8][index % 8] += step_sums[index / 8][index % 8];
        }
    }
}

// Adds the steps at `first_k`, `first_k + k_stride`, ... below `end_k`. Each step's loads overlap the previous step.
DEVICE void accumulate_direct_tile(T (&sums)[4][8], const BlockLoader& a, const BlockLoader& b, i64 first_k, i64 end_k,
                                   int k_stride) {
    Vec4<T> a_loaded[4] = {}, b_loaded[4] = {};
#pragma unroll 1
    for (i64 k = first_k; k < end_k + k_stride; k += k_stride) {
        Vec4<T> a_block[4], b_block[4];
        a.orient_block(a_block, a_loaded);
        b.orient_block(b_block, b_loaded);
        if (k < end_k) {
            a.load_block(a_loaded, k + threadIdx.x % 4 * 4);
            b.load_block(b_loaded, k + threadIdx.x % 4 * 4);
        }
        if (k > first_k) {
            accumulate_step(sums, EncodedBlock<FORMAT>(a_block), EncodedBlock<FORMAT>(b_block));
        }
    }
}
