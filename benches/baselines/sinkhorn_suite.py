"""Benchmarks wasserkern's Sinkhorn against the baselines. Prints Markdown, and progress on stderr."""

import argparse
import json
import re
import sys
from dataclasses import asdict
from pathlib import Path

import measurements
import report
import sinkhorn_report
import solvers
import timing
from baseline_runner import MAX_TIMEOUT_SECONDS, BaselineRunner, run_solver
from cases import list_cases
from point_clouds import MissingDataError
from sinkhorn_report import CaseComparison
from timing import BenchmarkResult

MEASUREMENT_SECTIONS = {
    "iteration": sinkhorn_report.report_iteration,
    "scaling": sinkhorn_report.report_scaling,
    "memory": sinkhorn_report.report_memory,
}
SECTIONS = ["solve", *MEASUREMENT_SECTIONS]
BASELINE_MODULES = ["ot", "ott", "regot", "geomloss"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="directory of data sets (see README.md)")
    add("--only", action="append", default=[], metavar="REGEX", help="case name filter; all must match")
    add("--max-entries", type=float, default=float("inf"), metavar="N", help="cases with n * m at most N")
    add("--sections", nargs="+", choices=SECTIONS, help="default: all, or only solve for a subset of cases")
    add("--seed", type=int, default=0, help="a nonzero seed resamples and shrinks sizes by up to 10%%")
    add("--list", action="store_true", help="print the case names and exit")
    add("--save", type=Path, metavar="JSON", help="write the result of every solver")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--baselines-from", type=Path, metavar="JSON", help="reuse saved baseline times")
    mode.add_argument("--baselines-only", action="store_true", help="do not time wasserkern")
    arguments = parser.parse_args()
    if arguments.seed < 0:
        parser.error(f"--seed must not be negative, got {arguments.seed}")
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"--data: {arguments.data} is not a directory")
    try:
        arguments.cases = [
            case
            for case in list_cases(arguments.seed)
            if case.n * case.m <= arguments.max_entries
            and all(re.search(pattern, case.name) for pattern in arguments.only)
        ]
    except re.error as error:
        parser.error(f"--only: {error}")
    if not arguments.cases:
        parser.error("no case passes the filters; --list shows their names")
    is_subset = (
        len(arguments.cases) < len(list_cases(0)) or arguments.baselines_from or arguments.baselines_only
    )
    arguments.sections = arguments.sections or (["solve"] if is_subset else SECTIONS)
    return arguments


def save_results(path: Path, seed: int, rows: list[CaseComparison]) -> None:
    cases = {
        row.case.name: {
            "wasserkern": row.wasserkern and asdict(row.wasserkern),
            "baselines": [asdict(baseline) for baseline in row.baselines],
        }
        for row in rows
    }
    path.write_text(
        json.dumps({"processor": report.describe_processor(), "seed": seed, "cases": cases}, indent=1)
    )


def load_baseline_results(path: Path, seed: int) -> dict[str, list[BenchmarkResult]]:
    try:
        saved = json.loads(path.read_text())
        if (saved["processor"], saved["seed"]) != (report.describe_processor(), seed):
            sys.exit(f"{path} is for seed {saved['seed']} on {saved['processor']}")
        return {
            name: [BenchmarkResult(**baseline) for baseline in case["baselines"]]
            for name, case in saved["cases"].items()
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"{path} is not a file written by --save: {error!r}")


def run_comparison(arguments: argparse.Namespace) -> list[CaseComparison]:
    saved = (
        load_baseline_results(arguments.baselines_from, arguments.seed) if arguments.baselines_from else None
    )
    notices = [] if saved is None else ["**The baseline times are from an earlier run**: for tuning only."]
    skipped_counts: dict[str, int] = {}
    rows = []
    for index, case in enumerate(arguments.cases, 1):
        print(f"[{index}/{len(arguments.cases)}] {case.name}", file=sys.stderr)
        try:
            if saved is not None and case.name not in saved:
                raise MissingDataError("not in the saved run")
            problem = case.build_problem(arguments.seed, arguments.data)
        except MissingDataError as error:
            print(f"  skipped: {error}", file=sys.stderr)
            skipped_counts[str(error)] = skipped_counts.get(str(error), 0) + 1
            continue
        baselines = BaselineRunner(case, problem).run_all() if saved is None else saved[case.name]
        wasserkern_result = (
            None
            if arguments.baselines_only
            else run_solver("wasserkern", solvers.prepare_wasserkern, problem, MAX_TIMEOUT_SECONDS)
        )
        rows.append(
            CaseComparison(case, wasserkern_result, baselines, measurements.measure_product_seconds(problem))
        )
        if arguments.save:
            save_results(arguments.save, arguments.seed, rows)
    notices += [f"Skipped {count} of the cases: {reason}." for reason, count in skipped_counts.items()]
    sinkhorn_report.report_comparison(rows, notices)
    return rows


def main() -> None:
    arguments = parse_arguments()
    if arguments.list:
        print("\n".join(case.name for case in arguments.cases))
        return
    timing.preload_modules([] if arguments.baselines_from else BASELINE_MODULES)
    report.print_heading("Sinkhorn", arguments.seed, include_device=not arguments.baselines_only)
    rows = run_comparison(arguments) if "solve" in arguments.sections else []
    for name, report_section in MEASUREMENT_SECTIONS.items():
        if name in arguments.sections:
            print(f"[{name}]", file=sys.stderr)
            report_section(arguments.seed)
    if any(row.wasserkern and row.wasserkern.status != "ok" for row in rows):
        sys.exit("wasserkern failed a case")


if __name__ == "__main__":
    main()
