// Element-wise maps and reductions, the optimiser step, gather and scatter, in the type T. All are memory-bound, so
// they are not tiled, and formulas are selected at run time.
#include "common/lambert.cuh"
#include "common/matrix.cuh"
#include "common/thread_group.cuh"

// src/backend/map.rs defines each.
enum Formula {
    MUL_ADD,
    MUL_DIV,
    MUL_DIV_POSITIVE,
    DIV_SUM,
    MUL_DIFFERENCE,
    SQUARED_DIFFERENCE,
    SELECT_POSITIVE,
    SELECT_EQUAL,
    EXP,
    LN,
    SQRT,
    LAMBERT
};

// OFFSET is the element's offset in `matrix`. NOISE is a standard normal variate from that offset and the seed at
// `matrix.data`.
enum InputKind { MATRIX, CONSTANT, OFFSET, NOISE };

struct MapInput {
    i64 kind;
    Matrix matrix;
    double constant;
};

// Output o reduces the `reduction_len` elements from `o * reduction_len`, in the row-major order of a matrix with
// `cols` columns. blockIdx.y selects a split of `split_size` of them, and writes `out[split][output_count]`.
struct MapArgs {
    MapInput inputs[3];
    i64 formula;
    double scale;
    i64 cols, output_count, reduction_len, split_size, group_size, reduces_max, accumulate;
    OutputBuffer out;
    ErrorFlags* error_flags;
};

// The Box-Muller transform of two uniforms from SplitMix64, as `generate_uniforms` in src/backend/map.rs draws them.
DEVICE T generate_normal(u64 seed, u64 offset) {
    u64 bits = seed + offset * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    bits ^= bits >> 31;
    const T u = (((u32)bits >> 9) + 0.5f) / (1 << 23);
    const T v = ((u32)(bits >> 41) + 0.5f) / (1 << 23);
    return sqrt(-2 * log(u)) * sinpi(v - T(0.5));
}

DEVICE T load_input(const MapInput& input, i64 i, i64 j) {
    if (input.kind == CONSTANT) {
        return input.constant;
    }
    const i64 offset = i * input.matrix.row_stride + j * input.matrix.col_stride;
    if (input.kind == MATRIX) {
        return input.matrix.load_offset<T>(offset);
    }
    return input.kind == OFFSET ? T(offset) : generate_normal(*(const u64*)input.matrix.data, offset);
}

DEVICE T evaluate_formula(int formula, T a, T b, T c) {
    switch (formula) {
        case MUL_ADD:
            return fma(a, b, c);
        case MUL_DIV:
            return a * b / c;
        case MUL_DIV_POSITIVE:
            return c <= 0 ? 0 : a * b / c;
        case DIV_SUM:
            return a / (b + c);
        case MUL_DIFFERENCE:
            return a * (b - c);
        case SQUARED_DIFFERENCE:
            return (a - b) * (a - b);
        case SELECT_POSITIVE:
            return b <= 0 ? 0 : a;
        case SELECT_EQUAL:
            return b == c ? a : 0;
        case EXP:
            return a * exp(b - c);
        case LN:
            return log(a);
        case SQRT:
            return sqrt(a);
        default:
            return a <= 0 ? 0 : compute_lambert_w(fma(a, b, c));
    }
}

// out = the sum or the maximum of scale * formula(a, b, c), accumulated in f64 by a thread group for each output.
KERNEL(map_elements, MapArgs, 8) {
    const ThreadGroup group(args.group_size);
    const bool is_in_bounds = group.index < args.output_count;
    const i64 first = blockIdx.y * args.split_size;
    const i64 end = is_in_bounds ? min_of(first + args.split_size, args.reduction_len) : 0;
    double result = args.reduces_max ? -infinity() : -0.0;
    for (i64 offset = first + group.lane; offset < end; offset += group.size) {
        const u64 index = group.index * args.reduction_len + offset;
        const u64 i = index / args.cols;
        const u64 j = index - i * args.cols;
        const T a = load_input(args.inputs[0], i, j);
        const T b = load_input(args.inputs[1], i, j);
        const T c = load_input(args.inputs[2], i, j);
        const double value = T(args.scale) * evaluate_formula(args.formula, a, b, c);
        result = args.reduces_max ? fmax(result, value) : result + value;
    }
    result = args.reduces_max ? group.reduce(result, Max()) : group.reduce(result, Sum());
    if (is_in_bounds && group.lane == 0) {
        args.error_flags->check_finite(
            args.out.store(blockIdx.y * args.output_count + group.index, result, args.accumulate));
    }
}

// The values that change at each step. They are in device memory, so the launch arguments repeat and a graph can
// replay.
struct StepParams {
    // `decay` is the learning rate times the weight decay.
    double learning_rate, epsilon, decay;
};

struct ParameterArgs {
    T* weights;
    T* moments[2];
    const T* gradient;
    i64 len;
    double moment_factors[2];
    double gradient_factors[2];
    double l2_penalty;
    const StepParams* step_params;
};

constexpr int PARAMETERS_PER_LAUNCH = 16;
constexpr int WEIGHTS_PER_THREAD = 4;

// Parameter p has the blocks from `first_blocks[p]`. An unused entry starts at the end of the grid.
struct OptimizerArgs {
    i64 first_blocks[PARAMETERS_PER_LAUNCH];
    ParameterArgs parameters[PARAMETERS_PER_LAUNCH];
    const ErrorFlags* error_flags;
};

// Adam (Kingma and Ba, 2015) with decoupled weight decay (Loshchilov and Hutter, 2019), or SGD with momentum if
// `moments[1]` is null. Nothing is written if an earlier kernel has set `non_finite`.
KERNEL(step_optimizer, OptimizerArgs, 6) {
    int parameter_index = 0;
#pragma unroll
    for (int p = 1; p < PARAMETERS_PER_LAUNCH; p++) {
        parameter_index += blockIdx.x >= (u32)args.first_blocks[p];
    }
    const ParameterArgs& parameter = args.parameters[parameter_index];
    const i64 first =
        (blockIdx.x - args.first_blocks[parameter_index]) * WEIGHTS_PER_THREAD * BLOCK_THREADS + threadIdx.x;
    const bool is_adam = parameter.moments[1];
    // All loads precede the first store, which may alias them.
    T w[WEIGHTS_PER_THREAD], g[WEIGHTS_PER_THREAD], m[WEIGHTS_PER_THREAD], v[WEIGHTS_PER_THREAD];
#pragma unroll
    for (int e = 0; e < WEIGHTS_PER_THREAD; e++) {
        const i64 index = first + e * BLOCK_THREADS;
        auto load_element = [&](const T* data) {
            return data && index < parameter.len ? global_ref<T>(data + index) : 0;
        };
        w[e] = load_element(parameter.weights);
        g[e] = load_element(parameter.gradient);
        m[e] = load_element(parameter.moments[0]);
        v[e] = load_element(parameter.moments[1]);
    }
    const StepParams params = *parameter.step_params;
    if (args.error_flags->non_finite) {
        return;
    }
#pragma unroll
    for (int e = 0; e < WEIGHTS_PER_THREAD; e++) {
        const i64 index = first + e * BLOCK_THREADS;
        if (index >= parameter.len) {
            return;
        }
        g[e] = fma(w[e], T(parameter.l2_penalty), g[e]);
        m[e] = fma(m[e], T(parameter.moment_factors[0]), T(parameter.gradient_factors[0]) * g[e]);
        T step = m[e] * T(params.learning_rate);
        if (is_adam) {
            v[e] = fma(v[e], T(parameter.moment_factors[1]), T(parameter.gradient_factors[1]) * g[e] * g[e]);
            step /= sqrt(v[e]) + T(params.epsilon);
            global_ref<T>(parameter.moments[1] + index) = v[e];
        }
        global_ref<T>(parameter.moments[0] + index) = m[e];
        global_ref<T>(parameter.weights + index) = w[e] - fma(w[e], T(params.decay), step);
    }
}

// `rows` has `row_count` indices. `order` is their stable argsort, which only `scatter_rows` reads.
struct RowIndexArgs {
    const T* source;
    T* destination;
    const u32 *rows, *order;
    i64 row_count, cols;
    ErrorFlags* error_flags;
};

// destination[i] = source[rows[i]], with a thread for each element.
KERNEL(gather_rows, RowIndexArgs, 12) {
    const i64 index = get_global_thread_index();
    const i64 i = index / args.cols;
    if (i < args.row_count) {
        const T value = args.source[index + (args.rows[i] - i) * args.cols];
        args.destination[index] = value;
        args.error_flags->check_finite(isfinite(value));
    }
}

// destination[rows[i]] += source[i]. The thread of a row's first occurrence adds all of them, in order, with no
// atomics.
KERNEL(scatter_rows, RowIndexArgs, 12) {
    const i64 first = get_global_thread_index() / args.cols;
    const i64 j = get_global_thread_index() - first * args.cols;
    if (first >= args.row_count) {
        return;
    }
    const u32 row = args.rows[args.order[first]];
    if (first > 0 && args.rows[args.order[first - 1]] == row) {
        return;
    }
    T sum = args.destination[row * args.cols + j];
    for (i64 index = first; index < args.row_count && args.rows[args.order[index]] == row; index++) {
        sum += args.source[args.order[index] * args.cols + j];
    }
    args.destination[row * args.cols + j] = sum;
    args.error_flags->check_finite(isfinite(sum));
}
