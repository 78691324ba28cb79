// The device version of src/transport/sinkhorn/connectivity.rs, which explains it: the cost of moving a residual across
// the gaps between groups of columns.
//
// The grid's cells are in a hash table, and its components are found by a lock-free union-find.
// A cell is named by its lowest column, and masses are summed in fixed point, so the result does not depend on the
// order of the atomic operations.
#pragma once
#include "sinkhorn/solver/cost_scale.cuh"

constexpr int MAX_GRID_DIMENSION = 4;
constexpr int LANDMARK_COUNT = 8;
constexpr double GAP_WIDTH = 3;
constexpr double MIN_CONDUCTING_FRACTION = 0.02;
constexpr double FIXED_POINT_UNIT = 0x1p60;
constexpr u32 NO_CELL = 0xffffffff;

// The scratch memory of one column.
struct alignas(16) GridColumn {
    Vec4<u32> indices;
    double point[MAX_GRID_DIMENSION];
    double target, residual;
    // Of the cell that this column names, and of the component whose root it is.
    u64 cell_mass, cell_residual, component_residual;
    u32 parent, is_cell;
    // While a cost matrix is embedded.
    double axes[LANDMARK_COUNT];
};

// `GRID_COLUMN_LEN` in src/cuda/sinkhorn/solver.rs.
static_assert(sizeof(GridColumn) == 20 * sizeof(double));

// Coordinates from the differences between a few rows. Returns false if those have forbidden or huge entries.
DEVICE bool embed_matrix(GridColumn* grid, double* scratch) {
    const Team& team = get_team();
    const Problem& problem = get_problem();
    const int input = problem.sides[0].input;
    const i64 len = problem.sides[1].len();
    double* landmarks = scratch + problem.sides[0].len();
    if (team.rank == 0) {
        const IndexSampler sampler = IndexSampler::create(input, scratch);
        if (threadIdx.x < LANDMARK_COUNT) {
            landmarks[threadIdx.x] = sampler.draw(threadIdx.x, 0.618033988749895);
        }
    }
    team.synchronize();
    double max_magnitude = 0;
    double negated_min = -infinity();
    // `axes[0]` is the pivot, which starts as the constant vector.
    team.for_each_index(len, [&](i64 j) {
        GridColumn& column = grid[j];
        const double first_cost = problem.evaluate_cost(input, landmarks[0], 1 - input, j);
        double sum = 0;
#pragma unroll 1
        for (int axis = 0; axis < LANDMARK_COUNT; axis++) {
            const double cost = problem.evaluate_cost(input, landmarks[axis], 1 - input, j);
            column.axes[axis] = axis == 0 ? 1 : cost - first_cost;
            sum += cost;
            max_magnitude = fmax(max_magnitude, fabs(cost));
            negated_min = fmax(negated_min, -cost);
        }
        column.point[MAX_GRID_DIMENSION - 1] = sum / LANDMARK_COUNT;
    });
    team.reduce(0, max_magnitude, negated_min);
    if (max_magnitude >= 1e70) {
        return false;
    }
    team.for_each_index(len, [&](i64 j) {
        double& coordinate = grid[j].point[MAX_GRID_DIMENSION - 1];
        coordinate = sqrt(fmax(coordinate + negated_min, 0.0));
    });

    // Gram-Schmidt with pivoting. Each axis has a slot of the reductions.
    auto reduce_axes = [&](auto term) {
#pragma unroll 1
        for (int axis = 0; axis < LANDMARK_COUNT; axis++) {
            double sum = 0;
            team.for_each_index(len, [&](i64 j) { sum += grid[j].target * term(grid[j].axes, axis); });
            Team::get_slot(axis) = sum;
        }
        reduce_slots(LANDMARK_COUNT, 0, TEAM_SCOPE);
    };
    int pivot = 0;
    u32 used_mask = 1;
    double pivot_squared_norm = 1;
#pragma unroll 1
    for (int k = 0; k < MAX_GRID_DIMENSION - 1; k++) {
        reduce_axes([&](double* axes, int axis) { return axes[axis] * axes[pivot]; });
        reduce_axes([&](double* axes, int axis) {
            axes[axis] -= used_mask >> axis & 1 ? 0 : team.results[axis] / pivot_squared_norm * axes[pivot];
            return axes[axis] * axes[axis];
        });
        pivot_squared_norm = 0;
        for (int axis = 0; axis < LANDMARK_COUNT; axis++) {
            if (!(used_mask >> axis & 1) && team.results[axis] > pivot_squared_norm) {
                pivot = axis;
                pivot_squared_norm = team.results[axis];
            }
        }
        if (pivot_squared_norm == 0) {
            break;
        }
        used_mask |= 1u << pivot;
        const double scale = 1 / sqrt(5 * sqrt(pivot_squared_norm));
        team.for_each_index(len, [&](i64 j) { grid[j].point[k] = scale * grid[j].axes[pivot]; });
    }
    return true;
}

// The occupied cells at one cell size, in a table with linear probing. A slot holds a column of its cell.
struct CellGrid {
    GridColumn* columns;
    u32* slots;
    u32 slot_mask;
    // The cells are 2^level times as wide as the finest.
    int level, dimension;

    DEVICE Vec4<u32> get_key(u32 j) const {
        const Vec4<u32> indices = columns[j].indices;
        return {{indices.at[0] >> level, indices.at[1] >> level, indices.at[2] >> level, indices.at[3] >> level}};
    }

    // Calls `read_slot` along the probe sequence, and returns the slot that is empty or has the cell `key`.
    template <class ReadSlot> DEVICE u32* probe(const Vec4<u32>& key, ReadSlot read_slot) const {
        u32 hash = 0;
#pragma unroll
        for (int k = 0; k < MAX_GRID_DIMENSION; k++) {
            hash = (hash + key.at[k]) * 0x9e3779b1u;
            hash ^= hash >> 15;
        }
        for (;; hash++) {
            u32* slot = slots + (hash & slot_mask);
            const u32 j = read_slot(slot);
            if (j == NO_CELL) {
                return slot;
            }
            const Vec4<u32> other = get_key(j);
            if (other.at[0] == key.at[0] && other.at[1] == key.at[1] && other.at[2] == key.at[2] &&
                other.at[3] == key.at[3]) {
                return slot;
            }
        }
    }

    DEVICE void insert_column(u32 j) const {
        atomicMin(probe(get_key(j), [&](u32* slot) { return atomicCAS(slot, NO_CELL, j); }), j);
    }

    DEVICE u32 find_cell(const Vec4<u32>& key) const {
        return *probe(key, [](u32* slot) { return *slot; });
    }

    // With path halving. A parent that another thread has replaced is still an ancestor.
    DEVICE u32 find_root(u32 j) const {
        for (u32 parent = columns[j].parent; parent != j; parent = columns[j].parent) {
            const u32 grandparent = columns[parent].parent;
            columns[j].parent = grandparent;
            j = grandparent;
        }
        return j;
    }

    // The higher root becomes a child of the lower, so there are no cycles.
    DEVICE void join_components(u32 first, u32 second) const {
        while (true) {
            first = find_root(first);
            second = find_root(second);
            const u32 low = min_of(first, second);
            const u32 high = first ^ second ^ low;
            if (low == high || (first = atomicCAS(&columns[high].parent, high, low)) == high) {
                return;
            }
            second = low;
        }
    }

    // A cell below `min_mass` joins its first neighbour of at least `min_mass`, and is never a parent.
    DEVICE void connect_cell(u32 j, u64 min_mass) const {
        const bool is_conducting = columns[j].cell_mass >= min_mass;
        const Vec4<u32> key = get_key(j);
        const int direction_count = dimension == 1 ? 3 : dimension == 2 ? 9 : dimension == 3 ? 27 : 81;
        // The base-3 digits of `direction`, less 1, are a neighbour's offsets. The upper half covers each pair once.
        for (int direction = direction_count / 2 + 1; direction < direction_count; direction++) {
            for (int sign = is_conducting ? 1 : -1; sign <= 1; sign += 2) {
                Vec4<u32> other_key = key;
                int digits = direction;
#pragma unroll
                for (int k = 0; k < MAX_GRID_DIMENSION; k++) {
                    other_key.at[k] += k < dimension ? sign * (digits % 3 - 1) : 0;
                    digits /= 3;
                }
                const u32 neighbour = find_cell(other_key);
                if (neighbour == NO_CELL || columns[neighbour].cell_mass < min_mass) {
                    continue;
                }
                if (!is_conducting) {
                    columns[j].parent = neighbour;
                    return;
                }
                join_components(j, neighbour);
            }
        }
    }

    // The mass that must move between the connected components, or a negative number if there is one component.
    DEVICE double sum_crossing_mass(i64 len, double total_residual) const {
        const Team& team = get_team();
        auto for_each_column = [&](bool only_cells, auto visit) {
            team.for_each_index(len, [&](i64 j) {
                if (only_cells ? columns[j].is_cell : columns[j].target > 0) {
                    visit(u32(j), columns[j]);
                }
            });
        };
        team.for_each_index(slot_mask + 1LL, [&](i64 slot) { slots[slot] = NO_CELL; });
        for_each_column(false, [&](u32 j, GridColumn& column) {
            column.cell_mass = column.cell_residual = column.component_residual = 0;
            column.parent = j;
        });
        team.synchronize();
        for_each_column(false, [&](u32 j, GridColumn&) { insert_column(j); });
        team.synchronize();
        for_each_column(false, [&](u32 j, GridColumn& column) {
            const u32 cell = find_cell(get_key(j));
            column.is_cell = cell == j;
            atomicAdd(&columns[cell].cell_mass, (u64)(column.target * FIXED_POINT_UNIT));
            atomicAdd(&columns[cell].cell_residual, (u64)(i64)(column.residual * FIXED_POINT_UNIT));
        });
        team.synchronize();
        double typical_mass = 0;
        for_each_column(true, [&](u32, GridColumn& cell) {
            const double mass = cell.cell_mass / FIXED_POINT_UNIT;
            typical_mass += mass * mass;
        });
        const u64 min_mass =
            fmin(total_residual, MIN_CONDUCTING_FRACTION * team.reduce_sum(typical_mass)) * FIXED_POINT_UNIT;
        for_each_column(true, [&](u32 j, GridColumn&) { connect_cell(j, min_mass); });
        team.synchronize();
        double component_count = 0;
        for_each_column(true, [&](u32 j, GridColumn& cell) {
            const u32 root = find_root(j);
            component_count += root == j;
            atomicAdd(&columns[root].component_residual, cell.cell_residual);
        });
        if (team.reduce_sum(component_count) <= 1) {
            return -1;
        }
        double crossing_mass = 0;
        for_each_column(true,
                        [&](u32, GridColumn& cell) { crossing_mass += fabs((double)(i64)cell.component_residual); });
        return team.reduce_sum(crossing_mass) / (2 * FIXED_POINT_UNIT);
    }
};

DEVICE bool has_grid_embedding() {
    return COST_KERNEL != TENSOR_CORE && get_problem().get_dimension() <= MAX_GRID_DIMENSION;
}

// The estimate, from gaps that cost about `min_gap_cost` or more. The caller has set each column's `target` and
// `residual`. After the m columns, `grid` has room for 2 m + n + LANDMARK_COUNT doubles.
DEVICE_NOINLINE double estimate_bottleneck_cost(GridColumn* grid, double min_gap_cost) {
    const Team& team = get_team();
    const Problem& problem = get_problem();
    const i64 len = problem.sides[1].len();
    const int dimension = COST_KERNEL == COST_MATRIX ? MAX_GRID_DIMENSION : problem.get_dimension();
    const Matrix points = problem.descriptor.clouds.sides[problem.sides[1].input].points;
    team.for_each_index(len, [&](i64 j) {
        grid[j].is_cell = false;
        for (int k = 0; k < MAX_GRID_DIMENSION; k++) {
            grid[j].point[k] = k < problem.get_dimension() ? points.at<double>(j, k) : 0;
        }
    });
    if (COST_KERNEL == COST_MATRIX && !embed_matrix(grid, (double*)(grid + len))) {
        return infinity();
    }
    const bool is_squared = COST_KERNEL == COST_MATRIX || problem.is_centred();

    // Slot k is the negated minimum of coordinate k, and slot k + MAX_GRID_DIMENSION its maximum.
#pragma unroll 1
    for (int slot = 0; slot < 2 * MAX_GRID_DIMENSION; slot++) {
        double bound = -infinity();
        team.for_each_index(len, [&](i64 j) {
            const double x = grid[j].point[slot % MAX_GRID_DIMENSION];
            bound = grid[j].target > 0 ? fmax(bound, slot < MAX_GRID_DIMENSION ? -x : x) : bound;
        });
        Team::get_slot(slot) = bound;
    }
    reduce_slots(2 * MAX_GRID_DIMENSION, ~0u, TEAM_SCOPE);
    double extent = 0;
    for (int k = 0; k < MAX_GRID_DIMENSION; k++) {
        extent = fmax(extent, team.results[k] + team.results[k + MAX_GRID_DIMENSION]);
    }
    double cell_size = fmax(is_squared ? sqrt(min_gap_cost) : min_gap_cost, extent * 0x1p-30);
    const double inverse_size = 1 / cell_size;
    double total_residual = 0;
    team.for_each_index(len, [&](i64 j) {
        total_residual += fabs(grid[j].residual);
        for (int k = 0; k < MAX_GRID_DIMENSION; k++) {
            grid[j].indices.at[k] = grid[j].target > 0 ? (grid[j].point[k] + team.results[k]) * inverse_size : 0;
        }
    });
    total_residual = team.reduce_sum(total_residual);

    CellGrid cells = {grid, (u32*)(grid + len), 1, 0, dimension};
    while (cells.slot_mask < 2 * len - 1) {
        cells.slot_mask = 2 * cells.slot_mask + 1;
    }
    double total_cost = 0;
    for (; cell_size < extent; cell_size *= 2) {
        const double crossing_mass = cells.sum_crossing_mass(len, total_residual);
        if (crossing_mass < 0) {
            break;
        }
        total_cost += crossing_mass * (GAP_WIDTH * cell_size) * (is_squared ? GAP_WIDTH * cell_size : 1);
        cells.level++;
    }
    return total_cost;
}
