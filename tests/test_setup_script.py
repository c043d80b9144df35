"""`scripts/setup` chooses its Python. The interpreters here are stubs, so nothing is installed."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SUITABLE = """#!/bin/sh
[ "$1" = -m ] || exit 0
mkdir -p .venv/bin && echo "$0" > .venv/made-by
printf '#!/bin/sh\\necho "$@" > .venv/pip-arguments' > .venv/bin/pip && chmod +x .venv/bin/pip
"""


@pytest.fixture
def setup(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()
    stubs = dict.fromkeys(
        ["python3", "python3.14", "python3.13", "python3.11"], "#!/bin/sh\nexit 1"
    )
    for name, script in (stubs | {"python3.12": SUITABLE, "my python": SUITABLE}).items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)

    def run(**env):
        env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        return subprocess.run([tmp_path / "scripts/setup"], env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("env", "used"), [({}, "python3.12"), ({"PYTHON": "my python"}, "my python")]
)
def test_a_suitable_python_is_used_when_python3_is_too_old(setup, tmp_path, env, used):
    assert setup(**env, TORCH_INDEX="other-index").returncode == 0
    assert (tmp_path / ".venv/made-by").read_text() == f"{tmp_path / used}\n"
    assert "--extra-index-url other-index" in (tmp_path / ".venv/pip-arguments").read_text()


def test_an_unsuitable_python_is_refused_by_name(setup):
    done = setup(PYTHON="python3.13")
    assert done.returncode == 1
    assert "3.11 to 3.14 is needed, and python3.13 is not" in done.stderr
