"""Downloads a model's weights from the Hugging Face hub, and says why if that cannot be done."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download

# HTTPError is that of whichever HTTP library this release of the hub's client is built on.
from huggingface_hub.errors import (  # type: ignore[attr-defined]
    HfHubHTTPError,
    HTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
)

from rollq.pipeline.inputs import MODEL_CONFIG
from rollq.schemas.errors import RollqError, ServiceAway, describe

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# The hub has some models only in torch's own format.
TORCH_FILES = "pytorch_model*.bin*"
ANSWER_SECONDS = 10
# With these the hub says that it will not give a model, which waiting does not change.
REFUSALS = (401, 403, 404)


def read_index(folder: Path) -> dict[str, str]:
    """Maps each stored name to its file, unless the model is in one file, which comes first."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return {}
    return dict(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"])


def file_names(folder: Path) -> list[str]:
    """Names the files that `from_pretrained` reads. A folder may hold other layouts beside them."""
    return sorted(set(read_index(folder).values())) or [SINGLE_FILE]


def download_weights(
    name: str, revision: str | None, choose: Callable[[Path], list[str]] = file_names
) -> Path:
    """Returns the folder in the hub's cache with a model's configuration and weights.

    `choose` names the files that are wanted, given the folder with the index. Raises ServiceAway
    if one is not in the cache and the hub does not answer.
    """

    def download(files: list[str]) -> Path:
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))

    with _explaining_failure(name):
        wanted = choose(download([MODEL_CONFIG, INDEX_FILE]))
        folder = download(wanted)
        if all((folder / file).exists() for file in [MODEL_CONFIG, *wanted]):
            return folder
        if not any(download([TORCH_FILES]).glob(TORCH_FILES)):
            # A download that cannot reach the hub returns whatever is cached. This call raises.
            HfApi().model_info(name, revision=revision, timeout=ANSWER_SECONDS)
        return folder


@contextlib.contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except (LocalEntryNotFoundError, OfflineModeIsEnabled, HTTPError) as error:
        # That a file is not in the cache is only the consequence.
        cause = (error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None) or error
        reason = describe(cause).partition("\n")[0].rstrip(".")
        if isinstance(cause, OfflineModeIsEnabled):
            reason = "HF_HUB_OFFLINE is set"
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in REFUSALS:
            raise RollqError(
                f"the Hugging Face hub refuses {name} ({reason}). For a private or gated model, "
                "set HF_TOKEN on each worker, or submit with `store_weights: true` for it."
            ) from None
        raise ServiceAway(
            f"the weights of {name} are not on this machine, which "
            f"cannot reach the Hugging Face hub ({reason}). Download them into its HF_HOME, or "
            "submit with `store_weights: true` for that model."
        ) from None
