"""NVRTC is found in PyPI's packages. The emulator's libraries stand in for NVIDIA's."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EMULATOR_DIRECTORY = Path(os.environ.get("LD_LIBRARY_PATH", "").split(":")[0])
pytestmark = pytest.mark.skipif(EMULATOR_DIRECTORY.parent.name != "emulator", reason="needs the emulator")

PROGRAM = """
import sys
from pathlib import Path

def list_nvrtc_files():
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[-1] for line in mappings if "libnvrtc" in line}

sys.path[:0] = [None, sys.argv[1]]
import wasserkern as wk

assert not list_nvrtc_files()
assert abs(wk.sign_product([[3.0]], 1, device="cuda")[0, 0]) == 3
assert "torch" not in sys.modules
print(*list_nvrtc_files())
"""


@pytest.mark.parametrize("file", ["nvidia/cu13/lib/libnvrtc.so.13", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"])
def test_nvrtc_is_loaded_from_python_path_on_first_use(tmp_path, file):
    nvrtc = tmp_path / "site-packages" / file
    nvrtc.parent.mkdir(parents=True)
    shutil.copy(EMULATOR_DIRECTORY / "libnvrtc.so", nvrtc)
    shutil.copy(EMULATOR_DIRECTORY / "libcuda.so", tmp_path)
    child = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path / "site-packages"],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (child.returncode, child.stdout.strip()) == (0, str(nvrtc)), child.stderr
