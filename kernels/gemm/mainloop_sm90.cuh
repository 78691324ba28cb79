// The main loop of mainloop_sm80.cuh on sm_90a's `wgmma`, for a 128 x 128 tile with the same `TileLayout`.
//
// The block is one warpgroup, and its tile is two 64 x 128 products. It waits for each chunk of two k-tiles, and the
// SM's other block fills the tensor cores meanwhile, as in FlashAttention-3's ping-pong schedule (Shah et al., 2024).
//
// Shared memory has six slots, each for one chunk of one operand. Both operands stream through three stages,
// unless a has at most four chunks. Then a is copied once and stays resident, and b has three stages or the two left.
#pragma once
#include "gemm/mainloop_sm80.cuh"

#if ARCHITECTURE == 90
template <Format F> struct WarpgroupMainloop : TileLayout<float, 4, 2, 8> {
    // One k-tile of 128 rows.
    static constexpr int OPERAND_BYTES = 128 / 16 * K_TILE_BYTES;
    static constexpr int SLOT_BYTES = 2 * OPERAND_BYTES;
    static constexpr int SLOT_COUNT = 6;
    static constexpr int RING_BYTES = SLOT_COUNT * SLOT_BYTES;

    // `wgmma` needs a constant stride between groups of 8 rows, so the copies reorder each k-tile's 8 x 16-byte core
    // matrices from [fragment][half of k][row group] to [row group][fragment][half of k].
    static constexpr int CORE_MATRIX_BYTES = 128;
    static constexpr int ROW_GROUP_BYTES = 4 * CORE_MATRIX_BYTES;

    // This thread's part of the copies of one operand.
    struct Source {
        const char* data;
        // The stride between k-tiles, in units of OPERAND_BYTES.
        u32 k_stride;

        DEVICE Source(const Matrix& x, i64 first_row, i64 first_k_tile) : k_stride(pad_to_tile(x.rows) >> 7) {
            const u32 thread = threadIdx.x;
            const u32 index = (thread & 0x47) | (thread & 0x18) << 1 | (thread & 0x20) >> 2;
            data = (const char*)x.data + first_k_tile * k_stride * OPERAND_BYTES + first_row * (OPERAND_BYTES / 128) +
                   16 * index;
        }

        DEVICE void copy_chunk(int slot, u32 first_k_tile, int len) const {
            const u32 destination = get_shared_address() + slot * SLOT_BYTES + 16 * threadIdx.x;
#pragma unroll
            for (int k_tile = 0; k_tile < 2 && k_tile < len; k_tile++) {
                const char* source = data + (u64)((first_k_tile + k_tile) * k_stride) * OPERAND_BYTES;
#pragma unroll
                for (int offset = 0; offset < OPERAND_BYTES; offset += 16 * BLOCK_THREADS) {
                    copy_async(destination + k_tile * OPERAND_BYTES + offset, source + offset);
                }
            }
        }
    };

    // See `Mainloop::compute_tiles`. If `k_tile_count` is odd, each tile's first chunk has one k-tile.
    template <class Epilogue>
    DEVICE static void compute_tiles(const Matrix& a, const Matrix& b, i64 first_row, i64 first_column, int tile_count,
                                     i64 first_k_tile, int k_tile_count, Epilogue epilogue) {
        const bool is_odd = k_tile_count % 2;
        const bool is_a_resident = tile_count > 1 && k_tile_count <= 8;
        const int stage_count = is_a_resident && k_tile_count > 6 ? 2 : 3;
        auto get_a_slot = [&](int stage, u32 k_tile) { return is_a_resident ? (k_tile + 1) / 2 : stage; };
        auto get_b_slot = [](int stage) { return SLOT_COUNT - 1 - stage; };
        const Source a_source(a, first_row, first_k_tile);
        Source b_source(b, first_column, first_k_tile);
        int write_stage = 0;
        int write_tile = 0;
        int write_k_tile = 0;
        auto prefetch_chunk = [&] {
            if (write_tile < tile_count) {
                const int len = write_k_tile == 0 && is_odd ? 1 : 2;
                if (!is_a_resident || write_tile == 0) {
                    a_source.copy_chunk(get_a_slot(write_stage, write_k_tile), write_k_tile, len);
                }
                b_source.copy_chunk(get_b_slot(write_stage), write_k_tile, len);
                write_stage = write_stage + 1 == stage_count ? 0 : write_stage + 1;
                write_k_tile += len;
                if (write_k_tile == k_tile_count) {
                    b_source.data += OPERAND_BYTES;
                    write_k_tile = 0;
                    write_tile++;
                }
            }
            commit_copies();
        };

        int read_stage = 0;
        u32 a_address, b_address;
        auto acquire_chunk = [&](int k_tile) {
            if (stage_count == 3) {
                wait_copies<1>();
            } else {
                wait_copies<0>();
            }
            fence_async_proxy();
            __syncthreads();  // This chunk is complete, and no warp still reads the previous one.
            a_address = get_shared_address() + get_a_slot(read_stage, k_tile) * SLOT_BYTES;
            b_address = get_shared_address() + get_b_slot(read_stage) * SLOT_BYTES;
            read_stage = read_stage + 1 == stage_count ? 0 : read_stage + 1;
        };

#pragma unroll 1
        for (int stage = 1; stage < stage_count; stage++) {
            prefetch_chunk();
        }
        for (int tile = 0; tile < tile_count; tile++) {
            WgmmaSums sums[2];
            auto multiply_halves = [&](int len, bool accumulate) {
                begin_wgmma(sums, 2);
                multiply_chunk<2>(sums, a_address, b_address, len, accumulate);
                commit_wgmma(sums, 2);
                prefetch_chunk();
                wait_wgmma(sums, 2);
            };
            // Tensor cores round towards zero, a bias that would grow with k. So a split format accumulates each chunk
            // from zero, and adds it to `sums` outside the tensor cores.
            auto add_chunk = [&] {
                WgmmaSums chunk_sums;
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    // Always false. The dependence that the compiler must assume makes both halves use one set of
                    // registers; it would otherwise start the second half before it has added the first.
                    const bool accumulate = half == 1 && b_source.k_stride == 0;
                    begin_wgmma(&chunk_sums, 1);
                    multiply_chunk<1>(&chunk_sums, a_address + half * ROW_GROUP_BYTES, b_address, 2, accumulate);
                    commit_wgmma(&chunk_sums, 1);
                    if (half == 0) {
                        prefetch_chunk();
                    }
                    wait_wgmma(&chunk_sums, 1);
#pragma unroll
                    for (int index = 0; index < 64; index++) {
                        sums[half].at[index] += chunk_sums.at[index];
                    }
                    fence_sums(sums[half]);
                }
            };
            acquire_chunk(0);
            if (is_odd) {
                multiply_halves(1, false);
            } else {
                multiply_halves(2, false);
            }
#pragma unroll 1
            for (int k_tile = is_odd ? 1 : 2; k_tile < k_tile_count; k_tile += 2) {
                acquire_chunk(k_tile);
                if constexpr (IS_SPLIT<F>) {
                    add_chunk();
                } else {
                    multiply_halves(2, true);
                }
            }
            Values values;
            for_each_element([&](int r, int c) { values[r][c] = sums[r % 2].at[c / 2 * 4 + r / 2 * 2 + c % 2]; });
            epilogue(values, first_column + (i64)tile * BLOCK_N);
        }
        __syncthreads();  // The caller may now reuse the shared memory.
    }

    // Multiplies `len` k-tiles into each of `d[0]` to `d[HALF_COUNT - 1]`. A half is every second row group of a.
    template <int HALF_COUNT>
    DEVICE static void multiply_chunk(WgmmaSums* d, u32 a_address, u32 b_address, int len, bool accumulate) {
        auto multiply_fragments = [&](int k_tile, int a_fragment, int b_fragment) {
            // A descriptor has the address, and the strides of the core matrices along k and along rows, over 16.
            auto make_descriptor = [&](u32 address, int half, int fragment, int row_stride) {
                const u32 offset = k_tile * OPERAND_BYTES + half * ROW_GROUP_BYTES + fragment * 2 * CORE_MATRIX_BYTES;
                return (u64)(row_stride / 16) << 32 | (address / 16 + offset / 16 + (CORE_MATRIX_BYTES / 16 << 16));
            };
            const u64 b = make_descriptor(b_address, 0, b_fragment, ROW_GROUP_BYTES);
#pragma unroll
            for (int half = 0; half < HALF_COUNT; half++) {
                const u64 a = make_descriptor(a_address, half, a_fragment, 2 * ROW_GROUP_BYTES);
                if constexpr (F == PLAIN_BF16) {
                    wgmma_bf16(d[half], a, b, accumulate);
                } else if constexpr (IS_16_BIT<F>) {
                    wgmma_f16(d[half], a, b, accumulate);
                } else {
                    wgmma_tf32(d[half], a, b, accumulate);
                }
            }
            accumulate = true;
        };
        // Everything but the product of the first fragments. In a split format these are the small products, which
        // come first so that they are not truncated to the precision of the large ones.
        auto multiply_second_fragments = [&](int k_tile) {
            multiply_fragments(k_tile, 1, IS_SPLIT<F> ? 0 : 1);
            if (IS_SPLIT<F>) {
                multiply_fragments(k_tile, 0, 1);
            }
        };
        multiply_second_fragments(0);
        if (len == 2) {
            multiply_second_fragments(1);
            multiply_fragments(1, 0, 0);
        }
        multiply_fragments(0, 0, 0);
    }
};
#endif

// The shared memory of a 128 x 128 tile on the architecture SM. With 8 KB more in each block, two blocks fit in an SM's
// 228 KB (sm_90), 164 KB (sm_80, and at least that on sm_100) or 100 KB, and one block fits in the 64 KB of sm_75.
template <int SM> constexpr int LARGE_TILE_BYTES = 1024 * (SM == 90 ? 96 : SM == 80 || SM / 10 == 10 ? 64 : 32);

// The main loops for a 128 x 128 tile with f32 sums: on `mma`, with WARPS_M warps along the rows, and the fastest.
template <Format F, int WARPS_M>
using LargeMmaMainloop = Mainloop < F,
      WARPS_M, 8 / WARPS_M, 2 * WARPS_M, LARGE_TILE_BYTES<ARCHITECTURE><65536 ? 2 : 4>;
#if ARCHITECTURE == 90
template <Format F, int WARPS_M> using LargeMainloop = WarpgroupMainloop<F>;
#else
template <Format F, int WARPS_M> using LargeMainloop = LargeMmaMainloop<F, WARPS_M>;
#endif
