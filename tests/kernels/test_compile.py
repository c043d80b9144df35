import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "shared_kb"), [(86, 99), (90, 227)])
def test_kernels_compile_for_a_gpu_and_fit_its_shared_memory(capability, shared_kb):
    command = [sys.executable, "-m", "tests.kernels.absent_gpu", capability, shared_kb << 10]
    subprocess.run(map(str, command), env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)
