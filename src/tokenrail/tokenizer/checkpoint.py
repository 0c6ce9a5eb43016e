"""The small files of a checkpoint, in a folder or on the hub."""

import json
import os
from pathlib import Path
from typing import Any

from tokenrail.errors import TokenizerError
from tokenrail.files import read_text

_NAMED_TEMPLATES = "additional_chat_templates"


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

    def find(self, filename: str) -> Path | None:
        if Path(self.name).exists():
            path = Path(self.name, filename)
            return path if path.is_file() else None
        import huggingface_hub

        try:
            return Path(
                huggingface_hub.hf_hub_download(self.name, filename, revision=self.revision)
            )
        except Exception:
            # Whatever keeps a file away, the caller reports it if it cannot do without.
            return None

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
        configs = [self.read_json(name) for name in ("generation_config.json", "config.json")]
        return [token for config in configs for token in as_ids(config.get("eos_token_id"))]

    def chat_templates(self) -> dict[str, str]:
        """The templates in files, by name."""
        paths = {path.stem: path for path in Path(self.name, _NAMED_TEMPLATES).glob("*.jinja")}
        if default := self.find("chat_template.jinja"):
            paths["default"] = default
        return {
            name: read_text(path, "chat template", TokenizerError) for name, path in paths.items()
        }
