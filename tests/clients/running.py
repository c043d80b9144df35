"""Runs a program in the environment that `.ci/clients` makes for the real clients."""

import os
import subprocess
from pathlib import Path

from tests.servers import PATIENCE

PROGRAMS = Path(__file__).parent / "programs"
PYTHON = Path(__file__).parents[2] / ".venv-clients/bin/python"
QUIET = {
    "DO_NOT_TRACK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or it downloads a price list
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "ORT_DISABLE_TELEMETRY": "1",
}


def run_program(folder, program, *arguments, **variables):
    """It inherits no key, proxy or URL, and `programs/sitecustomize.py` keeps it on loopback."""
    assert PYTHON.exists(), "run these tests with .ci/clients"
    env = {"PATH": os.environ["PATH"], "HOME": folder, "PYTHONPATH": PROGRAMS} | QUIET | variables
    command = [PYTHON if program.suffix == ".py" else "sh", program, *arguments]
    subprocess.run(command, cwd=folder, env=env, timeout=PATIENCE, check=True)
