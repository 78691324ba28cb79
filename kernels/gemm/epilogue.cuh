// The arguments of a matrix multiplication in the format FORMAT, and its epilogue:
// out = mask(relu(sums + bias + out)).
#pragma once
#include "common/matrix.cuh"
#include "gemm/formats.cuh"

typedef Accumulator<FORMAT>::Type T;

// With `num_splits > 1` (split-K), blockIdx.y selects the split. It writes `partials[split][row][column]`, whose rows
// are padded to a multiple of four, and `reduce_splits` applies the epilogue.
struct MatmulArgs {
    Matrix a, b;
    T* out;
    const T *bias, *mask;
    i64 accumulate, relu;
    i64 num_splits, split_size;
    T* partials;
    ErrorFlags* error_flags;
};

// Four adjacent elements of a row, from `column`.
struct VectorPosition {
    i64 row, column;
};

// Each phase has no store between its loads, so they are all in flight at once.
template <bool IS_ALIGNED, int COUNT, class GetPosition>
DEVICE void run_epilogue_phases(const MatmulArgs& args, Vec4<T> (&sums)[COUNT], GetPosition get_position) {
    const i64 rows = args.a.rows;
    const i64 cols = args.b.rows;
    auto combine_with = [&](const T* data, i64 row_stride, auto combine) {
#pragma unroll
        for (int v = 0; v < COUNT; v++) {
            const auto [i, j] = get_position(v);
            Vec4<T> vector = {};
            if (IS_ALIGNED && i < rows && j < cols) {
                vector = global_ref<Vec4<T>>(data + i * row_stride + j);
            }
#pragma unroll
            for (int e = 0; e < 4; e++) {
                if (!IS_ALIGNED && i < rows && j + e < cols) {
                    vector.at[e] = global_ref<T>(data + i * row_stride + j + e);
                }
                sums[v].at[e] = combine(sums[v].at[e], vector.at[e]);
            }
        }
    };
    if (args.bias) {
        combine_with(args.bias, 0, [](T sum, T bias) { return sum + bias; });
    }
    if (args.accumulate) {
        combine_with(args.out, cols, [](T sum, T previous) { return sum + previous; });
    }
    // A padding element is not finite only if an operand's element is not, and then neither is an output.
    bool is_finite = true;
#pragma unroll
    for (int index = 0; index < 4 * COUNT; index++) {
        T& sum = sums[index / 4].at[index % 4];
        is_finite &= isfinite(sum);
        sum = args.relu && sum <= 0 ? 0 : sum;
    }
    if (args.mask) {
        combine_with(args.mask, cols, [](T sum, T mask) { return mask <= 0 ? 0 : sum; });
    }
#pragma unroll
    for (int v = 0; v < COUNT; v++) {
        const auto [i, j] = get_position(v);
        if (IS_ALIGNED && i < rows && j < cols) {
            global_ref<Vec4<T>>(args.out + i * cols + j) = sums[v];
        }
#pragma unroll
        for (int e = 0; e < 4; e++) {
            if (!IS_ALIGNED && i < rows && j + e < cols) {
                global_ref<T>(args.out + i * cols + j + e) = sums[v].at[e];
            }
        }
    }
    args.error_flags->check_finite(is_finite);
}

// Writes the outputs at each `get_position(v)` that is in bounds. The finiteness check precedes the ReLU and the mask.
template <int COUNT, class GetPosition>
DEVICE void apply_epilogue(const MatmulArgs& args, Vec4<T> (&sums)[COUNT], GetPosition get_position) {
    if (args.b.rows % 4 == 0 && ((u64)args.out | (u64)args.bias | (u64)args.mask) % 16 == 0) {
        run_epilogue_phases<true>(args, sums, get_position);
    } else {
        run_epilogue_phases<false>(args, sums, get_position);
    }
}

// Writes the sums of this block's split: to `partials`, or through the epilogue if it is the only split.
template <int COUNT, class GetPosition>
DEVICE void store_sums(const MatmulArgs& args, Vec4<T> (&sums)[COUNT], GetPosition get_position) {
    if (args.num_splits == 1) {
        return apply_epilogue(args, sums, get_position);
    }
    const i64 row_stride = (args.b.rows + 3) & ~3LL;
    T* partials = args.partials + blockIdx.y * args.a.rows * row_stride;
#pragma unroll
    for (int v = 0; v < COUNT; v++) {
        const auto [i, j] = get_position(v);
        if (i < args.a.rows && j < args.b.rows) {
            global_ref<Vec4<T>>(partials + i * row_stride + j) = sums[v];
        }
    }
}
