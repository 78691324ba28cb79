// The results of a plan pass: softmins, products, entries and gradients. The whole team calls each function.
#pragma once
#include "sinkhorn/plan_operands.cuh"

DEVICE double get_grad_output() {
    const Matrix& grad_output = get_plan_state().job.grad_output;
    return grad_output.data ? grad_output.at<double>(0, 0) : 1;
}

DEVICE void report_finiteness(bool is_finite) {
    if (ErrorFlags* flags = get_plan_state().error_flags) {
        flags->check_finite(is_finite);
    }
}

// The factor of each row's result, written by `merge_rows`. A plan has no other use for this buffer.
DEVICE double* get_row_scales() { return get_problem().sides[0].log_sums; }

// Merges the splits of each row, and returns whether every softmin is finite. It ends with a barrier.
//
// A row's scale is its mass under the potential `f`, or 1 if that is null, and 0 if the row has no finite cost. The row
// is normalised by terms[i] 2^(score + bias[i]).
DEVICE_NOINLINE bool merge_rows(const double* f, double* softmins) {
    const PlanState& state = get_plan_state();
    const Problem& problem = get_problem();
    const ProblemSide& rows = problem.sides[0];
    const double eps = state.term.eps;
    const double shift = problem.base_cost - state.term.gauge - eps * log(problem.sides[1].total);
    const int num_splits = state.pass.num_splits;
    bool is_finite = true;
    get_team().for_each_index(rows.len(), [&](i64 i) {
        constexpr int STRIDE = CostTile::BLOCK_M;
        RowPartial* partials = state.job.buffers.partials + i / STRIDE * num_splits * STRIDE + i % STRIDE;
        double row_max = LOWEST;
        double row_sum = 0;
#pragma unroll 4
        for (int split = 0; split < num_splits; split++) {
            row_max = fmax(row_max, partials[split * STRIDE].max);
        }
#pragma unroll 1
        for (int split = 0; split < num_splits; split++) {
            RowPartial& partial = partials[split * STRIDE];
            const double rescale = partial.sum == 0 ? 0 : fast_exp2(partial.max - row_max);
            row_sum += partial.sum * rescale;
            partial.sum = rescale;
        }
        const double inverse_sum = row_sum == 0 ? 0 : 1 / row_sum;
#pragma unroll 1
        for (int split = 0; split < num_splits; split++) {
            partials[split * STRIDE].sum *= inverse_sum;
        }
        const double softmin =
            row_sum == 0 ? infinity() : shift + rows.get_offset(i) - (row_max + log2(row_sum)) * (eps * LN_2);
        is_finite &= isfinite(softmin);
        if (softmins) {
            softmins[i] = softmin;
        }
        double scale = row_sum != 0;
        if (f) {
            scale = rows.weights[i] > 0 ? rows.weights[i] * rows.total * exp((f[i] - softmin) / eps) : 0;
        }
        get_row_scales()[i] = scale;
        rows.bias[i] = -row_max;
        rows.terms[i] = inverse_sum;
    });
    return !get_team().reduce_any(!is_finite);
}

// One pass's part in a sum of passes with the same rows.
struct Contribution {
    // 1, or minus a power of two, so that equal terms cancel exactly.
    double coefficient;
    // Unless it is the first, it adds `totals`. Unless it is the last, it writes them instead of the output.
    bool is_first, is_last;
};

// Writes each row's mean times its scale.
template <class Product> DEVICE_NOINLINE void write_products(Contribution contribution) {
    const Team& team = get_team();
    const PlanState& state = get_plan_state();
    const Problem& problem = get_problem();
    const PlanPass pass = state.pass;
    const i64 len = problem.sides[0].len();
    const OutputBuffer out = state.job.geometry_outputs[problem.sides[0].input];
    double* totals = state.job.buffers.totals;
    const double grad_output = get_grad_output();
    const u32 group_count = pass.count_groups();
    bool is_finite = true;
    for (i64 item = team.rank; item < count_row_blocks() * group_count; item += team.size) {
        const i64 row_block = item / group_count;
        const int group = item - row_block * group_count;
        // Indices are clamped rather than tested, so all of a thread's loads are in flight at once.
        auto get_i = [&](int e) { return min_of(row_block * CostTile::BLOCK_M + Product::get_row(e), len - 1); };
        auto get_k = [&](int e) { return min_of((i64)group * GROUP_WIDTH + Product::get_column(e), pass.width - 1); };
        auto for_each_sum = [](auto visit) {
#pragma unroll
            for (int e = 0; e < GROUP_WIDTH; e++) {
                visit(e);
            }
        };
        double results[GROUP_WIDTH] = {};
#pragma unroll 1
        for (i64 block = row_block * pass.num_splits; block < (row_block + 1) * pass.num_splits; block++) {
            double sums[GROUP_WIDTH];
            Product::load_sums(sums, block, group);
            const RowPartial* partials = state.job.buffers.partials + block * CostTile::BLOCK_M;
            for_each_sum([&](int e) {
                // A split whose tiles were all truncated has not written its sums.
                const double factor = global_ref<double>(&partials[Product::get_row(e)].sum);
                results[e] += factor == 0 ? 0 : factor * sums[e];
            });
        }
        for_each_sum([&](int e) { results[e] *= pass.scale; });
        if (!Product::HAS_ALL_FACTORS && state.job.kind == MEAN) {
            for_each_sum([&](int e) { results[e] *= get_column_scale(get_k(e)); });
        } else if (!Product::HAS_ALL_FACTORS && COST_KERNEL == TENSOR_CORE) {
            const PointCloud* clouds = problem.descriptor.clouds.sides;
            const double* centre = clouds[problem.sides[1].input].centre;
            with_typed_loads(clouds[problem.sides[0].input].points, [&](auto load) {
                for_each_sum([&](int e) { results[e] += 2 * (load(get_i(e), get_k(e)) - centre[get_k(e)]); });
            });
        }
        auto is_in_range = [&](int e) {
            return row_block * CostTile::BLOCK_M + Product::get_row(e) < len &&
                   (i64)group * GROUP_WIDTH + Product::get_column(e) < pass.width;
        };
        for_each_sum([&](int e) {
            const bool has_total = !contribution.is_first && is_in_range(e);
            const double total = has_total ? global_ref<double>(totals + get_i(e) * pass.width + get_k(e)) : 0;
            const double row_scale = global_ref<double>(get_row_scales() + get_i(e));
            results[e] = fma(contribution.coefficient, row_scale * results[e], total);
        });
        for_each_sum([&](int e) {
            const i64 index = get_i(e) * pass.width + get_k(e);
            if (is_in_range(e) && contribution.is_last) {
                is_finite &= out.store(index, results[e] * grad_output);
            } else if (is_in_range(e)) {
                totals[index] = results[e];
            }
        });
    }
    report_finiteness(is_finite);
}

// Under the cosine cost, `totals` is the gradient in the normalised points. This writes that in the caller's.
DEVICE_NOINLINE void write_cosine_gradient(int input) {
    const PlanJob& job = get_plan_state().job;
    const Matrix points = get_problem().descriptor.inputs[input].operand;
    const double grad_output = get_grad_output();
    bool is_finite = true;
    get_team().synchronize();
    for_each_point(points, [&](const ThreadGroup& group, i64 i, i64 d) {
        normalise_point(group, points, i, d, true, job.buffers.totals + i * d, [&](i64 k, double value) {
            is_finite &= job.geometry_outputs[input].store(i * d + k, value * grad_output);
        });
    });
    report_finiteness(is_finite);
}

// Stores scale * probabilities, this thread's part of one row of a tile, whose first element has the `index` in `out`.
// The row ends `remaining_columns` after that element.
DEVICE void store_entries(OutputBuffer out, i64 index, int remaining_columns, bool is_aligned, double scale,
                          const T (&probabilities)[CostTile::THREAD_N]) {
    auto get_offset = [](int c) { return CostTile::get_column(c) - CostTile::get_column(0); };
    auto store_elements = [&](auto* data) {
#pragma unroll
        for (int c = 0; c < CostTile::THREAD_N; c++) {
            if (get_offset(c) < remaining_columns) {
                data[index + get_offset(c)] = scale * probabilities[c];
            }
        }
    };
    if (out.element_type == F64) {
        store_elements(&global_ref<double>(out.data));
    } else if (!is_aligned) {
        store_elements(&global_ref<float>(out.data));
    } else {
#pragma unroll
        for (int c = 0; c < CostTile::THREAD_N; c += 4) {
            Vec4<float> entries;
#pragma unroll
            for (int e = 0; e < 4; e++) {
                entries.at[e] = scale * probabilities[c + e];
            }
            if (get_offset(c) < remaining_columns) {
                global_ref<Vec4<float>>((float*)out.data + index + get_offset(c)) = entries;
            }
        }
    }
}

// Writes the job's rows of the plan, by a second pass.
DEVICE void write_entries() {
    const Team& team = get_team();
    const Problem& problem = get_problem();
    const ProblemSide& rows = problem.sides[0];
    const ProblemSide& columns = problem.sides[1];
    const PlanJob& job = get_plan_state().job;
    const u32 first_block = job.first_row / CostTile::BLOCK_M * job.num_splits[1];
    for (u32 block = first_block + team.rank;
         block < div_ceil(job.first_row + job.row_count, CostTile::BLOCK_M) * job.num_splits[1]; block += team.size) {
        const BlockTile block_tile(block, job.num_splits[1], columns.len());
        auto store_tile = [&](auto& tile, i64 column) {
            const T softmax_scale_log2 = problem.softmax_scale_log2;
            const ColumnFragment bias(columns.bias, column);
            CostTile::for_each_element(
                [&](int r, int c) { tile[r][c] = fma(tile[r][c], softmax_scale_log2, bias[c]); });
            const OutputBuffer out = job.geometry_outputs[0];
            const i64 m = columns.len();
            const i64 j = column + CostTile::get_column(0);
            const bool is_aligned = m % 4 == 0 && (u64)out.data % 16 == 0;
            // Each row is shifted into `tile[0]`, since unrolling the stores would double the module's compile time.
#pragma unroll 1
            for (int r = 0; r < CostTile::THREAD_M; r++) {
                const i64 i = block_tile.first_row + CostTile::get_row(r);
                if (i >= job.first_row && i < job.first_row + job.row_count) {
                    const T row_bias = rows.bias[i];
                    const double scale = get_row_scales()[i] * rows.terms[i] * get_grad_output();
                    const double max_entry = scale * (1 << (int)MAX_LOG2_PROBABILITY);
                    report_finiteness(out.element_type == F32 ? isfinite((float)max_entry) : isfinite(max_entry));
#pragma unroll
                    for (int c = 0; c < CostTile::THREAD_N; c++) {
                        tile[0][c] = fast_exp2(tile[0][c] + row_bias);
                    }
                    store_entries(out, (i - job.first_row) * m + j, min_of<i64>(m - j, CostTile::BLOCK_N), is_aligned,
                                  scale, tile[0]);
                }
                CostTile::for_each_element(
                    [&](int r, int c) { tile[r][c] = tile[min_of(r + 1, CostTile::THREAD_M - 1)][c]; });
            }
        };
        CostTile::for_each_tile(rows.source, columns.source, problem.pairwise_op, block_tile.first_row,
                                block_tile.first_tile, block_tile.tile_count, store_tile);
    }
}

// The formulas of `Coupling::gradient_a`. In a divergence, the terms in the totals cancel.
DEVICE_NOINLINE void write_weight_gradient(int input) {
    const Problem& problem = get_problem();
    const PlanJob& job = get_plan_state().job;
    const Record& record = job.record;
    const double eps = record.get_summary(0).eps;
    const double grad_output = get_grad_output();
    bool is_finite = true;
    get_team().for_each_index(problem.descriptor.inputs[input].operand.rows, [&](i64 i) {
        auto compute_term = [&](int term, int side) {
            const double f = record.get_potential(term, side)[i];
            const double rho = problem.descriptor.inputs[side].rho;
            return isinf(rho) ? f : -(rho + eps) * expm1(-f / rho);
        };
        const double rest = record.term_count == 1 ? eps * (problem.weights[1 - input].total - 1)
                                                   : -(compute_term(1 + input, 0) + compute_term(1 + input, 1)) / 2;
        is_finite &= job.weight_outputs[input].store(i, (compute_term(0, input) + rest) * grad_output);
    });
    report_finiteness(is_finite);
}

// Fills the outputs of a failed problem with NaN.
DEVICE_NOINLINE void write_failure() {
    const PlanJob& job = get_plan_state().job;
    auto fill = [](OutputBuffer out, i64 len) {
        get_team().for_each_index(out.data ? len : 0, [&](i64 i) { out.store(i, __uint_as_float(0x7fc00000)); });
    };
    fill({job.softmins, F64}, job.softmin_count);
    if (job.kind == ENTRIES) {
        fill(job.geometry_outputs[0], job.row_count * job.record.m);
    }
    for (int input = 0; job.kind == LOSS_GRADIENTS && input < 2; input++) {
        const Matrix& operand = get_problem().descriptor.inputs[input].operand;
        fill(job.geometry_outputs[input], operand.rows * operand.cols);
        fill(job.weight_outputs[input], operand.rows);
    }
    report_finiteness(false);
}
