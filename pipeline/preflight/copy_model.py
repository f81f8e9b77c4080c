"""Copies a model's files, from disk or from the hub, without loading it."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from rollq.pipeline.inputs import ADAPTER_CONFIG
from rollq.schemas.errors import InputError

# Configuration, tokenizer and chat templates.
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*chat_templates/*.jinja")
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors")


def copy_model(
    path: str,
    revision: str | None,
    key: str,
    target: Path,
    *,
    store_weights: bool = False,
    link: bool = False,
) -> str | None:
    """Copies a model into `target`, and returns its commit if it comes from the hub.

    A folder is copied with its weights, and a hub model only with `store_weights`. `link` makes
    links in place of copies. `key` is the job's key that errors name.
    """
    patterns: tuple[str, ...]
    if Path(path).is_absolute():
        source = Path(path)
        _check_folder(source, revision, key)
        patterns = (*SMALL_FILES, "*.safetensors")
        commit = None
    else:
        source = _download(path, revision, key, SMALL_FILES)
        patterns = SMALL_FILES
        commit = source.name
    if (source / ADAPTER_CONFIG).exists():
        raise InputError(
            f"{key}: {path} is an adapter. Name its base model here, and to train it further "
            "name the adapter in lora.adapter."
        )
    files = {file for pattern in patterns for file in source.glob(pattern)}
    if commit and store_weights:
        files.update(_download_weights(path, source, key))
    for file in files:
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if link:
            copy.symlink_to(file)
        else:
            shutil.copyfile(file, copy)
    return commit


def copy_adapter(path: str, target: Path) -> None:
    """Copies a LoRA adapter, from a folder or the hub, into `target`."""
    is_local = Path(path).is_absolute()
    source = Path(path) if is_local else _download(path, None, "lora.adapter", ADAPTER_FILES)
    target.mkdir(parents=True)
    for name in ADAPTER_FILES:
        if not (source / name).is_file():
            raise InputError(
                f"lora.adapter: {path} has no {name}. Name what peft's save_pretrained wrote."
            )
        shutil.copyfile(source / name, target / name)


def _check_folder(folder: Path, revision: str | None, key: str) -> None:
    if (folder / ADAPTER_CONFIG).exists():
        return  # The caller refuses it as an adapter.
    if not (folder / "config.json").is_file():
        problem = "has no config.json" if folder.is_dir() else "is not a folder"
        raise InputError(
            f"{key}: {folder} {problem}. Name a folder that save_pretrained wrote, or a hub id."
        )
    if not any(folder.glob("*.safetensors")):
        raise InputError(
            f"{key}: {folder} has no safetensors weights, and rollq stores nothing pickled. "
            "Load the model and call save_pretrained to convert it."
        )
    if revision:
        raise InputError(f"{key}.revision: only a hub model has one, not a folder. Remove it.")


def _download_weights(name: str, folder: Path, key: str) -> list[Path]:
    """Downloads the weights of a hub model into the folder that `_download` gave for it."""
    from rollq.pipeline.models.weights.hub import file_names

    names = file_names(folder)
    _download(name, folder.name, key, names)
    files = [folder / file_name for file_name in names]
    absent = [file.name for file in files if not file.exists()]
    if absent:
        raise InputError(
            f"{key}: store_weights needs {absent[0]} of {name}, which the Hugging Face hub did "
            "not give. Check the network. If it has no safetensors weights, load it, call "
            "save_pretrained and name that folder."
        )
    return files


def _download(name: str, revision: str | None, key: str, patterns: Sequence[str]) -> Path:
    """Downloads the matching files of a hub model. The returned folder is named for its commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:
        at_revision = f" at revision {revision}" if revision else ""
        raise InputError(
            f"{key}: '{name}' is not a folder, and the Hugging Face hub did not give it"
            f"{at_revision} ({type(error).__name__}). Check the spelling and the network; "
            "for a private or gated model, set HF_TOKEN."
        ) from None
