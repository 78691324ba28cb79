// The conditional softmax of n rows over all m targets, or over those with the row's label.
//
// Tiles stay in registers and each pass recomputes them, as in FlashAttention (Dao et al., 2022), so memory is linear
// in n and m. `sum_rows` and `finish_rows` give the values and each row's normaliser. `apply_plan` then writes the
// plan, or partial gradients for `reduce_gradients`.
#include "ops/conditional_tile.cuh"

// With three blocks, the two tiles and the tensor cores' fragments would spill.
constexpr int MIN_BLOCKS_PER_SM = 2;

// A thread adds at most this many tiles in sequence, which bounds the rounding error of long rows.
constexpr int MAX_SEQUENTIAL_TILES = 128;

// `out` is [source.cols][padded source.rows]. A null `order` is the identity.
struct GatherJob {
    Matrix source;
    const u32* order;
    i64 is_prior;
    double max_magnitude;
    T* out;
};

struct GatherArgs {
    const GatherJob* jobs;
    ErrorFlags* error_flags;
};

// out[k][i] = source[order[i]][k], or its log2 for a prior. The padding repeats the last row. blockIdx.y selects the
// job, and a thread has eight columns of one row, so that it uses whole sectors of a row-major source.
KERNEL(gather_inputs, GatherArgs, 8) {
    const GatherJob job = args.jobs[blockIdx.y];
    const i64 padded_len = pad_to_tile(job.source.rows);
    const i64 i = get_global_thread_index() % padded_len;
    const i64 first_k = get_global_thread_index() / padded_len * 8;
    const i64 row = min_of(i, job.source.rows - 1);
    const i64 source_row = job.order ? job.order[row] : row;
    if (job.is_prior) {
        if (first_k == 0) {
            job.out[i] = load_log_prior(job.source, source_row, 0, args.error_flags);
        }
        return;
    }
    T values[8];
#pragma unroll
    for (int k = 0; k < 8; k++) {
        values[k] = first_k + k < job.source.cols ? job.source.at<T>(source_row, first_k + k) : 0;
    }
#pragma unroll
    for (int k = 0; k < 8; k++) {
        args.error_flags->check_finite(fabs(values[k]) <= job.max_magnitude);
        if (first_k + k < job.source.cols) {
            job.out[(first_k + k) * padded_len + i] = values[k];
        }
    }
}

// The partial gradients of one side: [term_count][dimension + 1][padded point count]. The last coordinate is the mass
// of a target. A row has one term for each split, and a column one for each split and warp.
struct GradientSide {
    T* partials;
    i64 term_count, group_size;
    double scale;
    OutputBuffer out, masses;
};

struct DenseArgs {
    DenseProblem problem;
    // The index of the launch's first block in its pass.
    i64 first_block;
    // Among how many blocks the tiles of a block of rows, and those of a block of columns, are split.
    i64 num_splits[2];
    // The coordinates for each blockIdx.y of `apply_plan`.
    i64 coordinates_per_block;
    // [num_splits[0]][n], and padded [n].
    RowSoftmax* partials;
    RowNormaliser* normalisers;
    i64 group_size;
    GradientSide gradients[2];
};

// The tiles of one block: one split of those in its rows or, for `side_index` 1, in its columns. It may have none.
struct BlockTiles {
    u32 first_point, split, first_tile, end_tile;

    DEVICE BlockTiles(const DenseArgs& args, int side_index, u32 block) {
        const DenseProblem& problem = args.problem;
        const u32 num_splits = args.num_splits[side_index];
        first_point = block / num_splits * (side_index ? Tile::BLOCK_N : Tile::BLOCK_M);
        split = block % num_splits;
        i64 begin = 0;
        i64 end = problem.shape[1 - side_index];
        // A dense plan needs the zeros of other classes too.
        if (problem.row_supports && side_index == 0 && problem.params.output_kind != PLAN) {
            begin = problem.row_supports[first_point].begin;
            end = problem.row_supports[min_of<i64>(first_point + Tile::BLOCK_M, problem.shape[0]) - 1].end;
        } else if (problem.row_supports && side_index == 1) {
            begin = problem.row_ranges[block / num_splits * 2];
            end = problem.row_ranges[block / num_splits * 2 + 1];
        }
        const u32 first = side_index ? begin / Tile::BLOCK_M : begin / Tile::BLOCK_N;
        const u32 count = (side_index ? div_ceil(end, Tile::BLOCK_M) : div_ceil(end, Tile::BLOCK_N)) - first;
        first_tile = first + count / num_splits * split + min_of(split, count % num_splits);
        end_tile = first_tile + count / num_splits + (split < count % num_splits);
    }
};

// Writes the `RowSoftmax` of each row and split.
KERNEL(sum_rows, DenseArgs, MIN_BLOCKS_PER_SM) {
    const DenseProblem& problem = args.problem;
    const Temperature temperature(problem.params);
    const BlockTiles block(args, 0, args.first_block + blockIdx.x);
    const int last_set_index =
        problem.params.is_frozen && problem.params.output_kind == VALUES ? CURRENT_POINTS : PLAN_POINTS;
    u32 tile_index = block.first_tile;
    do {
        const bool is_first = tile_index == block.first_tile;
        RowSoftmax rows[THREAD_M];
        for (const u32 end = min_of(tile_index + MAX_SEQUENTIAL_TILES, block.end_tile); tile_index < end;
             tile_index++) {
            PairTile tile(problem, block.first_point, tile_index * Tile::BLOCK_N);
            Tile::Values terms = {};
            tile.for_each_point_set(last_set_index, terms, [&](int set_index, Tile::Values& costs) {
                if (const T* data = problem.sets[set_index].target_costs) {
                    const ColumnValues target_costs(data, tile.first_column);
                    Tile::for_each_element([&](int r, int c) { costs[r][c] += target_costs[c]; });
                }
                if (set_index == CURRENT_POINTS) {
                    T sums[THREAD_M] = {};
                    Tile::for_each_element([&](int r, int c) {
                        sums[r] = tile.mask & tile.get_bit(r, c) ? fma(terms[r][c], costs[r][c], sums[r]) : sums[r];
                    });
#pragma unroll
                    for (int r = 0; r < THREAD_M; r++)
                        rows[r].cost_sum += sums[r];
                } else if (problem.params.prior_kind == UNIFORM) {
#pragma unroll
                    for (int r = 0; r < THREAD_M; r++)
                        rows[r].add_entries<false>(costs[r], terms[r], tile.get_row_mask(r), temperature);
                } else {
#pragma unroll
                    for (int r = 0; r < THREAD_M; r++)
                        rows[r].add_entries<true>(costs[r], terms[r], tile.get_row_mask(r), temperature);
                }
            });
        }
        // Four threads share each row, and thread r of them stores row r.
        const ThreadGroup quad(4);
        RowSoftmax own_row;
#pragma unroll
        for (int r = 0; r < THREAD_M; r++) {
            rows[r].merge_group(quad, temperature);
            if (r == quad.lane) {
                own_row = rows[r];
            }
        }
        const i64 i = block.first_point + Tile::get_row(quad.lane);
        if (quad.lane < THREAD_M && i < problem.shape[0]) {
            RowSoftmax& partial = args.partials[block.split * problem.shape[0] + i];
            if (!is_first) {
                own_row.merge(partial, temperature);
            }
            partial = own_row;
        }
    } while (tile_index < block.end_tile);
}

// Merges the splits, with a thread group for each padded row.
KERNEL(finish_rows, DenseArgs, 4) {
    const DenseProblem& problem = args.problem;
    const Temperature temperature(problem.params);
    const ThreadGroup group(args.group_size);
    const bool is_in_bounds = group.index < problem.shape[0];
    RowSoftmax row;
    for (i64 split = group.lane; is_in_bounds && split < args.num_splits[0]; split += group.size) {
        row.merge(args.partials[split * problem.shape[0] + group.index], temperature);
    }
    row.merge_group(group, temperature);
    if (group.lane > 0) {
        return;
    }
    const RowSupport support = problem.get_row_support(group.index);
    if (is_in_bounds) {
        const u32 len = support.end - support.begin;
        row.finish_row(problem.params, temperature, support.index, len > (support.excluded - support.begin < len));
    }
    args.normalisers[group.index] =
        is_in_bounds ? row.compute_normaliser(problem.params, support.index) : RowNormaliser{};
}

// Sums each of `values` over the lanes that share its row, or for SIDE_INDEX 1 its column. Returns the total of the
// row `lane % THREAD_M`, or of the column `lane / 4`. Each step halves the values that a lane keeps.
template <int SIDE_INDEX, int COUNT> DEVICE T reduce_scatter(T (&values)[COUNT]) {
#pragma unroll
    for (int width = COUNT / 2; width > 0; width /= 2) {
        const int lane_offset = SIDE_INDEX ? 4 * width : width;
        const bool is_upper = threadIdx.x & lane_offset;
#pragma unroll
        for (int index = 0; index < COUNT / 2; index++) {
            if (index < width) {
                const T sent = is_upper ? values[index] : values[index + width];
                const T kept = is_upper ? values[index + width] : values[index];
                values[index] = kept + __shfl_xor_sync(FULL_MASK, sent, lane_offset);
            }
        }
    }
    return COUNT == 2 ? values[0] + __shfl_xor_sync(FULL_MASK, values[0], 2) : values[0];
}

// The partial gradient of the one row or column that this thread updates. It is in global memory, so any dimension
// fits, and no other thread accesses it.
struct GradientAccumulator {
    T* data;
    u32 stride;
    bool is_active, is_empty = true;

    // Adds the sums of `weights` times `get_factor(r, c)` to coordinate k.
    template <int SIDE_INDEX, class GetFactor>
    DEVICE void add_sums(u32 k, const Tile::Values& weights, GetFactor get_factor) const {
        const T previous = is_active && !is_empty ? global_ref<T>(data + (u64)k * stride) : 0;
        T sums[SIDE_INDEX ? THREAD_N : THREAD_M] = {};
        Tile::for_each_element([&](int r, int c) {
            T& sum = sums[SIDE_INDEX ? c : r];
            sum = fma(weights[r][c], get_factor(r, c), sum);
        });
        const T total = previous + reduce_scatter<SIDE_INDEX>(sums);
        if (is_active) {
            global_ref<T>(data + (u64)k * stride) = total;
        }
    }

    // Adds the sums of weights[i][j] h(x[i][k] - y[j][k]) for k in `first_k..end_k`. Each difference is explicit: the
    // matrix product rowsum(w) x - w y would cancel wherever close points have a large weight.
    template <int SIDE_INDEX, class Function>
    DEVICE void add_differences(CoordinateReader reader, int first_k, int end_k, const Tile::Values& weights,
                                Function h) const {
        Coordinates next = reader.load();
#pragma unroll 2
        for (int k = first_k; k < end_k; k++) {
            const Coordinates coordinates = next;
            // The prefetch is unconditional, which lets the unrolled loop alternate between two sets of registers.
            reader.advance(k + 1 < end_k);
            next = reader.load();
            add_sums<SIDE_INDEX>(k, weights, [&](int r, int c) { return h(coordinates.get_difference(r, c)); });
        }
    }
};

// Recomputes p. For GRADIENTS, the first blocks accumulate those of their rows, and the rest those of their columns.
KERNEL(apply_plan, DenseArgs, MIN_BLOCKS_PER_SM) {
    const DenseProblem& problem = args.problem;
    const SoftmaxParams& params = problem.params;
    const Temperature temperature(params);
    const u32 row_block_count = div_ceil(problem.shape[0], Tile::BLOCK_M) * args.num_splits[0];
    const u32 block_index = args.first_block + blockIdx.x;
    const int side_index = block_index >= row_block_count;
    const BlockTiles block(args, side_index, block_index - side_index * row_block_count);

    const PointSet& points = problem.sets[params.is_frozen ? CURRENT_POINTS : PLAN_POINTS];
    const bool is_plan = params.output_kind == PLAN;
    const bool needs_derivatives = !is_plan && points.power != 1;
    const int last_set_index = params.is_frozen && needs_derivatives ? CURRENT_POINTS : PLAN_POINTS;
    const int first_k = blockIdx.y * args.coordinates_per_block;
    const int end_k = min_of(first_k + args.coordinates_per_block, points.dimension);
    const bool needs_masses = args.gradients[side_index].masses.data && first_k == 0;

    const int lane = threadIdx.x % 32;
    const i64 stride = pad_to_tile(problem.shape[side_index]);
    const i64 term_index = side_index ? 4 * block.split + threadIdx.x / 32 : block.split;
    const i64 point = block.first_point + (side_index ? Tile::get_column(lane / 4) : Tile::get_row(lane % THREAD_M));
    GradientAccumulator accumulator{
        args.gradients[side_index].partials + term_index * (points.dimension + 1) * stride + point, (u32)stride,
        !is_plan && point < problem.shape[side_index] && (side_index || lane % 4 < THREAD_M)};

    for (u32 tile_index = block.first_tile; tile_index < block.end_tile; tile_index++) {
        PairTile tile(problem, side_index ? tile_index * Tile::BLOCK_M : block.first_point,
                      side_index ? block.first_point : tile_index * Tile::BLOCK_N);
        // log2 q, then each pair's mass, and then the derivative in its coordinate sum.
        Tile::Values weights;
        tile.for_each_point_set(last_set_index, weights, [&](int set_index, Tile::Values& costs) {
            if (set_index == PLAN_POINTS) {
                const ColumnValues target_costs(problem.sets[PLAN_POINTS].target_costs, tile.first_column);
#pragma unroll
                for (int r = 0; r < THREAD_M; r++) {
                    const RowNormaliser normaliser = global_ref<RowNormaliser>(args.normalisers + tile.get_row(r));
#pragma unroll
                    for (int c = 0; c < THREAD_N; c++) {
                        const T mass =
                            normaliser.compute_mass(costs[r][c] + target_costs[c], weights[r][c], temperature);
                        weights[r][c] = tile.mask & tile.get_bit(r, c) ? mass : 0;
                    }
                }
                if (needs_masses) {
                    accumulator.add_sums<1>(points.dimension, weights, [](int, int) { return T(1); });
                }
            }
            if (needs_derivatives && set_index == last_set_index) {
                const T power = points.power;
                map_rolled(costs, [&](T cost, int, int) { return differentiate_transform(cost, power); });
                Tile::for_each_element(
                    [&](int r, int c) { weights[r][c] *= tile.mask & tile.get_bit(r, c) ? costs[r][c] : 0; });
            }
        });
        auto add_differences = [&](auto h) {
            if (side_index) {
                accumulator.add_differences<1>(tile.read_coordinates(points, first_k), first_k, end_k, weights, h);
            } else {
                accumulator.add_differences<0>(tile.read_coordinates(points, first_k), first_k, end_k, weights, h);
            }
        };
        if (is_plan) {
            map_rolled(weights, [&](T p, int r, int c) {
                if (tile.get_row(r) < problem.shape[0] && tile.get_column(c) < problem.shape[1]) {
                    const i64 i = problem.get_row_support(tile.get_row(r)).index;
                    params.error_flags->check_finite(
                        params.out.store(i * problem.shape[1] + problem.get_column_index(tile.get_column(c)), p));
                }
                return p;
            });
        } else if (points.pairwise_op == L1) {
            add_differences([](T difference) { return sign(difference); });
        } else {
            add_differences([](T difference) { return difference; });
        }
        accumulator.is_empty = false;
    }
    if (accumulator.is_active && accumulator.is_empty) {
        for (int k = first_k; k < end_k; k++) {
            accumulator.data[(u64)k * accumulator.stride] = 0;
        }
        if (needs_masses) {
            accumulator.data[points.dimension * accumulator.stride] = 0;
        }
    }
}

// Sums the partial gradients in f64, with a thread group for each coordinate of each point. blockIdx.y is the side.
KERNEL(reduce_gradients, DenseArgs, 8) {
    const DenseProblem& problem = args.problem;
    const GradientSide& side = args.gradients[blockIdx.y];
    const ThreadGroup group(side.group_size);
    const i64 len = problem.shape[blockIdx.y];
    const i64 dimension = problem.sets[PLAN_POINTS].dimension;
    const i64 k = group.index / len;
    const i64 point = group.index - k * len;
    const bool is_in_bounds = k < dimension + (side.masses.data != nullptr);
    double sum = 0;
#pragma unroll 4
    for (i64 term = group.lane; term < (is_in_bounds ? side.term_count : 0); term += group.size) {
        sum += side.partials[(term * (dimension + 1) + k) * pad_to_tile(len) + point];
    }
    sum = group.reduce(sum, Sum());
    if (is_in_bounds && group.lane == 0) {
        const i64 index = blockIdx.y ? problem.get_column_index(point) : problem.get_row_support(point).index;
        problem.params.error_flags->check_finite(k < dimension ? side.out.store(index * dimension + k, side.scale * sum)
                                                               : side.masses.store(index, sum));
    }
}
