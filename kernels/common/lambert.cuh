// Lambert's W function in the type T.
#pragma once
#include "common/base.cuh"

// Lambert's W0(z) (Corless et al., 1996). It starts from the series about the branch point -1/e or from Winitzki's
// approximation, and takes two Householder steps on w - z exp(-w) = 0.
DEVICE T compute_lambert_w(T z) {
    const T p = sqrt(fmax(fma(z, T(2 * 2.718281828459045), T(2)), T(sizeof(T) == 4 ? 0x1p-23 : 0x1p-52)));
    const T series =
        -1 + p * (1 + p * (T(-1.0 / 3) + p * (T(11.0 / 72) + p * (T(-43.0 / 540) + p * T(769.0 / 17280)))));
    if (z < 0 && p < T(0.003)) {
        return series;
    }
    const T log1p_z = log1p(z);
    T w = z < T(-0.2) ? series : log1p_z - log1p_z * log1p(log1p_z) / (2 + log1p_z);
#pragma unroll 1
    for (int step = 0; step < 2; step++) {
        const T residual = w - z * exp(-w);
        const T derivative = w + 1;
        const T curvature_term = (w + 2) * residual;
        w -= residual * (derivative * derivative - curvature_term / 2) /
             ((derivative * derivative - curvature_term) * derivative + (w + 3) * residual * residual * T(1.0 / 6));
    }
    return w;
}
