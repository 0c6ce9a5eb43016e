"""The files of a checkpoint, in a folder or on the hub."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenrail.checkpoint import gguf_tokens, hub
from tokenrail.checkpoint.gguf_file import GgufFile, may_have_projector, open_gguf
from tokenrail.errors import TokenizerError
from tokenrail.files import read_text

_NAMED_TEMPLATES = "additional_chat_templates"
_WEIGHTS = "model.safetensors"
_WHOLE_MODELS = [
    f"{name}{end}" for name in (_WEIGHTS, "pytorch_model.bin") for end in ("", ".index.json")
]
_ANYONE = hub.Access()


def as_ids(value: Any) -> list[int]:
    """The ids in a config's `eos_token_id`, which is null, an id or a list."""
    return [
        token
        for token in (value if isinstance(value, list | tuple) else [value])
        if type(token) is int
    ]


class Checkpoint:
    """A model's name, and what has been found out about its files.

    It can stand wherever the name can. So one that is given to the loaders of the tokenizer and of
    the weights looks the name up once.
    """

    def __init__(self, name: str | os.PathLike[str], access: hub.Access = _ANYONE) -> None:
        self.name, self.access, self.revision = os.fspath(name), access, access.revision
        # Unlike pathlib, this takes an empty or overlong name for no path.
        self._is_local = os.path.exists(self.name)  # noqa: PTH110
        self._was_cached = self.has_cached("tokenizer_config.json")
        self._not_on_the_hub: set[str] = set()

    @classmethod
    def configured(cls, name: str | os.PathLike[str], options: Mapping[str, Any]) -> "Checkpoint":
        """The checkpoint of a name, under any `revision`, `token` and `cache_dir` in `options`.

        It is `name` itself if that is this checkpoint already.
        """
        earlier = name.access if isinstance(name, cls) else _ANYONE
        given = {key: options[key] for key in earlier._fields if options.get(key) is not None}
        access = earlier._replace(**given)
        return name if isinstance(name, cls) and access == earlier else cls(name, access)

    def __fspath__(self) -> str:
        return self.name

    __str__ = __fspath__

    @functools.cached_property
    def gguf(self) -> GgufFile | None:
        """The GGUF file, if the checkpoint is one. It then has none of the other files."""
        return open_gguf(self.name, self.access)

    def find(self, filename: str) -> Path | None:
        """The file, fetched if need be, or None if the checkpoint has none of that name."""
        if self._is_local or self.gguf:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        if filename in self._not_on_the_hub and not self.has_cached(filename):
            return None
        if (found := hub.find(self.name, filename, self.access)) is None:
            self._not_on_the_hub.add(filename)
        return found

    def find_at_hand(self, filename: str) -> Path | None:
        """The file, if it can be had without asking the hub."""
        return self.find(filename) if self._is_local or self.has_cached(filename) else None

    def download(self, filename: str) -> Path:
        """A file that must be there, however long the hub takes to answer."""
        if self._is_local:
            return self.require(filename)
        return hub.download(self.name, filename, self.access)

    def has_cached(self, *filenames: str) -> bool:
        """Whether it is on the hub, and an earlier run has fetched those files."""
        return not self._is_local and all(
            hub.is_cached(self.name, filename, self.access) for filename in filenames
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
        return hub.snapshot(self.name, self.access)

    def tokenizer_folder(self) -> Path | None:
        """The local folder, if it holds a whole tokenizer that needs no remote code."""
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
        return self._base

    @functools.cached_property
    def _base(self) -> "Checkpoint | None":
        # Some trainers leave a copy of the base's config beside an adapter.
        if any(map(self.find_at_hand, _WHOLE_MODELS)):
            return None
        adapter = self.read_json("adapter_config.json")
        name = adapter.get("base_model_name_or_path")
        return (
            Checkpoint(name, self.access._replace(revision=adapter.get("revision")))
            if name
            else None
        )

    def has_tower(self) -> bool:
        """Whether it has a vision tower, as far as its config or a GGUF file's neighbours say."""
        if self.gguf:
            return may_have_projector(self.gguf, self.name)
        return bool((self.base() or self).read_json("config.json").get("vision_config"))

    def stop_ids(self) -> list[int]:
        if self.gguf:
            return gguf_tokens.stop_ids(self.gguf)
        configs = [self.read_json(name) for name in ("generation_config.json", "config.json")]
        return [token for config in configs for token in as_ids(config.get("eos_token_id"))]

    def _template_file(self) -> Path | None:
        """The file of the default chat template, if there is one."""
        # A config that an earlier run fetched, with a template in it, saves asking the hub.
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
