"""Triton compiles for GPUs that the machine doesn't have."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")


# The limits are those of NVIDIA's programming guide, for one block.
@pytest.mark.parametrize(
    ("capability", "shared_kib", "half"),
    [(75, 64, "float16"), (89, 99, "bfloat16"), (90, 227, "bfloat16")],
)
def test_each_launch_compiles_and_fits_in_shared_memory(tmp_path, capability, shared_kib, half):
    layers, limit = [f"{half}:128", f"{half}:256", "float32:256"], shared_kib * 2**10
    command = [sys.executable, "-m", "tests.cuda.compile_kernels", str(capability), str(limit)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([*command, *layers], env=environment, capture_output=True, text=True)
    words = result.stdout.split()
    assert words[::2] == [*["attend", "attend", "rotate", "gate"] * 3, "choose"], result.stderr
    assert max(map(int, words[1::2])) <= limit
