// Materialises a panel: `row_count` consecutive rows of an n x m function of the cost tiles, for ops/top_k.cu, which
// needs whole rows. It is tiled like a pass (see cost_tile.cuh), with a store in place of the row reduction.
#include "sinkhorn/cost_tile.cuh"

// SCORES are tile_scale * tile + column_bias[j] + row_bias[i]. LOG_PROBABILITIES add log2 row_scales[i].
enum PanelContent { SCORES, LOG_PROBABILITIES };

struct PanelParams {
    Matrix x, y;
    i64 pairwise_op, content;
    double tile_scale;
    const T *row_bias, *row_scales, *column_bias;
};

// `row_stride` is a multiple of four, for vector stores.
struct PanelArgs {
    PanelParams params;
    i64 first_row, row_count, row_stride, num_splits;
    T* out;
};

DEVICE void store_tile(const PanelArgs& args, const CostTile::Values& tile, i64 block_row, i64 column) {
    const PanelParams& params = args.params;
    const T tile_scale = params.tile_scale;
#pragma unroll
    for (int r = 0; r < CostTile::THREAD_M; r++) {
        const i64 i = block_row + CostTile::get_row(r);
        if (i < args.first_row || i >= args.first_row + args.row_count) {
            continue;
        }
        const T row_bias = params.row_bias[i];
        const T log_scale = params.content == LOG_PROBABILITIES ? log2(params.row_scales[i]) : 0;
        T* out = args.out + (i - args.first_row) * args.row_stride + column;
#pragma unroll
        for (int c = 0; c < CostTile::THREAD_N; c += 4) {
            const Vec4<T> bias = global_ref<Vec4<T>>(params.column_bias + column + CostTile::get_column(c));
            Vec4<T> entries;
#pragma unroll
            for (int e = 0; e < 4; e++) {
                entries.at[e] = fma(tile[r][c + e], tile_scale, bias.at[e]) + row_bias + log_scale;
            }
            if (column + CostTile::get_column(c) < args.row_stride) {
                global_ref<Vec4<T>>(out + CostTile::get_column(c)) = entries;
            }
        }
    }
}

KERNEL(write_panel, PanelArgs, 2) {
    const PanelParams& params = args.params;
    const BlockTile block_tile(blockIdx.x, args.num_splits, params.y.rows);
    const i64 block_row = args.first_row / CostTile::BLOCK_M * CostTile::BLOCK_M + block_tile.first_row;
    CostTile::for_each_tile(params.x, params.y, params.pairwise_op, block_row, block_tile.first_tile,
                            block_tile.tile_count,
                            [&](auto& tile, i64 column) { store_tile(args, tile, block_row, column); });
}
