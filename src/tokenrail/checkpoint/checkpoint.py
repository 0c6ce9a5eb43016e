"""The files of a checkpoint, in a folder or on the hub."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from tokenrail.checkpoint import gguf_tokens, hub
from tokenrail.checkpoint.gguf_file import GgufFile, open_gguf
from tokenrail.errors import TokenizerError
from tokenrail.files import read_text

_NAMED_TEMPLATES = "additional_chat_templates"
_WEIGHTS = "model.safetensors"


def as_ids(value: Any) -> list[int]:
    """A config's `eos_token_id`, which is null, an id or a list."""
    return [
        token
        for token in (value if isinstance(value, list | tuple) else [value])
        if type(token) is int
    ]


class Checkpoint:
    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self.revision = os.fspath(name), revision
        self._was_cached = self.has_cached("tokenizer_config.json")

    @functools.cached_property
    def gguf(self) -> GgufFile | None:
        """A GGUF file is a whole checkpoint, which has none of the other files."""
        return open_gguf(self.name, self.revision)

    @property
    def _is_local(self) -> bool:
        return os.path.exists(self.name)  # noqa: PTH110

    def find(self, filename: str) -> Path | None:
        if self._is_local or self.gguf:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        return hub.find(self.name, filename, self.revision)

    def find_at_hand(self, filename: str) -> Path | None:
        """Without asking the hub."""
        return self.find(filename) if self._is_local or self.has_cached(filename) else None

    def download(self, filename: str) -> Path:
        """For a file that must be there, and is worth waiting for."""
        if self._is_local:
            return self.require(filename)
        return hub.download(self.name, filename, self.revision)

    def has_cached(self, *filenames: str) -> bool:
        """Whether it is on the hub, and an earlier run has fetched those files."""
        return not self._is_local and all(
            hub.is_cached(self.name, filename, self.revision) for filename in filenames
        )

    def weight_files(self) -> list[str]:
        if self.find_at_hand(_WEIGHTS):
            return [_WEIGHTS]
        shards = self.read_json(f"{_WEIGHTS}.index.json").get("weight_map", {}).values()
        return sorted(set(shards)) or [_WEIGHTS]

    def cached_model(self) -> Path | None:
        """The cache's folder, if transformers will find all of the model there."""
        if "auto_map" in self.read_json("config.json") or not self.has_cached(*self.weight_files()):
            return None
        self.find("generation_config.json")
        return hub.snapshot(self.name, self.revision)

    def tokenizer_folder(self) -> Path | None:
        """Its own or the cache's, if that has a whole tokenizer with no code of its own."""
        if not all(
            map(self.find_at_hand, ("config.json", "tokenizer.json", "tokenizer_config.json"))
        ):
            return None
        self._template_file()
        configs = map(self.read_json, ("config.json", "tokenizer_config.json"))
        has_code = any("auto_map" in config for config in configs)
        return None if has_code else self.require("config.json").parent

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise TokenizerError(
                f"{self.name} has no {filename}. Give a folder or a hub name that has one."
            )
        return path

    def read_json(self, filename: str) -> dict[str, Any]:
        """The file's object, which is empty if there is no such file."""
        path = self.find(filename)
        try:
            content = json.loads(read_text(path, "file", TokenizerError)) if path else {}
            if not isinstance(content, dict):
                raise ValueError("it does not hold an object")
        except ValueError as error:
            raise TokenizerError(f"{path} is corrupt: {error}. Download it again.") from None
        return content

    def base(self) -> "Checkpoint | None":
        """The model that it adapts, if it is a PEFT adapter."""
        if self.find("config.json"):
            return None
        adapter = self.read_json("adapter_config.json")
        name = adapter.get("base_model_name_or_path")
        return Checkpoint(name, adapter.get("revision")) if name else None

    def stop_ids(self) -> list[int]:
        if self.gguf:
            return gguf_tokens.stop_ids(self.gguf)
        configs = [self.read_json(name) for name in ("generation_config.json", "config.json")]
        return [token for config in configs for token in as_ids(config.get("eos_token_id"))]

    def _template_file(self) -> Path | None:
        """A config that an earlier run fetched, with a template in it, saves asking the hub."""
        is_settled = self._was_cached and "chat_template" in self.read_json("tokenizer_config.json")
        return (self.find_at_hand if is_settled else self.find)("chat_template.jinja")

    def chat_templates(self) -> dict[str, str]:
        """The templates in files, by name."""
        if self.gguf:
            return gguf_tokens.chat_templates(self.gguf)
        paths = {path.stem: path for path in Path(self.name, _NAMED_TEMPLATES).glob("*.jinja")}
        if default := self._template_file():
            paths["default"] = default
        return {
            name: read_text(path, "chat template", TokenizerError) for name, path in paths.items()
        }
