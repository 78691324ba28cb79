// Sorts the n rows and the m columns of a conditional softmax by label, so that each class is one block of pairs.
//
// One team runs a merge sort in which each entry finds its rank in the other run by binary search. It takes log2(n)
// barriers and works on labels of any value, where a counting sort would need their range on the host.
#include "common/matrix.cuh"
#include "common/team.cuh"

// Ordered by label, and then by index.
struct alignas(16) LabelEntry {
    double label;
    i64 index;

    DEVICE bool operator<(const LabelEntry& other) const {
        return label < other.label || (label == other.label && index < other.index);
    }
};

// The outputs are the fields of `DenseProblem` in conditional_tile.cuh, whose column tiles have `block_n` columns.
struct LabelArgs {
    TeamArgs team;
    // Columns.
    Matrix labels[2];
    i64 within, block_n;
    // [2][n + m].
    LabelEntry* entries;
    u32 *row_order, *column_order, *row_ranges;
    Vec4<u32>* row_supports;
    ErrorFlags* error_flags;
};

DEVICE u32 count_smaller(const LabelEntry* entries, i64 len, LabelEntry entry) {
    return find_partition_point(len, [&](i64 position) { return entries[position] < entry; });
}

// A label that is not finite sets the error flag, and becomes infinity to keep the order total.
DEVICE LabelEntry load_entry(const LabelArgs& args, int side, i64 index) {
    const double label = args.labels[side].at<double>(index, 0);
    args.error_flags->check_finite(isfinite(label));
    return {fmin(label, infinity()), index};
}

KERNEL(group_by_label, LabelArgs, 8) {
    Team& team = get_team();
    team.initialize(args.team);
    const i64 n = args.labels[0].rows;
    const i64 m = args.labels[1].rows;
    // The rows' entries, and then the columns'.
    LabelEntry* sorted = args.entries;
    LabelEntry* merged = sorted + n + m;
    team.for_each_index(n + m, [&](i64 k) { sorted[k] = load_entry(args, k >= n, k < n ? k : k - n); });
    team.synchronize();
    for (i64 run_len = 1; run_len < n || run_len < m; run_len *= 2) {
        team.for_each_index(n + m, [&](i64 k) {
            const i64 offset = k < n ? 0 : n;
            const i64 position = k - offset;
            const i64 other_run = (position & -run_len) ^ run_len;
            const i64 other_len = min_of(run_len, (k < n ? n : m) - other_run);
            merged[offset + (position & ~run_len) + count_smaller(sorted + offset + other_run, other_len, sorted[k])] =
                sorted[k];
        });
        team.synchronize();
        LabelEntry* previous = sorted;
        sorted = merged;
        merged = previous;
    }

    const LabelEntry* columns = sorted + n;
    team.for_each_index(n, [&](i64 i) {
        const auto [label, index] = sorted[i];
        const u32 excluded = args.within ? count_smaller(columns, m, load_entry(args, 1, index)) : ~0u;
        args.row_order[i] = index;
        args.row_supports[i] = {
            {count_smaller(columns, m, {label, 0}), count_smaller(columns, m, {label, m}), excluded, u32(index)}};
    });
    team.for_each_index(m, [&](i64 j) { args.column_order[j] = columns[j].index; });
    team.for_each_index(div_ceil(m, args.block_n), [&](i64 tile) {
        const i64 first = tile * args.block_n;
        const i64 last = min_of(first + args.block_n, m) - 1;
        args.row_ranges[2 * tile] = count_smaller(sorted, n, {columns[first].label, 0});
        args.row_ranges[2 * tile + 1] = count_smaller(sorted, n, {columns[last].label, n});
    });
}
