// A team centres, scales and packs two point clouds (n x d and m x d) for cost_tile.cuh. All arithmetic is in f64.
#pragma once
#include "common/matrix.cuh"
#include "common/point_extent.cuh"
#include "common/team.cuh"
#include "gemm/formats.cuh"

enum PointTransform {
    OWN_CENTRE,     // Each side subtracts its own mean, and has its own scale.
    COMMON_CENTRE,  // Both sides subtract the second side's mean, and have one scale.
    SCALE_ONLY      // Both sides are divided by one power of two, which is exact.
};

struct PointCloud {
    // f32 or f64.
    Matrix points;
    // They sum to 1. Null means uniform.
    const double* weights;
    // The index of the largest weight.
    i64 pivot;
    // `partials` is [team size][d].
    double *partials, *centre;
    // Each point's squared distance from the centre, and its additive term of the cost.
    double *squared_norms, *offsets;
    // If not null, the squared norm of each packed point, in the tiles' type.
    void* packed_squared_norms;
    PointExtent* extent;
    char* packed;
};

struct PointCloudPair {
    PointCloud sides[2];
    i64 transform;
};

// Calls `body(load)`, where `load(i, k)` has no branch on the element type, so that a loop's loads overlap.
template <class Body> DEVICE void with_typed_loads(const Matrix& points, Body body) {
    auto run_with = [&](auto* data) {
        body([&, data](i64 i, i64 k) -> double { return data[i * points.row_stride + k * points.col_stride]; });
    };
    if (points.element_type == F32) {
        run_with(&global_ref<float>(points.data));
    } else {
        run_with(&global_ref<double>(points.data));
    }
}

// Calls `visit(group, i, d)` for each point with a thread group. A warp's spare groups get d = 0, so `visit` may
// reduce.
template <class Visit> DEVICE void for_each_point(const Matrix& points, Visit visit) {
    const Team& team = get_team();
    const ThreadGroup group(points.cols >= 256 ? 32 : points.cols >= 16 ? 4 : 1);
    const int shift = __ffs(group.size) - 1;
    for (i64 first = team.get_thread_index() / 32 * 32; first >> shift < points.rows; first += team.count_threads()) {
        const i64 i = (first + threadIdx.x % 32) >> shift;
        visit(group, i, i < points.rows ? points.cols : 0);
    }
}

// This block's sums of weights[i] (x[i][k] - x[pivot][k]). Subtracting the pivot makes copies of one point centre to
// exactly zero. Consecutive threads have consecutive coordinates.
DEVICE void sum_points(const PointCloud& side) {
    const Team& team = get_team();
    const i64 d = side.points.cols;
    const int width = min_of<i64>(d, BLOCK_THREADS);
    const int height = BLOCK_THREADS / width;
    const int row = threadIdx.x / width;
    for (i64 first_k = 0; first_k < d; first_k += width) {
        const i64 k = first_k + threadIdx.x % width;
        double sum = 0;
        if (row < height && k < d) {
            with_typed_loads(side.points, [&](auto load) {
                const double pivot = load(side.pivot, k);
#pragma unroll 8
                for (i64 i = team.rank * height + row; i < side.points.rows; i += team.size * height) {
                    sum += (side.weights ? side.weights[i] : 1) * (load(i, k) - pivot);
                }
            });
        }
        Team::get_slot(0) = sum;
        __syncthreads();
        if (row == 0 && k < d) {
            for (int other_row = 1; other_row < height; other_row++) {
                sum += (&Team::get_slot(0))[other_row * width];
            }
            side.partials[team.rank * d + k] = side.weights ? sum : sum / side.points.rows;
        }
        __syncthreads();
    }
}

// The norms, the offsets and the extent without its scale. With the centres cx and cy,
// |x - y|^2 = |cx - cy|^2 + offset(x) + offset(y) - 2 (x - cx) . (y - cy), where
// offset(x) = |x - cx|^2 + 2 (x - cx) . (cx - cy).
DEVICE PointExtent compute_norms(const PointCloud& side, const double* other_centre) {
    const Team& team = get_team();
    PointExtent extent = {};
    for_each_point(side.points, [&](const ThreadGroup& group, i64 i, i64 d) {
        double squared_norm = 0;
        double dot = 0;
        with_typed_loads(side.points, [&](auto load) {
#pragma unroll 4
            for (i64 k = group.lane; k < d; k += group.size) {
                const double x = load(i, k);
                const double centred = x - side.centre[k];
                squared_norm += centred * centred;
                dot += centred * (side.centre[k] - other_centre[k]);
                extent.max_centred = fmax(extent.max_centred, fabs(centred));
                // `fmin` maps NaN to infinity.
                extent.max_input = fmax(extent.max_input, fmin(fabs(x), infinity()));
            }
        });
        squared_norm = group.reduce(squared_norm, Sum());
        dot = group.reduce(dot, Sum());
        if (d > 0 && group.lane == 0) {
            side.squared_norms[i] = squared_norm;
            side.offsets[i] = squared_norm + 2 * dot;
        }
    });
    team.for_each_index(side.points.cols, [&](i64 k) {
        extent.squared_centre_distance += (side.centre[k] - other_centre[k]) * (side.centre[k] - other_centre[k]);
    });
    team.reduce(1, extent.squared_centre_distance, extent.max_centred, extent.max_input);
    return extent;
}

// Writes each side's centre, norms, offsets and extent.
DEVICE_NOINLINE void measure_points(const PointCloudPair& pair) {
    const Team& team = get_team();
    const i64 d = pair.sides[0].points.cols;
#pragma unroll 1
    for (int index = pair.transform == COMMON_CENTRE; index < 2; index++) {
        sum_points(PointCloud(pair.sides[index]));
    }
    team.synchronize();
    team.for_each_index(2 * d, [&](i64 index) {
        const i64 k = index < d ? index : index - d;
        const PointCloud& source = pair.sides[pair.transform == COMMON_CENTRE || index >= d];
        double sum = 0;
#pragma unroll 8
        for (int rank = 0; rank < team.size; rank++) {
            sum += source.partials[rank * d + k];
        }
        pair.sides[index >= d].centre[k] = source.points.at<double>(source.pivot, k) + sum;
    });
    team.synchronize();
    double common_magnitude = 0;
#pragma unroll 1
    for (int index = 0; index < 2; index++) {
        PointExtent extent = compute_norms(PointCloud(pair.sides[index]), pair.sides[1 - index].centre);
        const double magnitude = pair.transform == SCALE_ONLY ? extent.max_input : extent.max_centred;
        common_magnitude = fmax(common_magnitude, magnitude);
        extent.scale = compute_scale(pair.transform == OWN_CENTRE ? magnitude : common_magnitude);
        if (team.is_leader()) {
            *pair.sides[index].extent = extent;
            if (pair.transform != OWN_CENTRE) {
                pair.sides[0].extent->scale = extent.scale;
            }
        }
    }
    team.synchronize();
}

// packed = (x - centre) / scale in the type V: k-tiles if FOR_TENSOR_CORES, and otherwise [d][padded point count].
// Returns whether this thread's coordinates are in range. A barrier must follow.
template <class V, bool FOR_TENSOR_CORES> DEVICE_NOINLINE bool pack_points(const PointCloud& cloud, i64 transform) {
    const Team& team = get_team();
    const PointCloud side = cloud;
    const i64 len = side.points.rows;
    const i64 d = side.points.cols;
    const double inverse_scale = 1 / side.extent->scale;
    const bool is_centred = transform != SCALE_ONLY;
    bool is_in_range = true;
    team.for_each_index(side.packed_squared_norms ? pad_to_tile(len) : 0, [&](i64 i) {
        ((V*)side.packed_squared_norms)[i] = i < len ? side.squared_norms[i] * inverse_scale * inverse_scale : 0;
    });
    with_typed_loads(side.points, [&](auto load) {
        // Indices are clamped rather than tested, so all of a thread's loads are in flight at once.
        auto convert = [&](i64 i, i64 k) -> V {
            const double x = load(min_of(i, len - 1), min_of(k, d - 1));
            const double centre = is_centred ? side.centre[min_of(k, d - 1)] : 0;
            is_in_range &= fabs(x) <= MAX_COORDINATE;
            return i < len && k < d ? (x - centre) * inverse_scale : 0;
        };
        if constexpr (FOR_TENSOR_CORES) {
            constexpr Format FORMAT = sizeof(V) == 4 ? SPLIT_F16 : PLAIN_F64;
            team.for_each_index(32 * (pad_to_tile(len) / 16) * div_ceil(d, BLOCK_K<FORMAT>), [&](i64 index) {
                pack_k_tile<FORMAT>(side.packed, len, d, index / 32, [&](i64 i, i64 k) {
                    return Vec4<V>{{convert(i, k), convert(i, k + 1), convert(i, k + 2), convert(i, k + 3)}};
                });
            });
        } else {
            // A work item is four coordinates of one point.
            const i64 padded_len = pad_to_tile(len);
            team.for_each_index(padded_len * div_ceil(d, 4), [&](i64 index) {
                const i64 first_k = d <= 4 ? 0 : index / padded_len * 4;
                const i64 i = index - first_k / 4 * padded_len;
                const V values[4] = {convert(i, first_k), convert(i, first_k + 1), convert(i, first_k + 2),
                                     convert(i, first_k + 3)};
#pragma unroll
                for (int k = 0; k < 4; k++) {
                    if (first_k + k < d) {
                        ((V*)side.packed)[(first_k + k) * padded_len + i] = values[k];
                    }
                }
            });
        }
    });
    return is_in_range;
}

// Calls `store(k, value)` with sqrt(1/2) x[i] / |x[i]|, between which the squared distance is the cosine cost. With
// `grad_output`, a row of d, it is the backward pass instead. A zero vector gives zeros if `allows_zero`, and otherwise
// NaN. The point is divided by its largest coordinate, to avoid overflow.
template <class Store>
DEVICE void normalise_point(const ThreadGroup& group, const Matrix& points, i64 i, i64 d, bool allows_zero,
                            const double* grad_output, Store store) {
    double max_magnitude = 0;
    double squared_norm = 0;
    double projection = 0;
    for (i64 k = group.lane; k < d; k += group.size) {
        max_magnitude = fmax(max_magnitude, fabs(points.at<double>(i, k)));
    }
    max_magnitude = group.reduce(max_magnitude, Max());
    const bool is_padding = max_magnitude == 0 && allows_zero;
    if (is_padding) {
        max_magnitude = 1;
    }
    for (i64 k = group.lane; k < d; k += group.size) {
        const double x = points.at<double>(i, k) / max_magnitude;
        squared_norm += x * x;
        projection += grad_output ? x * grad_output[k] : 0;
    }
    squared_norm = group.reduce(squared_norm, Sum());
    projection = group.reduce(projection, Sum()) / (is_padding ? 1 : squared_norm);
    const double factor = is_padding ? 0 : sqrt(0.5 / squared_norm);
    for (i64 k = group.lane; k < d; k += group.size) {
        const double x = points.at<double>(i, k) / max_magnitude;
        store(k, factor * (grad_output ? (grad_output[k] - projection * x) / max_magnitude : x));
    }
}
