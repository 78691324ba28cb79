// Sorts weighted point clouds of up to four dimensions along a Hilbert curve, and merges runs of the sorted points.
//
// The first b bits of a point's key name a box with 2^-b of the root cube's volume, and that box's points are a run. So
// one sort gives every level of a multiscale solve: the cells of depth b start where adjacent keys share fewer than b
// bits. A team takes one cloud, because each pass of the radix sort needs barriers between all of its blocks.
#include "common/matrix.cuh"
#include "common/partition.cuh"

// As in src/backend/sinkhorn/{problem,spatial_order}.rs.
constexpr int MAX_DIMENSION = 4;
constexpr int DUPLICATE_DEPTH = 64;

struct CloudSummary {
    double root_size, total_weight, checksum;
    double cell_counts[DUPLICATE_DEPTH + 1];
};

// Row-major. Indices are f64, so that the host can treat them as it does any column.
struct OrderedCloud {
    Matrix points, weights;
    double *source_indices, *target_indices;
};

struct SortJob {
    // `weights` is a column, or null. The outputs have the same element types.
    Matrix points, weights;
    OrderedCloud sorted;
    // The bits that each sorted key shares with the previous one.
    u32* shared_depths;
    CloudSummary* summary;
    u64* keys[2];
    u32 *indices[2], *block_counts;
};

struct SortArgs {
    TeamArgs team;
    SortJob jobs[2];
    i64 is_cosine;
};

struct Position {
    double at[MAX_DIMENSION];
};

// Point i, normalised under the cosine cost. An invalid coordinate counts as zero here, and the solver reports it.
DEVICE Position load_position(const Matrix& points, i64 i, bool is_cosine) {
    Position position;
    double max_magnitude = 0;
#pragma unroll
    for (int k = 0; k < MAX_DIMENSION; k++) {
        const double x = k < points.cols ? points.at<double>(i, k) : 0;
        position.at[k] = fabs(x) <= (is_cosine ? 0x1.fffffffffffffp1023 : MAX_COORDINATE) ? x : 0;
        max_magnitude = fmax(max_magnitude, fabs(position.at[k]));
    }
    if (is_cosine && max_magnitude > 0) {
        double squared_norm = 0;
        for (double& x : position.at) {
            x /= max_magnitude;
            squared_norm += x * x;
        }
        for (double& x : position.at) {
            x /= sqrt(squared_norm);
        }
    }
    return position;
}

// NaN for a negative weight, so that no sum hides it from the solver's validation.
DEVICE double load_weight(const Matrix& weights, i64 i, i64 len) {
    const double weight = weights.data ? weights.at<double>(i, 0) : 1.0 / len;
    return weight >= 0 ? weight : infinity() - infinity();
}

DEVICE void store_element(const Matrix& out, i64 index, double value) {
    OutputBuffer{(void*)out.data, out.element_type}.store(index, value);
}

struct Cube {
    Position origin;
    double size;
};

// The points' bounding cube, but no more than `max_ratio` times the spread of their bulk, so that distant outliers do
// not take all of the keys' resolution.
DEVICE Cube find_root_cube(const Matrix& points, bool is_cosine, double max_ratio) {
    const Team& team = get_team();
    Position centre = {};
    double radius = infinity();
    auto compute_distance = [](const Position& first, const Position& second) {
        double distance = 0;
#pragma unroll
        for (int k = 0; k < MAX_DIMENSION; k++) {
            distance = fmax(distance, fabs(first.at[k] - second.at[k]));
        }
        return distance;
    };
    // Each round keeps the points within 8 mean distances of the mean, and so removes one scale of outliers.
#pragma unroll 1
    for (int round = 0; round < 8; round++) {
        Position mean = {};
        double count = 0;
        team.for_each_index(points.rows, [&](i64 i) {
            const Position position = load_position(points, i, is_cosine);
            const bool is_kept = compute_distance(position, centre) <= radius;
            count += is_kept;
#pragma unroll
            for (int k = 0; k < MAX_DIMENSION; k++) {
                mean.at[k] += is_kept ? position.at[k] : 0;
            }
        });
        team.reduce(5, count, mean.at[0], mean.at[1], mean.at[2], mean.at[3]);
        for (double& x : mean.at) {
            x /= count;
        }
        double distance_sum = 0;
        team.for_each_index(points.rows, [&](i64 i) {
            const Position position = load_position(points, i, is_cosine);
            distance_sum += compute_distance(position, centre) <= radius ? compute_distance(position, mean) : 0;
        });
        distance_sum = team.reduce_sum(distance_sum);
        // A bulk of duplicates has no spread but the rounding error of its mean.
        if (!(distance_sum > 0x1p-40 * count * compute_distance(mean, {}))) {
            break;
        }
        const double previous_radius = radius;
        centre = mean;
        radius = 8 * distance_sum / count;
        if (radius > previous_radius / 2) {
            break;
        }
    }
    Position high = {{-infinity(), -infinity(), -infinity(), -infinity()}};
    Position negated_low = high;
    team.for_each_index(points.rows, [&](i64 i) {
        const Position position = load_position(points, i, is_cosine);
#pragma unroll
        for (int k = 0; k < MAX_DIMENSION; k++) {
            high.at[k] = fmax(high.at[k], position.at[k]);
            negated_low.at[k] = fmax(negated_low.at[k], -position.at[k]);
        }
    });
    team.reduce(0, high.at[0], high.at[1], high.at[2], high.at[3], negated_low.at[0], negated_low.at[1],
                negated_low.at[2], negated_low.at[3]);
    Cube cube = {};
#pragma unroll
    for (int k = 0; k < MAX_DIMENSION; k++) {
        cube.origin.at[k] = fmax(-negated_low.at[k], centre.at[k] - max_ratio * radius);
        cube.size = fmax(cube.size, fmin(high.at[k], centre.at[k] + max_ratio * radius) - cube.origin.at[k]);
    }
    return cube;
}

// The index along the Hilbert curve (Skilling, 2004) of the nearest cell of a grid with 2^axis_bits cells on each axis.
DEVICE u64 compute_hilbert_key(const Position& position, const Cube& cube, int dimension, int axis_bits) {
    const double cell_count = 1ull << axis_bits;
    u64 cell[MAX_DIMENSION];
#pragma unroll
    for (int k = 0; k < MAX_DIMENSION; k++) {
        // `fmax` also replaces the NaN of a cube of size zero.
        cell[k] = fmin(fmax((position.at[k] - cube.origin.at[k]) / cube.size * cell_count, 0.0), cell_count - 1);
    }
    u64 key = 0;
    for (int bit = axis_bits - 1; bit >= 0; bit--) {
        const u64 low_mask = (1ull << bit) - 1;
#pragma unroll
        for (int k = 0; k < MAX_DIMENSION; k++) {
            if (k < dimension) {
                // The key is the inverse Gray code of the cell's bits. Each reflects or exchanges the lower ones.
                const bool is_set = cell[k] >> bit & 1;
                const u64 exchanged = is_set ? 0 : (cell[0] ^ cell[k]) & low_mask;
                key = 2 * key + ((key & 1) ^ is_set);
                cell[0] ^= is_set ? low_mask : exchanged;
                cell[k] ^= exchanged;
            }
        }
    }
    return key;
}

DEVICE int count_significant_bits(u64 value) {
    int count = 0;
    for (int shift = 32; shift > 0; shift /= 2) {
        count += value >> count >> shift ? shift : 0;
    }
    return count + (value != 0);
}

DEVICE void sort_cloud(const SortJob& job, bool is_cosine) {
    const Team& team = get_team();
    const i64 len = job.points.rows;
    const int dimension = job.points.cols;
    const int axis_bits = min_of(63 / dimension, 48);
    const int key_bits = dimension * axis_bits;
    const Cube cube = find_root_cube(job.points, is_cosine, 1 << (axis_bits / 3 - 2));
    team.for_each_index(len, [&](i64 i) {
        job.keys[0][i] = compute_hilbert_key(load_position(job.points, i, is_cosine), cube, dimension, axis_bits);
        job.indices[0][i] = i;
    });
    team.synchronize();
    int current = 0;
#pragma unroll 1
    for (int shift = 0; shift < key_bits; shift += DIGIT_BITS, current ^= 1) {
        auto get_digit = [&](i64 i) { return u32(job.keys[current][i] >> shift) % DIGIT_COUNT; };
        create_partition(len, job.block_counts, get_digit).for_each_destination([&](i64 i, u32 destination) {
            job.keys[current ^ 1][destination] = job.keys[current][i];
            job.indices[current ^ 1][destination] = job.indices[current][i];
        });
    }

    double total_weight = 0;
    double checksum = 0;
    team.for_each_index(len, [&](i64 i) {
        const i64 previous = i > 0 ? i - 1 : 0;
        const i64 source = job.indices[current][i];
        const double weight = load_weight(job.weights, source, len);
        bool is_duplicate = true;
        for (int k = 0; k < dimension; k++) {
            const double x = job.points.at<double>(source, k);
            is_duplicate &= i == 0 || x == job.points.at<double>(job.indices[current][previous], k);
            store_element(job.sorted.points, i * dimension + k, x);
            checksum += (k + 1) * weight * x;
        }
        total_weight += weight;
        // Half-precision weights keep their type, which tells the solver how far their totals may differ.
        if (job.weights.element_type == BF16 || job.weights.element_type == F16) {
            ((unsigned short*)job.sorted.weights.data)[i] =
                ((const unsigned short*)job.weights.data)[source * job.weights.row_stride];
        } else if (job.weights.data) {
            store_element(job.sorted.weights, i, job.weights.at<double>(source, 0));
        }
        job.sorted.source_indices[i] = source;
        job.sorted.target_indices[source] = i;
        const u64 difference = job.keys[current][i] ^ job.keys[current][previous];
        job.shared_depths[i] =
            difference ? key_bits - count_significant_bits(difference) : DUPLICATE_DEPTH - !is_duplicate;
    });
    team.reduce(2, total_weight, checksum);

    create_partition(len, job.block_counts, [&](i64 i) { return job.shared_depths[i]; }).count_digits();
    if (team.rank == 0) {
        u32 count = 0;
        for (int rank = 0; rank < team.size; rank++) {
            count += job.block_counts[rank * DIGIT_COUNT + threadIdx.x];
        }
        Team::get_slot(0) = count;
        run_serially([&] {
            job.summary->root_size = cube.size;
            job.summary->total_weight = total_weight;
            job.summary->checksum = checksum;
            double cell_count = 1;
            for (int depth = 0; depth <= DUPLICATE_DEPTH; depth++) {
                job.summary->cell_counts[depth] = cell_count;
                cell_count += ((const double*)get_shared_memory())[depth];
            }
        });
    }
}

KERNEL(sort_clouds, SortArgs, 4) {
    Team& team = get_team();
    team.initialize(args.team);
    for (int index = team.index; index < 2; index += args.team.team_count) {
        sort_cloud(args.jobs[index], args.is_cosine);
    }
}

struct MergeArgs {
    TeamArgs team;
    OrderedCloud sorted, merged;
    const u32* shared_depths;
    i64 depth, is_cosine;
    double weight_scale;
    // The number of positive weights in each cell.
    double* support_counts;
    // One more than the cells.
    u32 *cell_starts, *block_counts;
};

// Sums over a cell. Offsets are from its first point, so that clouds far from the origin lose no precision.
struct CellSums {
    double weight, support_count;
    Position offset;
};

// One thread's part of the sums: every `step`-th point, from the `lane`-th.
DEVICE CellSums sum_cell(const MergeArgs& args, i64 cell, int lane, int step) {
    const Matrix& points = args.sorted.points;
    const Position first = load_position(points, args.cell_starts[cell], args.is_cosine);
    const i64 end = args.cell_starts[cell + 1];
    CellSums sums = {};
    for (i64 i = args.cell_starts[cell] + lane; i < end; i += step) {
        const double weight = load_weight(args.sorted.weights, i, points.rows);
        const Position position = load_position(points, i, args.is_cosine);
        sums.weight += weight;
        sums.support_count += weight > 0;
#pragma unroll
        for (int k = 0; k < MAX_DIMENSION; k++) {
            sums.offset.at[k] += weight * (position.at[k] - first.at[k]);
        }
    }
    return sums;
}

// A cell becomes its centre of mass. One of duplicates, or without weight, becomes its first point, bit for bit.
DEVICE void write_cell(const MergeArgs& args, i64 cell, const CellSums& sums) {
    const Matrix& points = args.sorted.points;
    const i64 start = args.cell_starts[cell];
    const Position first = load_position(points, start, args.is_cosine);
    const bool is_mean = args.depth < DUPLICATE_DEPTH && sums.weight > 0;
#pragma unroll
    for (int k = 0; k < MAX_DIMENSION; k++) {
        if (k < points.cols) {
            const double x = is_mean ? first.at[k] + sums.offset.at[k] / sums.weight : points.at<double>(start, k);
            store_element(args.merged.points, cell * points.cols + k, x);
        }
    }
    store_element(args.merged.weights, cell, sums.weight * args.weight_scale);
    args.support_counts[cell] = sums.support_count;
    args.merged.source_indices[cell] = args.sorted.source_indices[start];
}

// A thread sums a cell of up to 32 points, and a warp sums a larger one.
KERNEL(merge_cells, MergeArgs, 4) {
    Team& team = get_team();
    team.initialize(args.team);
    const i64 len = args.sorted.points.rows;
    const i64 cell_count = args.merged.points.rows;
    auto is_continuation = [&](i64 i) { return u32(i > 0 && args.shared_depths[i] >= args.depth); };
    create_partition(len, args.block_counts, is_continuation).for_each_destination([&](i64 i, u32 destination) {
        // The cells' first points precede all others.
        const bool is_first = destination < cell_count;
        args.merged.target_indices[i64(args.sorted.source_indices[i])] =
            is_first ? destination : i - 1 - (destination - cell_count);
        if (is_first) {
            args.cell_starts[destination] = i;
        }
        if (i == 0) {
            args.cell_starts[cell_count] = len;
        }
    });
    const ThreadGroup warp(32);
    const int cells_per_warp = len > 32 * cell_count ? 1 : 32;
    const i64 stride = team.count_threads() / 32 * cells_per_warp;
    for (i64 first_cell = team.get_thread_index() / 32 * cells_per_warp; first_cell < cell_count;
         first_cell += stride) {
        const i64 cell = first_cell + warp.lane;
        const bool is_in_range = warp.lane < cells_per_warp && cell < cell_count;
        const bool is_large = is_in_range && args.cell_starts[cell + 1] - args.cell_starts[cell] > 32;
        CellSums sums = is_in_range && !is_large ? sum_cell(args, cell, 0, 1) : CellSums{};
        for (u32 large_mask = __ballot_sync(FULL_MASK, is_large); large_mask; large_mask &= large_mask - 1) {
            const int owner = __ffs(large_mask) - 1;
            CellSums large = sum_cell(args, first_cell + owner, warp.lane, 32);
            large.weight = warp.reduce(large.weight, Sum());
            large.support_count = warp.reduce(large.support_count, Sum());
            for (double& offset : large.offset.at) {
                offset = warp.reduce(offset, Sum());
            }
            sums = warp.lane == owner ? large : sums;
        }
        if (is_in_range) {
            write_cell(args, cell, sums);
        }
    }
}

// out[i] = source[indices[i]], or source[i] if `indices` is null.
struct RowGather {
    Matrix source;
    const double* indices;
    OutputBuffer out;
    i64 element_count;
};

struct GatherRowsArgs {
    const RowGather* gathers;
};

// A thread for each element, and a row of the grid for each gather.
KERNEL(gather_rows, GatherRowsArgs, 4) {
    const RowGather& gather = args.gathers[blockIdx.y];
    const i64 index = get_global_thread_index();
    if (index < gather.element_count) {
        const i64 row = index / gather.source.cols;
        const i64 source_row = gather.indices ? i64(gather.indices[row]) : row;
        gather.out.store(index, gather.source.at<double>(source_row, index - row * gather.source.cols));
    }
}
