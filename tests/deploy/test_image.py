"""Replays the Dockerfile with no Docker: its own steps and command, moved into an empty folder."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from subprocess import call

import httpx
import pytest

from tests.deploy.programs import DOCKER, ROOT, free_port, run, running
from tests.servers import PATIENCE, eventually

pytestmark = pytest.mark.deploy


class Image:
    def __init__(self, root):
        text = (DOCKER / "Dockerfile").read_text().replace("\\\n", "")
        text = re.sub(r"(/opt|/var/lib)/motet", rf"{root}\g<0>", text)
        self.env = {"PATH": "/usr/bin:/bin"}
        self.folder = root
        self.settings = {}
        for instruction, rest in re.findall(r"^([A-Z]+) (.*)", text, re.M):
            self._apply(instruction, rest)

    def _apply(self, instruction, rest):
        match instruction:
            case "RUN" if packages := re.search(r"apt-get install ([^&]*)", rest):
                # This step would change the host, so only its packages are checked.
                run("apt-get", "install", "--simulate", *packages[1].split())
            case "RUN":  # With the host's variables, which may say how pip reaches its index.
                run("/bin/sh", "-c", rest, cwd=self.folder, env=os.environ | self.env)
            case "ENV" | "ARG":
                pairs = run("/bin/sh", "-c", f"echo {rest}", env=self.env).split()
                self.env |= dict(pair.split("=") for pair in pairs)
            case "WORKDIR":
                self.folder = Path(rest)
                self.folder.mkdir(parents=True, exist_ok=True)
            case "COPY":
                *sources, target = rest.split()
                for source in sources:
                    assert f"!{source}\n" in (ROOT / ".dockerignore").read_text()
                    copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
                    copy(ROOT / source, self.folder / target)
            case _:
                self.settings[instruction] = rest


def test_the_image_installs_speaks_offline_as_its_own_user_and_stops_cleanly():
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o755)  # noqa: PTH101
        image, port = Image(Path(root)), free_port()
        user, group = map(int, image.settings["USER"].split(":"))
        assert user != 0
        env = image.env | {"MOTET_MODEL": "demo", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        env |= {"MOTET_HOST": "127.0.0.1", "MOTET_PORT": str(port), "HOME": str(image.folder)}
        inside = {"env": env, "cwd": image.folder, "user": user, "group": group, "extra_groups": []}
        command = [*json.loads(image.settings["ENTRYPOINT"]), *json.loads(image.settings["CMD"])]
        check = image.settings["HEALTHCHECK"].partition("CMD")[2]

        def healthy():
            return call(["/bin/sh", "-c", f"{check} 2>/dev/null"], **inside) == 0

        assert not healthy()
        with (
            running(*command, **inside) as server,
            httpx.Client(
                base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False
            ) as http,
        ):
            eventually(lambda: server.poll() is not None or healthy(), "the health check passes")
            voice = {"name": (None, "anna"), "preset": (None, "ada")}
            assert http.post("/v1/audio/voices", files=voice).is_success
            speech = http.post("/v1/audio/speech", json={"input": "Hello there.", "voice": "anna"})
            assert speech.headers["content-type"] == "audio/mpeg"
            assert len(speech.content) > 4000
            assert http.get("/").status_code == 200
            server.terminate()
            assert server.wait(PATIENCE) == 0
        assert any(Path(image.env["MOTET_VOICES_DIR"]).iterdir())
