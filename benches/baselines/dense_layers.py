"""A dense layer with bias and ReLU, against oneDNN, MKL, OpenBLAS and faer."""
# mypy: disable-error-code="import-not-found, import-untyped"

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import measurements
import native
import numpy as np
from problem import Array
from report import format_milliseconds, format_target_status, print_table
from timing import CaseSelection, measure_interleaved

Shape = tuple[int, int, int]
PrepareLayer = Callable[[Array, Array, Array, str], Callable[[], Any]]

WIDTHS = [784, 500, 500, 2000, 10, 2000, 500, 500, 784]
BATCH_SIZES = [1, 75, 256, 2000]
MEAN_TARGETS = {"f32": 1.1, "f32 after a ReLU": 1.1, "bf16": 1.0}
MIN_SPEEDUP_TARGET = 0.95
PEAK_FRACTION_TARGET = 0.85
LARGE_LAYER_FLOPS = 1e9
"""PEAK_FRACTION_TARGET applies to layers with at least this many floating-point operations."""


def prepare_wasserkern(x: Array, w: Array, b: Array, precision: str) -> Callable[[], Any]:
    import wasserkern as wk

    return partial(wk.Dense(w, b, precision="f32" if precision == "f32" else "bf16"), x)


def _convert_to_tensors(arrays: list[Array], precision: str) -> list[Any]:
    import torch

    return [torch.tensor(a, dtype=torch.float32 if precision == "f32" else torch.bfloat16) for a in arrays]


def prepare_onednn(x: Array, w: Array, b: Array, precision: str, *, packed: bool) -> Callable[[], Any]:
    import torch

    x_tensor, weights, bias = _convert_to_tensors([x, w, b], precision)
    if packed:
        weights = torch.ops.mkldnn._reorder_linear_weight(weights, len(x))
    return partial(torch.ops.mkldnn._linear_pointwise.default, x_tensor, weights, bias, "relu", [], "")


def prepare_mkl(x: Array, w: Array, b: Array, precision: str) -> Callable[[], Any]:
    import torch

    x_tensor, weights, bias = _convert_to_tensors([x, w, b], precision)
    weights = weights.T
    return lambda: torch.addmm(bias, x_tensor, weights).relu_()


def prepare_openblas(x: Array, w: Array, b: Array, _precision: str) -> Callable[[], Any]:
    def run() -> Array:
        y: Array = x @ w.T
        y += b
        return np.maximum(y, 0, out=y)

    return run


ONEDNN_BASELINES: dict[str, PrepareLayer] = {
    "oneDNN": partial(prepare_onednn, packed=False),
    "oneDNN, packed": partial(prepare_onednn, packed=True),
}
BASELINES = {
    "f32": ONEDNN_BASELINES | {"MKL": prepare_mkl, "OpenBLAS": prepare_openblas},
    "bf16": ONEDNN_BASELINES,
}


def _generate_operands(shape: Shape, variant: str, seed: int) -> list[Array]:
    batch_size, input_width, output_width = shape
    rng = np.random.default_rng(seed)
    x, w, b = (
        rng.standard_normal(size, np.float32)
        for size in [(batch_size, input_width), (output_width, input_width), (output_width,)]
    )
    return [np.maximum(x, 0) if "ReLU" in variant else x, w / np.float32(input_width**0.5), b]


def _prepare_validated(
    prepare_layer: PrepareLayer, shape: Shape, variant: str, seed: int
) -> Callable[[], Any]:
    x, w, b = _generate_operands(shape, variant, seed)
    run = prepare_layer(x, w, b, variant.split()[0])
    y = run()
    _validate_output(
        prepare_layer, y if isinstance(y, np.ndarray) else y.float().numpy(), shape, variant, seed
    )
    return lambda: run().shape


def _validate_output(implementation: object, y: Array, shape: Shape, variant: str, seed: int) -> None:
    x, w, b = _generate_operands(shape, variant, seed)
    rows = slice(None, None, 1 + len(x) // 8)
    # einsum avoids BLAS, whose spin-waiting threads would compete with the timed implementation.
    expected = np.maximum(np.einsum("ik,jk->ij", x[rows].astype(float), w) + b, 0)
    if not np.abs(y[rows] - expected).max() <= (0.1 if variant == "bf16" else 1e-4):
        raise ArithmeticError(f"{implementation} is incorrect at shape {shape} in {variant}")


def _find_closest_baseline(shape: Shape, variant: str, seed: int) -> tuple[str, float, float]:
    """Returns the baseline with the lowest speed-up, its time, and wasserkern's time in the same language."""
    implementations = BASELINES[variant.split()[0]] | {"wasserkern": prepare_wasserkern}
    results = measure_interleaved(
        {
            name: partial(_prepare_validated, prepare, shape, variant, seed)
            for name, prepare in implementations.items()
        }
    )
    wasserkern_seconds = results.pop("wasserkern")[0]
    timings = [(name, seconds, wasserkern_seconds) for name, (seconds, _) in results.items()]
    if variant != "bf16":
        operands = dict(zip("xwb", _generate_operands(shape, variant, seed), strict=True))
        seconds, *outputs = native.run_program(["dense", *shape], operands, ["seconds", "faer", "wasserkern"])
        for y in outputs:
            _validate_output("a Rust implementation", y.reshape(shape[0], -1), shape, variant, seed)
        timings.append(("faer", float(seconds[0]), float(seconds[1])))
    return min(timings, key=lambda timing: timing[1] / timing[2])


def _report_variant(variant: str, selection: CaseSelection, peak_flops: float) -> None:
    ratios: list[float] = []
    peak_fractions: list[float] = []

    def generate_rows() -> Iterator[list[str]]:
        for batch_size in [256] if "ReLU" in variant else BATCH_SIZES:
            for layer in dict.fromkeys(pairwise(WIDTHS)):
                n, k, m = map(selection.perturb_size, (batch_size, *layer))
                if not selection.includes(name := f"{n} x {k} x {m} {variant}"):
                    continue
                baseline, baseline_seconds, wasserkern_seconds = _find_closest_baseline(
                    (n, k, m), variant, selection.seed
                )
                ratios.append(baseline_seconds / wasserkern_seconds)
                if 2 * n * k * m >= LARGE_LAYER_FLOPS:
                    peak_fractions.append(2 * n * k * m / wasserkern_seconds / peak_flops)
                gflops = f"{2e-9 * n * k * m / wasserkern_seconds:.0f}"
                yield [
                    name,
                    baseline,
                    format_milliseconds(baseline_seconds),
                    format_milliseconds(wasserkern_seconds),
                    f"{ratios[-1]:.2f}x",
                    gflops,
                ]

    header = [
        "Batch x inputs x outputs",
        "Closest baseline",
        "Baseline, ms",
        "wasserkern, ms",
        "Speed-up",
        "GFLOP/s",
    ]
    print_table(f"Dense layers in {variant}", header, generate_rows())
    if ratios:
        mean, target = statistics.geometric_mean(ratios), MEAN_TARGETS[variant]
        print(
            f"\n- Geometric mean: **{mean:.2f}x**. Target {target}x: {format_target_status(mean >= target)}."
        )
        minimum_status = (
            ""
            if variant == "bf16"
            else f" Target {MIN_SPEEDUP_TARGET}x: {format_target_status(min(ratios) >= MIN_SPEEDUP_TARGET)}."
        )
        print(f"- Minimum: **{min(ratios):.2f}x**.{minimum_status}")
    if peak_fractions and variant == "f32":
        min_fraction, max_fraction = min(peak_fractions), max(peak_fractions)
        peak_status = format_target_status(min_fraction >= PEAK_FRACTION_TARGET)
        print(
            f"- Large layers reach **{min_fraction:.0%} to {max_fraction:.0%}** of the measured peak of "
            f"{peak_flops / 1e9:.0f} GFLOP/s. Target {PEAK_FRACTION_TARGET:.0%}: {peak_status}."
        )


def report_dense(selection: CaseSelection) -> None:
    peak_flops = max(
        measurements.measure_peak_flops(), float(native.run_program(["peak"], {}, ["flops"])[0][0])
    )
    for variant in MEAN_TARGETS:
        _report_variant(variant, selection, peak_flops)
