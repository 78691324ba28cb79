"""Dense layers against cuBLASLt, and a training step against PyTorch. All data is on the device."""
# mypy: disable-error-code="import-not-found, import-untyped"

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import Any

import native
import numpy as np
import torch
import training_steps
from gpu_timing import GpuTimer, print_summary
from report import format_milliseconds, print_table
from timing import CaseSelection

WIDTHS = [784, 500, 500, 2000, 10]
LAYER_COUNT = 32
"""Layers of alternating shapes k x m and m x k are timed as one chain, to amortise the synchronization."""
RELATIVE_TOLERANCES = {"f32": 1e-3, "tf32": 0.05, "bf16": 0.2}


def _measure_layer_chain(
    timer: GpuTimer, batch_size: int, widths: list[int], precision: str
) -> tuple[float, float]:
    """Returns the time per layer of the baseline and of wasserkern."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((batch_size, widths[0]), np.float32)
    layers = [(rng.normal(0, (1.5 / k) ** 0.5, (m, k)), rng.normal(0, 0.3, m)) for k, m in pairwise(widths)]
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    x_tensor, tensors = (
        timer.create_tensor(x).to(dtype),
        [[timer.create_tensor(a).to(dtype) for a in layer] for layer in layers],
    )

    def run_forward() -> Any:
        y = x_tensor
        for index, (w, b) in enumerate(tensors, 1):
            # Both call cuBLASLt; _addmm_activation uses its bias and ReLU epilogue.
            y = (torch._addmm_activation if index < len(tensors) else torch.addmm)(b, y, w.T)
        return y

    expected, baseline_seconds = (
        run_forward()[0].float().cpu().numpy(),
        timer.measure_min_time(timer.capture_graph(run_forward)),
    )
    inputs = {"x": x, "weights": np.concatenate([a.ravel() for layer in layers for a in layer])}
    arguments = [
        "infer",
        "cuda",
        precision,
        batch_size,
        2 if timer.is_dry_run else 50,
        ",".join(map(str, widths)),
    ]
    row, seconds = native.run_program([*arguments], inputs, ["row", "seconds"])
    if not np.abs(row - expected).max() <= RELATIVE_TOLERANCES[precision] * np.abs(expected).max():
        raise ArithmeticError(f"outputs differ at batch size {batch_size}, widths {widths[:2]}, {precision}")
    return baseline_seconds / len(layers), float(seconds.min()) / len(layers)


def report_dense(timer: GpuTimer) -> None:
    batch_sizes, shapes, layer_count = (
        ([5], [(9, 20)], 4) if timer.is_dry_run else ([75, 256, 2000], list(pairwise(WIDTHS)), LAYER_COUNT)
    )

    def generate_rows(precision: str, ratios: list[float]) -> Iterator[list[str]]:
        for batch_size, (k, m) in product(batch_sizes, shapes):
            baseline_seconds, wasserkern_seconds = _measure_layer_chain(
                timer, batch_size, [k, m] * (layer_count // 2) + [k], precision
            )
            ratios.append(baseline_seconds / wasserkern_seconds)
            tflops = f"{2e-12 * batch_size * k * m / wasserkern_seconds:.1f}"
            yield [
                f"{batch_size} x {k} x {m}",
                format_milliseconds(baseline_seconds),
                format_milliseconds(wasserkern_seconds),
                f"{baseline_seconds / wasserkern_seconds:.2f}x",
                tflops,
            ]

    for precision in RELATIVE_TOLERANCES:
        ratios: list[float] = []
        header = ["Batch x inputs x outputs", "cuBLASLt, ms", "wasserkern, ms", "Speed-up", "TFLOP/s"]
        print_table(f"Dense layers in {precision}", header, generate_rows(precision, ratios))
        print_summary(f"Dense layers in {precision}", ratios, 0.7)


def report_steps(timer: GpuTimer) -> None:
    selection = CaseSelection(re.compile(""), seed=0, data_directory=None)
    cases = [replace(case, step_count=300) for case in training_steps.list_cases(selection)]
    if timer.is_dry_run:
        cases = [
            training_steps.TrainingCase([[4, 9, 10]], 8, "f32", 6, 2),
            training_steps.TrainingCase([[4, 9], [9, 4]], 8, "bf16", 6, 2),
        ]
    ratios: list[float] = []

    def generate_rows() -> Iterator[list[str]]:
        for case in cases:
            x, labels = training_steps.generate_data(case.networks[0][0], selection)
            weights, losses, seconds = training_steps.run_pytorch(case, x, labels, timer.device)
            inputs = {"x": x, "labels": labels, "weights": weights}
            eager_seconds, wasserkern_seconds = (
                float(np.median(s))
                for s in (seconds, training_steps.run_wasserkern(case, inputs, losses, "cuda")[1])
            )
            train_step = training_steps.create_train_step(
                case,
                training_steps.build_network(case.networks)[0],
                timer.device,
                capturable=not timer.is_dry_run,
            )
            graph_seconds = timer.measure_min_time(
                timer.capture_graph(
                    partial(train_step, *(timer.create_tensor(a[: case.batch_size]) for a in (x, labels)))
                )
            )
            ratios.append(eager_seconds / wasserkern_seconds)
            yield [
                case.name,
                *map(format_milliseconds, (eager_seconds, graph_seconds, wasserkern_seconds)),
                f"{eager_seconds / wasserkern_seconds:.2f}x",
            ]

    print_table(
        "A training step",
        ["Network", "PyTorch, ms", "CUDA graph, ms", "wasserkern, ms", "Speed-up"],
        generate_rows(),
    )
    print_summary("A training step against eager PyTorch", ratios, 3)
