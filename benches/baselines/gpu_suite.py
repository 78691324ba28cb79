"""GPU benchmarks against FlashSinkhorn, cuBLASLt and PyTorch. Called by scripts/gpu-run."""

import argparse
import os
from functools import partial
from unittest import mock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=["d3", "d64", "d512", "batch", "dense", "step"])
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="test this script on tiny sizes, with the baselines on the CPU; the timings are not meaningful",
    )
    parser.add_argument(
        "--quick", action="store_true", help="run a Sinkhorn section in about 25 s, without autotuning"
    )
    arguments = parser.parse_args()
    if arguments.dry_run:
        # Triton's interpreter runs FlashSinkhorn on the CPU, provided that its tensors report is_cuda.
        os.environ["TRITON_INTERPRET"] = "1"
        if arguments.section not in ("dense", "step"):
            mock.patch("torch.Tensor.is_cuda", True).start()
    import gpu_sinkhorn
    import gpu_training
    from gpu_timing import GpuTimer

    single_sections = {f"d{d}": partial(gpu_sinkhorn.report_single, d=d) for d in (3, 64, 512)}
    other_sections = {
        "batch": gpu_sinkhorn.report_batch,
        "dense": gpu_training.report_dense,
        "step": gpu_training.report_steps,
    }
    timer = GpuTimer(arguments.dry_run, arguments.quick)
    print(timer.describe_device(), flush=True)
    (single_sections | other_sections)[arguments.section](timer)


if __name__ == "__main__":
    main()
