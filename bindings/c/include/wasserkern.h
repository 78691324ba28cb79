// The C interface of wasserkern. docs/reference/c.md has the rules that all calls share.
// It is generated from bindings/c/src: run `UPDATE_HEADER=1 cargo test -p wasserkern-c` after a change there.

#ifndef WASSERKERN_H
#define WASSERKERN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The status code of a call. Unless it is `WK_OK`, `wk_last_error` returns the error message.
typedef enum wk_status {
  WK_OK = 0,
  // An argument is invalid.
  WK_INVALID = 1,
  // The solver did not reach its tolerance.
  WK_NOT_CONVERGED = 2,
  // Finite input produced NaN or infinity.
  WK_NOT_FINITE = 3,
  WK_OUT_OF_MEMORY = 4,
  // The GPU, its driver or NVRTC is unavailable or has failed.
  WK_DEVICE = 5,
  WK_CANCELLED = 6,
  // An internal error (a panic) in the library.
  WK_INTERNAL = 7,
} wk_status;

// A device and its scratch memory. It is safe to use from several threads concurrently.
typedef struct wk_context wk_context;

// A dense layer with packed weights. It is safe to use from several threads concurrently.
typedef struct wk_dense wk_dense;

// An input matrix. Element (i, j) is `data[i * row_stride + j * col_stride]`. A zeroed struct means no matrix.
typedef struct wk_matrix {
  const void *data;
  // 32 for float, or 64 for double.
  uint32_t bits;
  size_t rows;
  size_t cols;
  size_t row_stride;
  size_t col_stride;
} wk_matrix;

// F[i] = -lambda ln sum_j q[i][j] exp(-c[i][j] / lambda). Any field but `x` and `lambda` may be zero or null.
typedef struct wk_conditional {
  // Source points, n x d, and target points, m x d. Without `y`, the targets of a point are the other rows of `x`.
  struct wk_matrix x;
  struct wk_matrix y;
  // The temperature. Zero gives the hard minimum, and infinity the mean.
  double lambda;
  // c = distance^r: "euclidean" (the default, with r = 2), "sqeuclidean", "l1" or "cosine" (r = 1); or "log1p".
  const char *cost;
  double r;
  // m x 1: `target_costs[j]` is added to c[i][j].
  struct wk_matrix target_costs;
  // q: m x 1 or n x m; with `starts`, one row for each entry of `targets`. The default is uniform.
  struct wk_matrix prior;
  // If true, the rows of q are not normalised to sum to 1.
  bool unnormalised;
  // n and m labels, which restrict the support to pairs with equal labels. Without `y`, `labels_x` is used for both.
  const uint32_t *labels_x;
  const uint32_t *labels_y;
  // Alternatively, a support in CSR format: the targets of point i are `targets[k]` for
  // `starts[i] <= k < starts[i + 1]`.
  const uint32_t *starts;
  const uint32_t *targets;
  // n weights. The gradients are those of sum_i weights[i] F[i]; the default is ones.
  const double *weights;
} wk_conditional;

// A row-major output buffer. `len` is the exact element count. A zeroed struct means that the output is not requested.
typedef struct wk_buffer {
  void *data;
  // 32 for float, or 64 for double.
  uint32_t bits;
  size_t len;
} wk_buffer;

// The outputs of `wk_conditional_softmax`. Set the buffers to compute, and zero the others.
typedef struct wk_conditional_outputs {
  // F: n values, in the element type of the points or as double.
  struct wk_buffer values;
  // n x m, with rows that sum to 1.
  struct wk_buffer plan;
  // Without `y`, the gradient with respect to `x` is `gradient_x + gradient_y`.
  struct wk_buffer gradient_x;
  struct wk_buffer gradient_y;
} wk_conditional_outputs;

// The cancellation callback, polled from any thread during long calls. Returning true ends the call with
// `WK_CANCELLED`.
typedef bool (*wk_cancel)(void *argument);

// The arrays of one loss. Zero those that are absent.
typedef struct wk_loss {
  // Source points, n x d, and target points, m x d.
  struct wk_matrix x;
  struct wk_matrix y;
  // Alternatively, an n x m cost matrix.
  struct wk_matrix c;
  // The weights, n x 1 and m x 1.
  struct wk_matrix a;
  struct wk_matrix b;
  // The initial potentials of a warm start, n x 1 and m x 1.
  struct wk_matrix start_f;
  struct wk_matrix start_g;
} wk_loss;

// Losses of any sizes. The options are those of `wk_problem`, and apply to every loss.
typedef struct wk_loss_batch {
  // An array of `count` losses, in host memory.
  const struct wk_loss *losses;
  size_t count;
  // Whether each loss is the divergence, and not the value.
  bool is_divergence;
  // Whether the `data` of every matrix and buffer of a call is a device pointer on the context's GPU.
  bool is_on_device;
  const char *cost;
  double rho_a;
  double rho_b;
  double eps;
  double relative_eps;
  double tol;
  size_t max_iterations;
  size_t fixed_iterations;
} wk_loss_batch;

// The outputs of `wk_compute_loss_gradients`. Each holds the gradient of every loss, one after another. Set the buffers
// to compute, and zero the others.
typedef struct wk_loss_gradients {
  // For a cost matrix, this is the gradient in `c`, which is the plan.
  struct wk_buffer x;
  struct wk_buffer y;
  struct wk_buffer a;
  struct wk_buffer b;
} wk_loss_gradients;

// The outputs of `wk_wdwd` and `wk_log_squared`. Set `plan` to compute it, or zero it.
typedef struct wk_regularised {
  // <P, C> plus the penalty.
  double value;
  double transport_cost;
  // The plan P, which is also the gradient of `value` with respect to the cost matrix.
  struct wk_buffer plan;
} wk_regularised;

// A Monte Carlo estimate.
typedef struct wk_estimate {
  double mean;
  double standard_error;
} wk_estimate;

// A transport problem and its solver options. A field that is zero or null takes its default value.
typedef struct wk_problem {
  // Source points, n x d, and target points, m x d.
  struct wk_matrix x;
  struct wk_matrix y;
  // Alternatively, an n x m cost matrix, in which +inf forbids a pair.
  struct wk_matrix c;
  // The cost between points: "sqeuclidean" (the default), "euclidean", "l1" or "cosine".
  const char *cost;
  // n weights and m weights. The default is uniform, with a total of 1.
  const double *a;
  const double *b;
  // The weight of the KL penalty that replaces each marginal constraint. Zero keeps the constraint.
  double rho_a;
  double rho_b;
  // The entropic regularisation: `eps` in the units of the cost, or else `relative_eps` as a fraction of the cost's
  // standard deviation (default 0.05).
  double eps;
  double relative_eps;
  // The tolerance on the marginal error (default 1e-3).
  double tol;
  // The iteration limit (default 100,000).
  size_t max_iterations;
  // Runs exactly this many iterations, each scaling the columns and then the rows, regardless of `tol`.
  size_t fixed_iterations;
  // The initial potentials of a warm start, of lengths n and m.
  const double *start_f;
  const double *start_g;
} wk_problem;

// The outputs of `wk_sinkhorn`. Set the buffers to compute, and zero the others.
typedef struct wk_solution {
  double value;
  double transport_cost;
  double marginal_error;
  double eps;
  size_t iterations;
  // The potentials, of lengths n and m.
  struct wk_buffer f;
  struct wk_buffer g;
  // n x m.
  struct wk_buffer plan;
  // For point clouds: the gradients of `value` with respect to `x` and `y`, and the barycentric map of `x`.
  struct wk_buffer gradient_x;
  struct wk_buffer gradient_y;
  struct wk_buffer barycentric_map;
  // The m x k input `v`, and the n x k output `applied`, which is the plan times `v`.
  struct wk_matrix v;
  struct wk_buffer applied;
} wk_solution;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Computes the conditional softmax, which is a Sinkhorn half-iteration. Only `plan` requires n x m memory.
enum wk_status wk_conditional_softmax(const struct wk_context *context,
                                      const struct wk_conditional *problem,
                                      const struct wk_conditional_outputs *outputs);

// Creates a context on `device`: "cpu" (or null), "cuda", "cuda:N", "cpu:avx512", "cpu:avx2", "cpu:portable" or
// "reference". `cancel` may be null; it is called with `argument`.
enum wk_status wk_context_new(const char *device, wk_cancel cancel, void *argument, struct wk_context **context);

// Creates a context that shares the GPU, the scratch memory and the callback of `parent`, and enqueues its work on
// `stream`: a `cudaStream_t` or `CUstream` of the GPU's primary context, which must outlive it. Null is the default
// stream.
enum wk_status wk_context_new_on_stream(const struct wk_context *parent, void *stream, struct wk_context **context);

// Frees `context`, which no call may be using. Null is ignored.
void wk_context_free(struct wk_context *context);

// Describes a row-major matrix of floats.
struct wk_matrix wk_f32(const float *data, size_t rows, size_t cols);

// Describes a row-major matrix of doubles.
struct wk_matrix wk_f64(const double *data, size_t rows, size_t cols);

// Describes an output buffer of `len` floats.
struct wk_buffer wk_out_f32(float *data, size_t len);

// Describes an output buffer of `len` doubles.
struct wk_buffer wk_out_f64(double *data, size_t len);

// Creates the layer relu(x w^T + b) from copies of `w` (outputs x inputs) and the optional `b` (outputs x 1).
//
// `precision` is the format that the operands are rounded to: "f32" (or null), "tf32", "bf16", "f16" or "f64".
enum wk_status wk_dense_new(const struct wk_context *context,
                            struct wk_matrix w,
                            struct wk_matrix b,
                            bool relu,
                            const char *precision,
                            struct wk_dense **layer);

// Applies `layer` to each row of `x`. `out` holds floats, or doubles if the precision is "f64".
enum wk_status wk_dense_forward(const struct wk_context *context,
                                const struct wk_dense *layer,
                                struct wk_matrix x,
                                struct wk_buffer out);

// Frees `layer`, which no call may be using. Null is ignored.
void wk_dense_free(struct wk_dense *layer);

// Finds the `k` nearest `points` to each query, in order of increasing distance. Without `queries`, each point is a
// query and is excluded from its own neighbours.
//
// `indices` and the optional `distances` receive `k` entries for each query.
enum wk_status wk_nearest_neighbours(const struct wk_context *context,
                                     struct wk_matrix points,
                                     struct wk_matrix queries,
                                     size_t k,
                                     uint32_t *indices,
                                     struct wk_buffer distances);

// Writes the number of doubles in the records of `batch` to `len`.
enum wk_status wk_count_record_elements(const struct wk_loss_batch *batch, size_t *len);

// Solves a batch, and writes its `records` (doubles) and, if requested, one of `values` for each loss.
//
// With `is_on_device`, it does not wait for the GPU if the iterations are fixed or the context's stream is being
// captured. It then sets `*is_pending`, which may be null, and a failed loss has a NaN value and NaN gradients.
enum wk_status wk_solve_losses(const struct wk_context *context,
                               const struct wk_loss_batch *batch,
                               struct wk_buffer records,
                               struct wk_buffer values,
                               bool *is_pending);

// Writes the gradients of the values in `records`, which is the column that `wk_solve_losses` wrote for `batch`. Each is
// multiplied by its element of the column `grad_output`, if that is given. With `is_on_device`, it does not wait.
enum wk_status wk_compute_loss_gradients(const struct wk_context *context,
                                         const struct wk_loss_batch *batch,
                                         struct wk_matrix records,
                                         struct wk_matrix grad_output,
                                         const struct wk_loss_gradients *gradients);

// Waits for a pending call of `wk_solve_losses`, or for a replay of its CUDA graph on the context's stream, and returns
// its status. The inputs must not have changed.
enum wk_status wk_check_losses(const struct wk_context *context,
                               const struct wk_loss_batch *batch,
                               struct wk_matrix records);

// Computes the weight-decay Wasserstein distance of the cost matrix `c`, which has no marginal constraints.
enum wk_status wk_wdwd(const struct wk_context *context,
                       struct wk_matrix c,
                       double lambda,
                       struct wk_regularised *solution);

// Minimises <P, C> + lambda sum (ln P)^2 over plans with uniform marginals.
enum wk_status wk_log_squared(const struct wk_context *context,
                              struct wk_matrix c,
                              double lambda,
                              struct wk_regularised *solution);

// Computes S^T x, where S is columns `first` to `first + count - 1` of the random sign matrix that `seed` determines.
// `out` is `count` x `x.cols`.
enum wk_status wk_sign_product(const struct wk_context *context,
                               struct wk_matrix x,
                               uint64_t seed,
                               uint64_t first,
                               uint64_t count,
                               struct wk_buffer out);

// Estimates the empirical Rademacher complexity, on the rows of `x`, of the linear maps whose Frobenius norm is at
// most `radius`.
enum wk_status wk_rademacher_linear(const struct wk_context *context,
                                    struct wk_matrix x,
                                    size_t outputs,
                                    double radius,
                                    size_t draws,
                                    uint64_t seed,
                                    struct wk_estimate *estimate);

// Solves entropic optimal transport. After `WK_NOT_CONVERGED`, the scalar outputs, `f` and `g` are those of the last
// iterate.
enum wk_status wk_sinkhorn(const struct wk_context *context,
                           const struct wk_problem *problem,
                           struct wk_solution *solution);

// value(x, y) - value(x, x) / 2 - value(y, y) / 2 + eps / 2 (sum a - sum b)^2, with the requested gradients.
enum wk_status wk_sinkhorn_divergence(const struct wk_context *context,
                                      const struct wk_problem *problem,
                                      double *value,
                                      struct wk_buffer gradient_x,
                                      struct wk_buffer gradient_y);

// Writes the plans of `count` problems, one after another, and computes nothing else. `problem->c` has their n x m cost
// matrices one below another, and they share every other field. With `fixed_iterations` it is faster than `wk_sinkhorn`.
enum wk_status wk_solve_plans(const struct wk_context *context,
                              const struct wk_problem *problem,
                              size_t count,
                              struct wk_buffer plans);

// Returns the UTF-8 error message of this thread's last failed call. It is valid until the thread's next failed call.
const char *wk_last_error(void);

// Returns the library's version, such as "0.1.0".
const char *wk_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* WASSERKERN_H */
