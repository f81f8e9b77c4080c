"""Publishes an exported model or adapter on the Hugging Face hub."""

import contextlib
import logging
from collections.abc import Iterator
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from rollq.schemas.errors import InputError, RollqError, describe

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 15
MAX_CAUSE_LENGTH = 300
# What a model consists of. An export also has any other small file that lay beside the model that
# its job started from, and that may be private.
MODEL_FILES = (
    *("README.md", "config.json", "generation_config.json", "adapter_config.json"),
    *("model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model", "*.tiktoken"),
    *("chat_template.jinja", "chat_template.json", "*chat_templates/*.jinja"),
    "*processor_config.json",
)


class HubRepo:
    """A model repository that is known to take this user's pushes, and is as private as asked."""

    def __init__(self, name: str, *, public: bool) -> None:
        """Creates the repository unless it exists, or raises an error that says what is amiss."""
        try:
            validate_repo_id(name)
        except errors.HFValidationError:
            raise InputError(
                f"'{name}' is no name for a repository on the hub. Write OWNER/NAME or NAME, in "
                "letters, digits, '-', '_' and '.'."
            ) from None
        if not huggingface_hub.get_token():
            raise InputError(
                "there is no token for the Hugging Face hub. Run `hf auth login`, or set HF_TOKEN "
                "to a token that may write."
            )
        self._api = huggingface_hub.HfApi()
        self.name = name
        with self._explaining_errors():
            # Only this call takes a time-out, so it is the one to find a hub that is silent.
            with contextlib.suppress(errors.RepositoryNotFoundError):
                self._api.model_info(name, timeout=TIMEOUT_SECONDS)
            self.name = self._api.create_repo(name, private=not public, exist_ok=True).repo_id
            self._api.auth_check(self.name, write=True)
            is_public = not self._api.model_info(self.name, timeout=TIMEOUT_SECONDS).private
        if is_public and not public:
            raise InputError(
                f"{self.name} is public. To publish there give --public, or else name another "
                "repository."
            )
        if public and not is_public:
            raise InputError(
                f"{self.name} is private, and may hold more than this model. Make it public on "
                "the hub, or leave out --public."
            )

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{self.name}"

    def push(self, folder: Path, message: str) -> None:
        """Uploads the model in a folder, in place of any that the repository has."""
        paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        names = [path.relative_to(folder).as_posix() for path in paths]
        others = [name for name in names if not _is_of_a_model(name)]
        if others:
            logger.warning("Not pushed, as no model needs them: %s.", ", ".join(others))
        with self._explaining_errors():
            # An earlier model's shards or adapter would else be loaded with this one, or instead.
            earlier = filter(_is_of_a_model, self._api.list_repo_files(self.name))
            self._api.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                allow_patterns=list(filter(_is_of_a_model, names)),
                delete_patterns=[name for name in earlier if name not in names] or None,
                commit_message=message,
            )

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turns the hub's errors into ones that name the cause and the fix."""
        try:
            yield
        except errors.OfflineModeIsEnabled:
            raise InputError("HF_HUB_OFFLINE forbids calls to the hub. Unset it.") from None
        except Exception as error:  # Their classes depend on the hub's version and transport.
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status == HTTPStatus.UNAUTHORIZED:
                raise InputError(
                    "the hub does not accept the token. Run `hf auth login` again, or correct "
                    "HF_TOKEN."
                ) from None
            if status in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                raise InputError(
                    f"the token may not write to {self.name} ({_cause(error)}). Use a token with "
                    "write access, and an owner that is you or an organisation of yours."
                ) from None
            raise RollqError(
                f"the hub at {self._api.endpoint} did not take {self.name} ({_cause(error)}). "
                "Check the network and HF_ENDPOINT, or try again later."
            ) from None


def _is_of_a_model(name: str) -> bool:
    """Says whether a file is part of the model at the top of its folder or repository."""
    return any(
        fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")
        for pattern in MODEL_FILES
    )


def _cause(error: Exception) -> str:
    text = getattr(error, "server_message", None) or describe(error)
    return " ".join(text.split())[:MAX_CAUSE_LENGTH]
