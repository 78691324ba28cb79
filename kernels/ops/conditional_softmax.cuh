// One row of the conditional softmax over m targets, in the type T. src/backend/conditional.rs has its variants.
//
//     F[i]    = -lambda ln(sum over j of q[i][j] exp(-c[i][j] / lambda))
//     p[i][j] = q[i][j] exp((F[i] - c[i][j]) / lambda)
//
// A row is summed in one pass by the online softmax (Milakov and Gimelshein, 2018).
#pragma once
#include "common/matrix.cuh"
#include "common/thread_group.cuh"

constexpr bool IS_F32 = sizeof(T) == 4;
constexpr T HIGHEST = IS_F32 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;
constexpr T SMALLEST = IS_F32 ? 0x1p-149 : 0x1p-1074;

// A problem has up to three pairs of point clouds. PRIOR_POINTS give a Student-t prior, and PLAN_POINTS give p. Only a
// frozen problem has CURRENT_POINTS, whose costs p weights.
enum PointSetIndex { PRIOR_POINTS, PLAN_POINTS, CURRENT_POINTS };

enum PriorKind { UNIFORM, TARGETS, PAIRS, EDGES, STUDENT_T };

enum OutputKind { VALUES, PLAN, GRADIENTS };

struct SoftmaxParams {
    double lambda;
    i64 within, normalise, is_frozen, prior_kind, output_kind;
    // `weights` is the upstream gradient of GRADIENTS, and `out` receives VALUES or PLAN.
    Matrix prior, weights;
    OutputBuffer out;
    ErrorFlags* error_flags;
};

// The cost of a pair whose coordinate sum (its squared L2 or its L1 distance) is s: s^power, or ln(1 + s) if `power`
// is 0.
DEVICE T transform_sum(T s, T power) {
    return power == 1 ? s : power == T(0.5) ? sqrt(s) : power == 0 ? log1p(s) : pow(s, power);
}

// The derivative of `transform_sum` in s, from its result. At s = 0, that of a power other than 1 is taken as zero.
DEVICE T differentiate_transform(T cost, T power) {
    return power == 1        ? 1
           : power == 0      ? fast_exp2(cost * T(-LOG2_E))
           : cost == 0       ? 0
           : power == T(0.5) ? power / cost
                             : power * pow(cost, (power - 1) / power);
}

DEVICE T sign(T x) { return x == 0 ? x : copysign(T(1), x); }

DEVICE T compute_log_student_t(T cost) { return -log2(1 + cost); }

// log2 q[i][j], which is in the range of T for every q in f64. A negative or non-finite entry sets the error flag.
DEVICE T load_log_prior(const Matrix& q, i64 i, i64 j, ErrorFlags* error_flags) {
    const T log_prior = IS_F32 && q.element_type == F32 ? log2(q.at<T>(i, j)) : T(log2(q.at<double>(i, j)));
    error_flags->check_finite(log_prior <= HIGHEST);
    return log_prior <= HIGHEST ? log_prior : 0;
}

struct Temperature {
    // log2(e) / lambda, clamped so that its products with zero and with infinity are not NaN.
    T scale_log2;
    // A row whose costs span less than this needs `RowSoftmax::excess_sum`.
    T max_expm1_range;

    DEVICE explicit Temperature(const SoftmaxParams& params)
        : scale_log2(fmin(fmax(LOG2_E / params.lambda, (double)SMALLEST), (double)HIGHEST)),
          max_expm1_range(params.output_kind == VALUES && !params.is_frozen ? params.lambda : 0) {}

    DEVICE T divide_by_lambda(T x) const { return x * scale_log2 * T(LN_2); }

    // lambda expm1(x / lambda) for -lambda < x <= 0, by its Taylor series. It is finite at infinite lambda.
    DEVICE T compute_scaled_expm1(T x) const {
        constexpr int DEGREE = IS_F32 ? 10 : 18;
        const T z = divide_by_lambda(x);
        double factorial = IS_F32 ? 3628800.0 : 6402373705728000.0;
        T sum = 1 / factorial;
#pragma unroll
        for (int k = DEGREE; k > 1; k--) {
            factorial /= k;
            sum = fma(sum, z, T(1 / factorial));
        }
        return x * sum;
    }
};

// What turns the costs of a summed row into probabilities, times the row's weight.
struct alignas(16) RowNormaliser {
    T min_cost, max_log_prior, max_logit, factor;

    DEVICE T compute_mass(T cost, T log_prior, const Temperature& temperature) const {
        return factor * fast_exp2(fma(min_cost - cost, temperature.scale_log2, log_prior - max_log_prior) - max_logit);
    }
};

// The sums over some entries of a row. With the relative prior r = q / 2^max_log_prior, an entry has
// logit = log2 r + (min_cost - cost) scale_log2. Subtracting `min_cost` first makes lambda = 0 exact, and `max_logit`
// lets a tiny prior offset a large exponential.
struct alignas(16) RowSoftmax {
    T min_cost = HIGHEST, max_cost = -HIGHEST, max_log_prior = -HIGHEST, max_logit = -HIGHEST;
    // The sums of r, and of the terms 2^(logit - max_logit).
    T prior_sum = 0, row_sum = 0;
    // The sum of r lambda expm1((min_cost - cost) / lambda). At a high temperature, row_sum / prior_sum is close to 1
    // and its logarithm would cancel.
    T excess_sum = 0;
    // In a frozen problem, the sum of each term times its current cost.
    T cost_sum = 0;

    DEVICE bool needs_expm1(T new_min_cost, const Temperature& temperature) const {
        return max_cost - new_min_cost < temperature.max_expm1_range;
    }

    // Makes the sums relative to a lower `min_cost` and a higher `max_log_prior`.
    template <bool HAS_PRIOR> DEVICE void rebase(T new_min_cost, T new_max_log_prior, const Temperature& temperature) {
        const T cost_shift = new_min_cost - min_cost;
        const T prior_shift = HAS_PRIOR ? max_log_prior - new_max_log_prior : 0;
        if (needs_expm1(new_min_cost, temperature) && prior_sum > 0) {
            excess_sum +=
                (temperature.divide_by_lambda(excess_sum) + prior_sum) * temperature.compute_scaled_expm1(cost_shift);
        }
        if (HAS_PRIOR) {
            const T rescale = fast_exp2(prior_shift);
            prior_sum *= rescale;
            excess_sum *= rescale;
        }
        max_logit += fma(cost_shift, temperature.scale_log2, prior_shift);
        min_cost = new_min_cost;
        max_log_prior = new_max_log_prior;
    }

    DEVICE void rescale_terms(T new_max_logit) {
        const T rescale = fast_exp2(max_logit - new_max_logit);
        row_sum *= rescale;
        cost_sum *= rescale;
        max_logit = new_max_logit;
    }

    // Adds the entries whose bit is set in `mask`, and overwrites `costs`. With HAS_PRIOR, `terms` starts as log2 q,
    // which must be finite exactly where the bit is set. It ends as each entry's term of `row_sum`.
    template <bool HAS_PRIOR, int N>
    DEVICE void add_entries(T (&costs)[N], T (&terms)[N], u32 mask, const Temperature& temperature) {
        if (mask == (1 << N) - 1) {
#pragma unroll
            for (int c = 0; c < N; c++) {
                max_cost = fmax(max_cost, costs[c]);
            }
        } else {
#pragma unroll
            for (int c = 0; c < N; c++) {
                max_cost = mask >> c & 1 ? fmax(max_cost, costs[c]) : max_cost;
                costs[c] = mask >> c & 1 ? costs[c] : T(infinity());
            }
        }
        T new_min_cost = min_cost;
        T new_max_log_prior = HAS_PRIOR ? max_log_prior : 0;
#pragma unroll
        for (int c = 0; c < N; c++) {
            new_min_cost = fmin(new_min_cost, costs[c]);
            new_max_log_prior = HAS_PRIOR ? fmax(new_max_log_prior, terms[c]) : 0;
        }
        rebase<HAS_PRIOR>(new_min_cost, new_max_log_prior, temperature);

        T priors[N];
        T new_prior_sum = HAS_PRIOR ? 0 : __popc(mask);
        T new_max_logit = HAS_PRIOR ? fmax(max_logit, -HIGHEST) : 0;
#pragma unroll
        for (int c = 0; c < N; c++) {
            costs[c] = min_cost - costs[c];
            priors[c] = HAS_PRIOR ? fast_exp2(terms[c] - max_log_prior) : 1;
            terms[c] = fma(costs[c], temperature.scale_log2, HAS_PRIOR ? terms[c] - max_log_prior : T(-0.0));
            if (HAS_PRIOR) {
                new_prior_sum += priors[c];
                new_max_logit = fmax(new_max_logit, terms[c]);
            }
        }
        rescale_terms(new_max_logit);
        T new_row_sum = -0.0;
#pragma unroll
        for (int c = 0; c < N; c++) {
            terms[c] = fast_exp2(terms[c] - max_logit);
            new_row_sum += terms[c];
        }
        prior_sum += new_prior_sum;
        row_sum += new_row_sum;
        if (needs_expm1(min_cost, temperature)) {
            T new_excess_sum = -0.0;
#pragma unroll
            for (int c = 0; c < N; c++) {
                new_excess_sum += mask >> c & 1 ? priors[c] * temperature.compute_scaled_expm1(costs[c]) : 0;
            }
            excess_sum += new_excess_sum;
        }
    }

    DEVICE void merge(RowSoftmax other, const Temperature& temperature) {
        const T new_min_cost = fmin(min_cost, other.min_cost);
        const T new_max_log_prior = fmax(max_log_prior, other.max_log_prior);
        max_cost = other.max_cost = fmax(max_cost, other.max_cost);
        rebase<true>(new_min_cost, new_max_log_prior, temperature);
        other.rebase<true>(new_min_cost, new_max_log_prior, temperature);
        const T new_max_logit = fmax(fmax(max_logit, other.max_logit), -HIGHEST);
        rescale_terms(new_max_logit);
        other.rescale_terms(new_max_logit);
        prior_sum += other.prior_sum;
        row_sum += other.row_sum;
        excess_sum += other.excess_sum;
        cost_sum += other.cost_sum;
    }

    // Merges the sums of a group's threads. Each receives the result.
    DEVICE void merge_group(const ThreadGroup& group, const Temperature& temperature) {
        max_cost = group.reduce(max_cost, Max());
        const T new_min_cost = -group.reduce(-min_cost, Max());
        rebase<true>(new_min_cost, group.reduce(max_log_prior, Max()), temperature);
        rescale_terms(fmax(group.reduce(max_logit, Max()), -HIGHEST));
        prior_sum = group.reduce(prior_sum, Sum());
        row_sum = group.reduce(row_sum, Sum());
        excess_sum = group.reduce(excess_sum, Sum());
        cost_sum = group.reduce(cost_sum, Sum());
    }

    DEVICE RowNormaliser compute_normaliser(const SoftmaxParams& params, i64 i) const {
        const double weight = params.output_kind == GRADIENTS ? params.weights.at<double>(i, 0) : 1;
        params.error_flags->check_finite(isfinite(weight));
        return {min_cost, max_log_prior, max_logit, T(weight / row_sum)};
    }

    DEVICE double compute_value(const SoftmaxParams& params, const Temperature& temperature) const {
        if (params.is_frozen) {
            return (double)cost_sum / row_sum;
        }
        const double offset = params.normalise ? 0 : params.lambda * (log((double)prior_sum) + LN_2 * max_log_prior);
        if (!needs_expm1(min_cost, temperature)) {
            return min_cost - params.lambda * (log((double)row_sum / prior_sum) + LN_2 * max_logit) - offset;
        }
        const double excess = (double)excess_sum / prior_sum;
        const double z = excess / params.lambda;
        return min_cost - excess * (z < -1e-20 ? log1p(z) / z : 1) - offset;
    }

    // Reports the errors of the complete row i, and stores its value if that is the output.
    DEVICE void finish_row(const SoftmaxParams& params, const Temperature& temperature, i64 i, bool has_support) const {
        bool is_finite = isfinite(max_cost) && (prior_sum > 0 || !has_support);
        if (has_support && prior_sum == 0) {
            atomicMax(&params.error_flags->inverted_zero_prior_row, ~(u64)i);
        }
        if (params.output_kind == VALUES) {
            is_finite &= params.out.store(i, prior_sum == 0 ? 0 : compute_value(params, temperature));
        }
        params.error_flags->check_finite(is_finite);
    }
};
