"""The files that only a Docker engine or a cluster could run, through their own validators."""

import json
import re
from pathlib import Path

import pytest
import yaml

from motet.server.limits import DRAIN_SECONDS
from tests.deploy.programs import DOCKER, run

pytestmark = pytest.mark.deploy

VOLUMES = set(json.loads(re.search(r"^VOLUME (.*)", (DOCKER / "Dockerfile").read_text(), re.M)[1]))


def services(*profiles):
    flags = [f"--profile={profile}" for profile in profiles]
    command = ["docker-compose", "-f", DOCKER / "compose.yaml", *flags, "config", "--format=json"]
    return json.loads(run(*command))["services"]


def named(alias, services):
    networks = {name: service["networks"]["default"] or {} for name, service in services.items()}
    return {name for name, network in networks.items() if alias in network.get("aliases", ())}


@pytest.mark.parametrize(
    ("profile", "front", "replicas"),
    [
        ("gpu", "gpu", {"gpu"}),
        ("cpu", "cpu", {"cpu"}),
        ("replicas", "haproxy", {"replica-0", "replica-1"}),
    ],
)
def test_each_profile_has_one_front_and_servers_that_keep_their_data(profile, front, replicas):
    found = services(profile, "monitoring", "bench")
    assert found.keys() == {front, *replicas, "prometheus", "grafana", "bench"}
    assert (named("speech", found), named("replica", found)) == ({front}, replicas)
    ports = [port for service in found.values() for port in service.get("ports", ())]
    assert sorted(port["published"] for port in ports) == ["3000", "8000", "9090"]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    for name in replicas:
        assert {volume["target"] for volume in found[name]["volumes"]} == VOLUMES
        assert found[name]["environment"]["MOTET_DEVICE"] == ("cpu" if name == "cpu" else "cuda")
        assert int(found[name]["stop_grace_period"].removesuffix("s")) > DRAIN_SECONDS


def test_every_file_that_compose_names_exists_and_every_image_is_pinned():
    for service in services("*").values():
        for volume in service.get("volumes", ()):
            assert volume["type"] == "volume" or Path(volume["source"]).exists()
        if build := service.get("build"):
            assert Path(build["context"], build["dockerfile"]).is_file()
        assert re.match(r"motet:|.+:v?\d+\.\d+\.\d+", service["image"])


def test_each_replica_has_a_gpu_of_its_own():
    found = services("replicas")
    devices = [
        found[f"replica-{n}"]["deploy"]["resources"]["reservations"]["devices"] for n in (0, 1)
    ]
    assert [device["device_ids"] for (device,) in devices] == [["0"], ["1"]]


def test_grafana_is_given_the_source_and_the_folder_that_the_dashboard_needs():
    mounts = {v["target"]: Path(v["source"]) for v in services("monitoring")["grafana"]["volumes"]}
    files = {Path(at).parent: yaml.safe_load(source.read_text()) for at, source in mounts.items()}
    (source,) = files[Path("/etc/grafana/provisioning/datasources")]["datasources"]
    (provider,) = files[Path("/etc/grafana/provisioning/dashboards")]["providers"]
    panels = files[Path(provider["options"]["path"])]["panels"]
    assert {panel["datasource"]["uid"] for panel in panels} == {source["uid"]}


@pytest.fixture(scope="module")
def manifests():
    return run("kubectl", "kustomize", DOCKER / "kubernetes")


def test_the_manifests_fit_kubernetes_schemas(manifests, tmp_path):
    (tmp_path / "all.yaml").write_text(manifests)
    report = run("kubernetes-validate", "--strict", tmp_path / "all.yaml")
    assert report.count("INFO") == len(list(yaml.safe_load_all(manifests))) == 6


def test_the_manifests_name_probes_and_metrics_that_a_server_has(manifests, tiny_server):
    specs = {each["kind"]: each["spec"] for each in yaml.safe_load_all(manifests)}
    pod = specs["Deployment"]["template"]["spec"]
    (container,) = pod["containers"]
    assert {"name": "MOTET_DEVICE", "value": "cuda"} in container["env"]
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert tiny_server.http.get(container[probe]["httpGet"]["path"]).status_code == 200
    for metric in specs["HorizontalPodAutoscaler"]["metrics"]:
        assert tiny_server.metric(metric["pods"]["metric"]["name"]) >= 0
    _, pause = container["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(pause) + DRAIN_SECONDS
    assert {mount["mountPath"] for mount in container["volumeMounts"]} == VOLUMES
