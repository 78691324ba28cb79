"""Times PyTorch operations on a GPU."""
# mypy: disable-error-code="import-not-found, import-untyped"

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from report import format_target_status
from timing import time_call


@dataclass(frozen=True)
class GpuTimer:
    is_dry_run: bool
    is_quick: bool = False
    """Whether to measure briefly, on fewer sizes, and without autotuning the baseline."""

    @property
    def device(self) -> str:
        """The device of the baselines."""
        return "cpu" if self.is_dry_run else "cuda"

    def describe_device(self) -> str:
        description = (
            "Dry run: timings are not meaningful" if self.is_dry_run else torch.cuda.get_device_name()
        )
        note = " Quick run: FlashSinkhorn is not autotuned." if self.is_quick else ""
        return f"{description}; PyTorch {torch.__version__}.{note}"

    def create_tensor(self, array: Any) -> Any:
        return torch.tensor(array, device=self.device)

    def measure_min_time(self, run: Callable[[], object]) -> float:
        """Times `run`, including device synchronization. The caller must have warmed it up."""

        def run_and_synchronize() -> None:
            run()
            if not self.is_dry_run:
                torch.cuda.synchronize()

        remaining_seconds, min_seconds = 1e-9 if self.is_dry_run else 0.1 if self.is_quick else 0.3, math.inf
        while remaining_seconds > 0:
            seconds = time_call(run_and_synchronize)[0]
            remaining_seconds, min_seconds = remaining_seconds - seconds, min(min_seconds, seconds)
        return min_seconds

    def capture_graph(self, run: Callable[[], object]) -> Callable[[], object]:
        """Captures `run` as a CUDA graph, after a warm-up on a side stream."""
        if self.is_dry_run:
            return run
        side_stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            for _ in range(3):
                run()
        torch.cuda.current_stream().wait_stream(side_stream)
        with torch.cuda.graph(graph):
            run()

        def replay_graph(_inputs: object = run) -> None:
            """The default argument keeps `run` alive, and with it the tensors that the graph reads."""
            graph.replay()

        return replay_graph


def print_summary(title: str, ratios: list[float], target: float) -> None:
    """Prints a line for the summary of scripts/gpu-run. `target` applies to the minimum of `ratios`."""
    summary = (
        f"minimum {min(ratios):.2f}x, geometric mean {statistics.geometric_mean(ratios):.2f}x"
        if ratios
        else "no case finished"
    )
    target_status = format_target_status(bool(ratios) and min(ratios) >= target)
    print(f"\n- {title}: {summary}. Target {target}x: {target_status}.", flush=True)
