// Tests every function against known values, and tests the error statuses and messages.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "wasserkern.h"

#define ASSERT(condition) \
    if (!(condition))     \
    fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, wk_last_error()), exit(1)
#define ASSERT_OK(call) ASSERT((call) == WK_OK)
#define ASSERT_NEAR(value, expected) ASSERT(fabs((value) - (expected)) < 1e-5)
#define ASSERT_FAILS(call, status, expected_message) \
    ASSERT((call) == (status) && strstr(wk_last_error(), expected_message))

static wk_context* context;
static const wk_matrix no_matrix;
static const wk_buffer no_output;
static const double source[] = {0, 1}, target[] = {2, 3}, swap_cost[] = {0, 1, 1, 0};

static void test_sinkhorn(void) {
    double plan[4], f[2], g[2], applied[2], value;
    wk_problem problem = {.c = wk_f64(swap_cost, 2, 2), .eps = 1, .rho_a = 1, .rho_b = 1, .tol = 1e-9};
    wk_solution solution = {.f = wk_out_f64(f, 2), .g = wk_out_f64(g, 2), .plan = wk_out_f64(plan, 4)};
    solution.v = wk_f64(source, 2, 1), solution.applied = wk_out_f64(applied, 2);
    ASSERT_OK(wk_sinkhorn(context, &problem, &solution));
    ASSERT_NEAR(plan[0], 0.32205);
    ASSERT_NEAR(plan[1], exp(f[0] + g[1] - 1) / 4);
    ASSERT_NEAR(applied[0], plan[1]);
    ASSERT_NEAR(solution.transport_cost, 2 * plan[1]);

    // y is a strided view: row_stride = 2 skips the NaN.
    const float strided[] = {2, NAN, 3};
    float gradient_x[2], gradient_y[2];
    problem = (wk_problem){.x = wk_f64(source, 2, 1), .y = {strided, 32, 2, 1, 2, 1}, .eps = 1, .tol = 1e-7};
    ASSERT_OK(wk_sinkhorn_divergence(context, &problem, &value, wk_out_f32(gradient_x, 2), no_output));
    ASSERT_NEAR(value, 4);
    ASSERT_NEAR(gradient_x[1], -2);
    solution = (wk_solution){.gradient_x = wk_out_f32(gradient_x, 2), .gradient_y = wk_out_f32(gradient_y, 2)};
    solution.f = wk_out_f64(f, 2), solution.g = wk_out_f64(g, 2);
    ASSERT_OK(wk_sinkhorn(context, &problem, &solution));
    ASSERT_NEAR(gradient_x[0] + gradient_x[1], -4);
    ASSERT_NEAR(gradient_y[0] + gradient_y[1], 4);

    const double start_f[] = {f[0], f[1]}, start_g[] = {g[0], g[1]};
    problem.start_f = start_f, problem.start_g = start_g;
    ASSERT_OK(wk_sinkhorn(context, &problem, &solution));
    ASSERT(solution.iterations == 1);
}

static void test_plans(void) {
    const float costs[] = {0, 1, 1, 0, 0, 0, 0, 0};
    const double weights[] = {1, 1};
    float plans[8];
    const wk_problem problem = {.c = wk_f32(costs, 4, 2), .a = weights, .b = weights, .eps = 1, .fixed_iterations = 5};
    ASSERT_OK(wk_solve_plans(context, &problem, 2, wk_out_f32(plans, 8)));
    ASSERT_NEAR(plans[0], 1 / (1 + exp(-1)));
    ASSERT_NEAR(plans[7], 0.5);
    ASSERT_FAILS(wk_solve_plans(context, &problem, 3, wk_out_f32(plans, 8)), WK_INVALID, "c: has 4 rows");
}

static void test_losses(void) {
    // Translating a point cloud by t costs t^2, and has the gradient -2 t / n.
    const double far_target[] = {3, 4}, with_nan[] = {0, NAN}, grad_output[] = {1, 10};
    wk_loss losses[] = {{.x = wk_f64(source, 2, 1), .y = wk_f64(target, 2, 1)},
                        {.x = wk_f64(source, 2, 1), .y = wk_f64(far_target, 2, 1)}};
    wk_loss_batch batch = {.losses = losses, .count = 2, .is_divergence = true, .eps = 1, .tol = 1e-8};
    double records[128], values[2], gradient_x[4];
    size_t len;
    bool is_pending = true;
    ASSERT_OK(wk_count_record_elements(&batch, &len));
    ASSERT(len <= 128);
    ASSERT_OK(wk_solve_losses(context, &batch, wk_out_f64(records, len), wk_out_f64(values, 2), &is_pending));
    ASSERT(!is_pending);
    ASSERT_NEAR(values[1], 9);
    ASSERT_OK(wk_check_losses(context, &batch, wk_f64(records, len, 1)));
    const wk_loss_gradients gradients = {.x = wk_out_f64(gradient_x, 4)};
    ASSERT_OK(
        wk_compute_loss_gradients(context, &batch, wk_f64(records, len, 1), wk_f64(grad_output, 2, 1), &gradients));
    ASSERT_NEAR(gradient_x[0], -2);
    ASSERT_NEAR(gradient_x[3], -30);

    ASSERT_FAILS(wk_solve_losses(context, &batch, wk_out_f64(records, len - 1), no_output, NULL), WK_INVALID,
                 "records: holds");
    ASSERT_FAILS(wk_solve_losses(context, &batch, no_output, no_output, NULL), WK_INVALID, "records: is null");
    ASSERT_FAILS(wk_check_losses(context, NULL, no_matrix), WK_INVALID, "batch: is null");
    losses[1].y = wk_f64(with_nan, 2, 1);
    ASSERT_FAILS(wk_solve_losses(context, &batch, wk_out_f64(records, len), no_output, NULL), WK_INVALID,
                 "problem 1: y[1, 0]");

    wk_context *cpu_context, *stream_context;
    ASSERT_OK(wk_context_new("cpu", NULL, NULL, &cpu_context));
    batch.is_on_device = true;
    ASSERT_FAILS(wk_solve_losses(cpu_context, &batch, wk_out_f64(records, len), no_output, NULL), WK_INVALID,
                 "GPU memory");
    ASSERT_FAILS(wk_context_new_on_stream(cpu_context, NULL, &stream_context), WK_DEVICE, "requires a CUDA device");
    wk_context_free(cpu_context);
}

static void test_conditional_softmax(void) {
    double values[2], gradient_x[2], plan[4];
    wk_conditional problem = {.x = wk_f64(source, 2, 1), .y = wk_f64(target, 2, 1), .lambda = 2};
    wk_conditional_outputs out = {wk_out_f64(values, 2), wk_out_f64(plan, 4), wk_out_f64(gradient_x, 2), no_output};
    ASSERT_OK(wk_conditional_softmax(context, &problem, &out));
    ASSERT_NEAR(values[0], -2 * log((exp(-2) + exp(-4.5)) / 2));
    ASSERT_NEAR(gradient_x[0], -4 * plan[0] - 6 * plan[1]);

    const uint32_t starts[] = {0, 1, 2}, targets[] = {1, 0}, out_of_range[] = {1, 2};
    problem.starts = starts, problem.targets = targets, problem.cost = "l1";
    ASSERT_OK(wk_conditional_softmax(context, &problem, &out));
    ASSERT_NEAR(values[0], 3);
    problem.targets = out_of_range;
    ASSERT_FAILS(wk_conditional_softmax(context, &problem, &out), WK_INVALID, "targets[1]");

    problem = (wk_conditional){.x = wk_f64(source, 2, 1), .y = wk_f64(target, 2, 1)};
    problem.labels_x = starts, problem.labels_y = targets;
    ASSERT_OK(wk_conditional_softmax(context, &problem, &out));
    ASSERT_NEAR(values[0], 9);
}

static void test_dense_and_neighbours(void) {
    const float w[] = {1, 2, -3, 0.5f}, b[] = {0.5f, 0}, x[] = {1, 1}, huge[] = {3e38f, 3e38f};
    float y[2];
    wk_dense* layer;
    ASSERT_OK(wk_dense_new(context, wk_f32(w, 2, 2), wk_f32(b, 2, 1), true, NULL, &layer));
    ASSERT_OK(wk_dense_forward(context, layer, wk_f32(x, 1, 2), wk_out_f32(y, 2)));
    ASSERT(y[0] == 3.5f && y[1] == 0);
    ASSERT_FAILS(wk_dense_forward(context, layer, wk_f32(x, 1, 2), wk_out_f32(y, 1)), WK_INVALID, "out");
    ASSERT_FAILS(wk_dense_forward(context, layer, wk_f32(huge, 1, 2), wk_out_f32(y, 2)), WK_NOT_FINITE, "overflow");
    wk_dense_free(layer);
    ASSERT_FAILS(wk_dense_new(context, wk_f32(w, 2, 2), no_matrix, true, "f8", &layer), WK_INVALID, "f8");
    ASSERT(layer == NULL);

    uint32_t indices[2];
    ASSERT_OK(wk_nearest_neighbours(context, wk_f64(target, 2, 1), wk_f64(source, 2, 1), 1, indices, wk_out_f32(y, 2)));
    ASSERT(indices[0] == 0 && indices[1] == 0 && y[0] == 2 && y[1] == 1);
}

static void test_regularised_transport(void) {
    const double c[] = {0, 1, 4, 2, 0.5, 3};
    double plan[6];
    wk_regularised solution = {0};
    ASSERT_OK(wk_wdwd(context, wk_f64(c, 2, 3), 1, &solution));
    ASSERT_NEAR(solution.transport_cost, 1.4506646);
    solution.plan = wk_out_f64(plan, 6);
    ASSERT_OK(wk_log_squared(context, wk_f64(c, 2, 3), 0.1, &solution));
    ASSERT_NEAR(solution.transport_cost, 1.629880);
    ASSERT_NEAR(plan[0] + plan[3], 1.0 / 3);
}

static void test_sign_product_and_rademacher(void) {
    double sums[50];
    ASSERT_OK(wk_sign_product(context, wk_f64(target, 2, 1), 7, 0, 50, wk_out_f64(sums, 50)));
    for (int k = 0; k < 50; k++) {
        ASSERT(fabs(sums[k]) == 1 || fabs(sums[k]) == 5);
    }
    // The mean of |2 + 3| and |2 - 3|, over two rows.
    wk_estimate estimate;
    ASSERT_OK(wk_rademacher_linear(context, wk_f64(target, 2, 1), 1, 1, 10000, 0, &estimate));
    ASSERT(fabs(estimate.mean - 1.5) < 4 * estimate.standard_error && estimate.standard_error < 0.011);
    ASSERT_FAILS(wk_rademacher_linear(context, wk_f64(target, 2, 1), 1, 1, 0, 0, &estimate), WK_INVALID, "draws");
    ASSERT_FAILS(wk_sign_product(context, wk_f64(target, 2, 1), 7, 0, 1ull << 60, wk_out_f64(sums, 50)),
                 WK_OUT_OF_MEMORY, "bytes");
}

static bool count_and_cancel(void* call_count) { return ++*(int*)call_count > 0; }

static void test_error_statuses(void) {
    const double with_nan[] = {0, NAN}, weights[] = {0.9, 0.1};
    double short_buffer[3];
    const wk_problem valid_problem = {.x = wk_f64(source, 2, 1), .y = wk_f64(target, 2, 1), .a = weights};
    wk_problem problem = valid_problem;
    wk_solution solution = {0};
    ASSERT_FAILS(wk_sinkhorn(NULL, &problem, &solution), WK_INVALID, "context: is null");
    ASSERT_FAILS(wk_sinkhorn(context, NULL, &solution), WK_INVALID, "problem: is null");
    ASSERT_FAILS(wk_sinkhorn(context, &problem, NULL), WK_INVALID, "solution: is null");
    const struct {
        wk_matrix y;
        const char* expected_message;
    } invalid_cases[] = {
        {no_matrix, "y: is missing"},           {wk_f64(NULL, 2, 1), "y: is null"},
        {wk_f64(with_nan, 2, 1), "y[1, 0]"},    {wk_f64(target, 0, 1), "y: is empty"},
        {wk_f64(target, 1, 2), "columns"},      {wk_f64(target, SIZE_MAX, 8), "y: is larger"},
        {{target, 16, 2, 1, 1, 1}, "32 or 64"}, {{(const char*)target + 1, 64, 1, 1, 1, 1}, "y: is not aligned"},
    };
    for (size_t k = 0; k < sizeof invalid_cases / sizeof *invalid_cases; k++) {
        problem.y = invalid_cases[k].y;
        ASSERT_FAILS(wk_sinkhorn(context, &problem, &solution), WK_INVALID, invalid_cases[k].expected_message);
    }
    solution.plan = wk_out_f64(short_buffer, 3);
    ASSERT_FAILS(wk_sinkhorn(context, &valid_problem, &solution), WK_INVALID, "plan: holds 3");

    problem = valid_problem, problem.max_iterations = 1, solution = (wk_solution){0};
    ASSERT_FAILS(wk_sinkhorn(context, &problem, &solution), WK_NOT_CONVERGED, "max_iterations");
    ASSERT(solution.iterations == 1 && solution.marginal_error > 1e-3);

    int call_count = 0;
    wk_context* other_context;
    ASSERT_FAILS(wk_context_new("unknown-device", NULL, NULL, &other_context), WK_INVALID, "unknown-device");
    ASSERT_FAILS(wk_context_new("cuda:4096", NULL, NULL, &other_context), WK_DEVICE, "cuda:4096");
    ASSERT_OK(wk_context_new(NULL, count_and_cancel, &call_count, &other_context));
    ASSERT_FAILS(wk_sinkhorn(other_context, &valid_problem, &solution), WK_CANCELLED, "cancelled");
    ASSERT(call_count == 1);
    wk_context_free(other_context);
    wk_context_free(NULL);
}

int main(void) {
    ASSERT(strchr(wk_version(), '.'));
    ASSERT_OK(wk_context_new(getenv("WASSERKERN_TEST_DEVICE"), NULL, NULL, &context));
    test_sinkhorn();
    test_plans();
    test_losses();
    test_conditional_softmax();
    test_dense_and_neighbours();
    test_regularised_transport();
    test_sign_product_and_rademacher();
    test_error_statuses();
    wk_context_free(context);
    return 0;
}
