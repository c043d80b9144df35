import json
import shutil

import httpx
import pytest

from tests.deploy.programs import DOCKER, answers, free_port, run, running
from tests.servers import eventually

pytestmark = pytest.mark.deploy


def test_prometheus_accepts_its_file():
    assert "SUCCESS" in run("promtool", "check", "config", DOCKER / "prometheus/prometheus.yml")


def test_every_query_of_the_dashboard_finds_figures_from_a_real_server(tiny_server, tmp_path):
    shutil.copy(DOCKER / "prometheus/prometheus.yml", tmp_path)
    targets = [{"targets": [tiny_server.url.removeprefix("http://")]}]
    (tmp_path / "targets.json").write_text(json.dumps(targets))
    panels = json.loads((DOCKER / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    listen = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    with (
        running("prometheus", *flags, f"--web.listen-address={listen}", cwd=tmp_path),
        httpx.Client(base_url=f"http://{listen}", trust_env=False, timeout=60) as prometheus,
    ):

        def figures(query):
            query = query.replace("$__rate_interval", "1m")
            answer = prometheus.get("/api/v1/query", params={"query": query}).raise_for_status()
            return [float(series["value"][1]) for series in answer.json()["data"]["result"]]

        def seen_speaking():
            assert tiny_server.speak(max_new_tokens=4).is_success
            rates = ("motet_first_audio_seconds_count", "motet_step_seconds_count")
            return all(sum(figures(f"rate({name}[1m])")) > 0 for name in rates)

        eventually(lambda: answers(prometheus, "/-/ready"), "Prometheus is ready")
        eventually(seen_speaking, "two scrapes have requests between them")
        for query in queries:
            found = figures(query)
            assert found and all(figure >= 0 for figure in found), query
