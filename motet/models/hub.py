"""From a model's name to a folder: the bundled `demo`, a local path, or the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path

from motet.errors import StartupError

DEMO = Path(__file__).parent / "demo"
CHECKPOINT_FILES = ("*.json", "*.txt", "*.safetensors")


def name_of(model: str) -> str:
    return Path(model).resolve().name if Path(model).is_dir() else model


def locate(model: str, patterns: Sequence[str] = CHECKPOINT_FILES) -> Path:
    """The folder, with at least the files that match. A filled cache needs no network."""
    if model == "demo":
        return DEMO
    if Path(model).is_dir():
        return Path(model).resolve()
    if model.count("/") != 1 or model.startswith((".", "/", "~")):
        raise StartupError(
            f"There is no folder {model}. Give a checkpoint's folder, a hub name or 'demo'."
        )

    from huggingface_hub import constants, errors, snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns)))
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"{model} is neither a folder nor a model that the Hugging Face Hub will give you. "
            "Check the name; for a gated model, set HF_TOKEN."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        raise StartupError(
            f"{model} is not in the cache, and the Hugging Face Hub cannot be reached or refuses "
            "it. Check the network, give a local folder, or try the bundled model 'demo'."
        ) from error
    except OSError as error:
        raise StartupError(
            f"Cannot store {model} in {constants.HF_HUB_CACHE}: {error.strerror or error}. "
            "Make that folder writable, or set HF_HOME."
        ) from error
