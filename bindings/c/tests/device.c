// Tests the losses on device pointers and a caller's stream. It needs a GPU or the emulator, and links to libcuda.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "wasserkern.h"

#define ASSERT(condition) \
    if (!(condition))     \
    fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, wk_last_error()), exit(1)
// WK_OK and CUDA_SUCCESS are both 0.
#define ASSERT_OK(call) ASSERT((call) == 0)
#define ASSERT_NEAR(value, expected) ASSERT(fabs((value) - (expected)) < 1e-4)

// The driver API, declared here so that the test needs no toolkit. A CUdeviceptr has the size of a pointer.
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxPushCurrent_v2(void* context);
int cuStreamCreate(void** stream, unsigned flags);
int cuStreamSynchronize(void* stream);
int cuMemAlloc_v2(void** address, size_t bytes);
int cuMemcpyHtoDAsync_v2(void* destination, const void* source, size_t bytes, void* stream);
int cuMemcpyDtoHAsync_v2(void* destination, const void* source, size_t bytes, void* stream);

static void* stream;

static void* allocate_on_device(size_t bytes) {
    void* address;
    ASSERT_OK(cuMemAlloc_v2(&address, bytes));
    return address;
}

// Only work that is enqueued later on `stream` sees the values.
static wk_matrix upload_column(const float* values, size_t len) {
    float* address = allocate_on_device(len * sizeof(float));
    ASSERT_OK(cuMemcpyHtoDAsync_v2(address, values, len * sizeof(float), stream));
    return wk_f32(address, len, 1);
}

static void download_buffer(float* out, wk_buffer buffer) {
    ASSERT_OK(cuMemcpyDtoHAsync_v2(out, buffer.data, buffer.len * sizeof(float), stream));
    ASSERT_OK(cuStreamSynchronize(stream));
}

int main(void) {
    wk_context *parent, *context;
    void* primary_context;
    ASSERT_OK(wk_context_new("cuda", NULL, NULL, &parent));
    ASSERT_OK(cuDevicePrimaryCtxRetain(&primary_context, 0));
    ASSERT_OK(cuCtxPushCurrent_v2(primary_context));
    ASSERT_OK(cuStreamCreate(&stream, 1));
    ASSERT_OK(wk_context_new_on_stream(parent, stream, &context));
    wk_context_free(parent);

    // Translating a point cloud by t costs t^2, and has the gradient -2 t a[i].
    static const float x[] = {0, 1}, y[] = {2, 3}, far_y[] = {3, 4}, weights[] = {0.25f, 0.75f}, factors[] = {1, 10};
    static const float negative_weights[] = {1.5f, -0.5f};
    const wk_matrix a = upload_column(weights, 2), grad_output = upload_column(factors, 2);
    wk_loss losses[] = {{.x = upload_column(x, 2), .y = upload_column(y, 2)},
                        {.x = upload_column(x, 2), .y = upload_column(far_y, 2), .a = a, .b = a}};
    wk_loss_batch batch = {
        .losses = losses, .count = 2, .is_divergence = true, .is_on_device = true, .eps = 1, .tol = 1e-7};
    size_t len;
    ASSERT_OK(wk_count_record_elements(&batch, &len));
    double* records = allocate_on_device(len * sizeof(double));
    const wk_buffer values = wk_out_f32(allocate_on_device(2 * sizeof(float)), 2);
    const wk_loss_gradients gradients = {.x = wk_out_f32(allocate_on_device(4 * sizeof(float)), 4)};
    float host_values[2], host_gradient[4];
    bool is_pending;

    ASSERT_OK(wk_solve_losses(context, &batch, wk_out_f64(records, len), values, &is_pending));
    ASSERT(!is_pending);
    ASSERT_OK(wk_compute_loss_gradients(context, &batch, wk_f64(records, len, 1), grad_output, &gradients));
    download_buffer(host_values, values), download_buffer(host_gradient, gradients.x);
    ASSERT_NEAR(host_values[0], 4);
    ASSERT_NEAR(host_values[1], 9);
    ASSERT_NEAR(host_gradient[0], -2);
    ASSERT_NEAR(host_gradient[3], -45);

    losses[1].b = upload_column(negative_weights, 2);
    ASSERT(wk_solve_losses(context, &batch, wk_out_f64(records, len), values, NULL) == WK_INVALID);
    ASSERT(strstr(wk_last_error(), "problem 1: b[1]: is -0.5"));

    batch.fixed_iterations = 50;
    ASSERT_OK(wk_solve_losses(context, &batch, wk_out_f64(records, len), values, &is_pending));
    ASSERT(is_pending);
    ASSERT_OK(wk_compute_loss_gradients(context, &batch, wk_f64(records, len, 1), grad_output, &gradients));
    ASSERT(wk_check_losses(context, &batch, wk_f64(records, len, 1)) == WK_INVALID);
    ASSERT(strstr(wk_last_error(), "problem 1: b[1]: is -0.5"));
    download_buffer(host_values, values), download_buffer(host_gradient, gradients.x);
    ASSERT_NEAR(host_values[0], 4);
    ASSERT_NEAR(host_gradient[0], -2);
    ASSERT(isnan(host_values[1]) && isnan(host_gradient[2]) && isnan(host_gradient[3]));
    wk_context_free(context);
    return 0;
}
