"""Schemathesis fuzzes every operation from the server's own description of it."""

import os
import re
import subprocess
import sys

import pytest

from tests.server.wire import KEY
from tests.servers import FIXTURES, TINY, start_server

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "unsupported_method",
    "use_after_free",
    "ensure_resource_availability",
]


@pytest.mark.slow
@pytest.mark.parametrize("model", [TINY, FIXTURES / "qwen3-tts/base-0b6"], ids=lambda m: m.name)
def test_no_request_gets_a_500_or_an_undocumented_reply(model, tmp_path):
    # The small cache ends each generation early.
    with start_server(model, "--api-key", KEY, "--kv-cache-tokens", 48) as server:
        command = [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"),
            *("--checks", ",".join(CHECKS), "--header", f"Authorization: Bearer {KEY}"),
            *("--seed", "1", "--max-examples", "60", "--request-timeout", "300"),
            *("--suppress-health-check", "all", "--no-color"),
        ]
        env = {**os.environ, "NO_PROXY": "127.0.0.1"}
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        print(result.stdout)
        assert result.returncode == 0, result.stdout + result.stderr
        assert int(re.search(r"(\d+) generated", result.stdout)[1]) > 300
        assert "Traceback" not in server.log()
