import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
"""The most shared memory that one program may have, by compute capability."""


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KB)
def test_kernels_compile_for_a_gpu_and_fit_its_shared_memory(capability):
    arguments = capability, SHARED_KB[capability] << 10
    command = [sys.executable, "-m", "tests.kernels.absent_gpu", *map(str, arguments)]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)
