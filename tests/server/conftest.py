import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.server.wire import KEY
from tests.servers import TINY


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """The tiny checkpoint, never ending a generation. Its voice `serena` is not a number."""
    folder = shutil.copytree(TINY, tmp_path_factory.mktemp("checkpoint") / "endless")
    talker = json.loads((folder / "config.json").read_text())["talker_config"]
    tensors = load_file(TINY / "model.safetensors")
    tensors["talker.codec_head.weight"][talker["codec_eos_token_id"]] = 0
    tensors["talker.model.codec_embedding.weight"][talker["spk_id"]["serena"]] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"top_k": 4}))
    return folder


@pytest.fixture
def small_server(servers, endless):
    """Endless, with a key, two slots and one place in the queue. Each test leaves it idle."""
    server = servers(endless, "--max-streams", 2, "--max-queue", 1, "--api-key", KEY)
    yield server
    server.wait_idle()
    assert "Traceback" not in server.log()
    assert "ASGI" not in server.log()
