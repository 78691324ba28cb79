"""Benchmarks dense layers, training steps, the other kernels, the bindings and large point clouds."""

import argparse
import re
from pathlib import Path

import dense_layers
import end_to_end
import interfaces
import large_scale
import network_layers
import operators
import python_bindings
import rademacher
import report
import timing
import training_steps

SECTIONS = {
    "dense": dense_layers.report_dense,
    "step": training_steps.report_steps,
    "conditional": operators.report_conditional,
    "plan": operators.report_plan_reductions,
    "dimension": operators.report_dimension_scaling,
    "wdwd": operators.report_wdwd,
    "neighbours": operators.report_neighbours,
    "rademacher": rademacher.report_rademacher,
    "overhead": python_bindings.report_overhead,
    "loss": python_bindings.report_loss,
    "plans": network_layers.report_plans,
    "shared-cost": network_layers.report_shared_cost,
    "large-scale": large_scale.report_large_scale,
    "interfaces": interfaces.report_interfaces,
    "end-to-end": end_to_end.report_end_to_end,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="case name filter")
    parser.add_argument("--data", type=Path, metavar="DIR", help="directory of data sets (see README.md)")
    parser.add_argument(
        "--seed", type=int, default=0, help="a nonzero seed resamples and shrinks sizes by up to 10%%"
    )
    arguments = parser.parse_args()
    timing.preload_modules(["torch"])
    report.print_heading("Training kernels", arguments.seed)
    for name in arguments.sections:
        SECTIONS[name](timing.CaseSelection(arguments.only, arguments.seed, arguments.data))


if __name__ == "__main__":
    main()
