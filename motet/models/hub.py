"""Finds a model's folder from its name: the bundled `demo`, a local path, or a hub name."""

from collections.abc import Callable, Sequence
from pathlib import Path

from motet.errors import StartupError
from motet.models import catalog

DEMO = Path(__file__).parent / "demo"
CONFIG_FILES = ("*config.json",)
CHECKPOINT_FILES = ("*.json", "*.txt", "*.safetensors")
ANSWER_SECONDS = 15.0
"""How long the hub may take to answer the first request. Its client would wait for ever."""


def name_of(model: str) -> str:
    """Return a folder's last component, or the hub name without its revision."""
    return Path(model).resolve().name if Path(model).is_dir() else _split(model)[0]


def locate(model: str, patterns: Sequence[str], is_complete: Callable[[Path], bool]) -> Path:
    """Return the model's folder, after downloading the files that match, if that is needed.

    The hub is not asked when the cached copy is complete. A start therefore never waits for the
    network, and a publisher's new commit never changes a server that has already run.
    """
    if model == "demo":
        return DEMO
    if Path(model).is_dir():
        return Path(model).resolve()
    repository, revision = _split(model)
    if repository.count("/") != 1 or repository.startswith((".", "/", "~")):
        raise StartupError(
            f"There is no folder {model}. Give a checkpoint's folder, a hub name, or a name from "
            "`motet models`."
        )

    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repository, "config.json", revision=revision)
        if isinstance(config, str) and is_complete(Path(config).parent):
            return Path(config).parent
    except (OSError, ValueError):
        pass  # The download meets the same fault, and explains it.
    _ask_hub(repository, revision)
    return _download(repository, revision, patterns)


def _split(model: str) -> tuple[str, str | None]:
    """Give the hub name and the revision of `name` or `name@revision`."""
    name, _, revision = model.partition("@")
    entry = catalog.entry(name)
    return entry.hub_name if entry else name, revision or None


def _ask_hub(repository: str, revision: str | None) -> None:
    """Make sure that the hub answers, and that it has the model."""
    from huggingface_hub import HfApi, errors

    try:
        HfApi().model_info(repository, revision=revision, timeout=ANSWER_SECONDS)
    except errors.RevisionNotFoundError as error:
        raise StartupError(
            f"{repository} has no revision '{revision}'. After the @, give a branch, a tag or a "
            "commit."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise _withheld(repository) from error
    except (NotADirectoryError, PermissionError) as error:  # The token is kept beside the cache.
        raise _unusable_cache(repository, error) from error
    except Exception as error:  # The types depend on which HTTP client the library uses.
        raise StartupError(
            f"{repository} is not in the cache, or only in part, and the Hugging Face Hub cannot "
            f"be reached ({type(error).__name__}). Check the network, give a local folder, or try "
            "the bundled model 'demo'."
        ) from error


def _download(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except errors.RepositoryNotFoundError as error:  # A gated model refuses only its files.
        raise _withheld(repository) from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise _unusable_cache(repository, error) from error
        raise StartupError(
            f"The download of {repository} broke off ({type(error).__name__}). Run the command "
            "again to go on: the files that are complete are kept."
        ) from error


def _unusable_cache(repository: str, error: OSError) -> StartupError:
    from huggingface_hub import constants

    return StartupError(
        f"Cannot store {repository} in {constants.HF_HUB_CACHE}: {error.strerror}. "
        "Make room there, make that folder writable, or set HF_HOME."
    )


def _withheld(repository: str) -> StartupError:
    return StartupError(
        f"{repository} is neither a folder nor a model that the Hugging Face Hub will give you. "
        "Check the name; for a gated model, set HF_TOKEN."
    )
