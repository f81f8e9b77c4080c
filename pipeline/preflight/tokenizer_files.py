"""Mends a job's copy of a tokenizer, so that it loads right from the folder alone.

Workers, vLLM and the users of an export all load it from these files.
"""

import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from rollq.pipeline.data.tokenizer import load_tokenizer
from rollq.schemas.errors import InputError


def mend_tokenizer(folder: Path, name: str, key: str) -> None:
    """Writes into a folder what transformers would only know from a model's name or processor.

    `name` is the model's hub id or first path, and `key` the job's key that an error names.
    """
    from_folder = load_tokenizer(folder)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # transformers overrules the class in the files of some models, which it knows by their name.
    config.name_or_path = name
    wanted = type(load_tokenizer(folder, config=config))
    if type(from_folder) is not wanted:
        _update_json(folder / "tokenizer_config.json", tokenizer_class=wanted.__name__)
        if type(load_tokenizer(folder)) is not wanted:
            raise InputError(
                f"{key}: transformers loads the tokenizer of {name} differently from a copy. Load "
                "the model and its tokenizer, save both to a folder, and name that."
            )
    processors_file = folder / "chat_template.json"
    if not from_folder.chat_template and processors_file.exists():
        template = json.loads(processors_file.read_bytes())["chat_template"]
        _replace(folder / "chat_template.jinja", template)


def write_eos_ids(folder: Path, eos_ids: set[int]) -> None:
    """Sets the tokens that end a response, in a model's generation settings."""
    _update_json(folder / "generation_config.json", eos_token_id=sorted(eos_ids))


def _update_json(file: Path, **changes: Any) -> None:
    fields = json.loads(file.read_bytes()) if file.exists() else {}
    _replace(file, json.dumps(fields | changes, indent=2))


def _replace(file: Path, text: str) -> None:
    # `rollq check` links to the user's own files, which must not be written through.
    file.unlink(missing_ok=True)
    file.write_bytes(text.encode())
