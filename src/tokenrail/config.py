"""The settings of an `LLM`, and the files that hold them."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import pydantic
import yaml
from pydantic import Field

from tokenrail.errors import ConfigError, unknown_name
from tokenrail.files import read_text
from tokenrail.types.backend import BackendType
from tokenrail.types.validation import Settings

_UNSUPPORTED = {"eagle": "EAGLE", "medusa": "Medusa", "mtp": "MTP"}
_DEFAULT_LOOKUP = 5
_DTYPES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
}


class SpeculativeConfig(Settings):
    """vLLM's `--speculative-config`, for n-gram lookup and for a draft model."""

    noun = "speculative setting"

    method: Literal["ngram", "draft_model"]
    # "ngram", or the draft's hub name, folder or loaded model.
    model: Any = None
    num_speculative_tokens: int | None = Field(default=None, ge=1)
    prompt_lookup_min: int | None = Field(default=None, ge=1)
    prompt_lookup_max: int | None = Field(default=None, ge=1)
    max_model_len: int | None = Field(default=None, ge=1)
    disable_by_batch_size: int | None = Field(default=None, ge=2)
    revision: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _infer(cls, given: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(given, dict):
            return given
        values = dict(given)
        model, method = values.get("model"), values.get("method")
        hint = os.path.basename(model) if isinstance(model, str) and not method else ""  # noqa: PTH119
        for mark, name in _UNSUPPORTED.items():
            if mark in str(method or hint).lower():
                field = "method" if method else "model"
                raise ConfigError(
                    f"{field}={method or model!r} asks for {name}, which is not supported. "
                    "Use method 'ngram' or 'draft_model'."
                )
        if method is None and model is not None:
            values["method"] = "ngram" if model in ("ngram", "[ngram]") else "draft_model"
        if values.get("method") == "ngram":
            ends = [values.get(name) for name in ("prompt_lookup_min", "prompt_lookup_max")]
            known = [end for end in ends if end is not None] or [_DEFAULT_LOOKUP]
            values |= {"prompt_lookup_min": known[0], "prompt_lookup_max": known[-1]}
            if ends[0] is None and isinstance(ends[1], int) and ends[1] < 1:
                values["prompt_lookup_min"] = 1
        return values

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        low, high = self.prompt_lookup_min, self.prompt_lookup_max
        if self.method == "draft_model":
            if self.model in (None, "ngram", "[ngram]"):
                raise ConfigError(
                    "method 'draft_model' needs a model. Give the draft's name or folder."
                )
            if low or high:
                raise ConfigError(
                    "prompt_lookup_min and prompt_lookup_max are for method 'ngram'. Remove them."
                )
        elif self.model not in (None, "ngram", "[ngram]"):
            raise ConfigError(f"model={self.model!r} is of no use to method 'ngram'. Remove one.")
        elif self.num_speculative_tokens is None:
            raise ConfigError("num_speculative_tokens is missing. Give 1 or more.")
        elif low and high and low > high:
            raise ConfigError(
                f"prompt_lookup_min={low} is above prompt_lookup_max={high}. Lower it."
            )
        return self


class EngineConfig(Settings):
    """The arguments of `LLM`."""

    model: Any
    # The address of an OpenAI-compatible server. It may hold a key too.
    base_url: str | None = Field(default=None, min_length=1, repr=False)
    api_key: pydantic.SecretStr | None = None
    tokenizer: Any = None
    custom_tokenizer: str | None = None
    # Jinja text, or a file.
    chat_template: str | Path | None = None
    backend: BackendType | None = None
    grammar_backend: str = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] | None = None
    quantization: Literal["int8", "int4"] | None = None
    # None leaves it to the model.
    max_batch_size: int | None = Field(default=None, ge=1)
    max_seq_len: int | None = Field(default=None, ge=2)
    # None turns n-gram lookup on where it pays, and False turns it off.
    speculative: pydantic.InstanceOf[SpeculativeConfig] | Literal[False] | None = None
    jump_forward: bool = True
    trust_remote_code: bool = False
    model_kwargs: dict[str, Any] = Field(default_factory=dict)
    progress: bool | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _convert(cls, given: dict[str, Any]) -> dict[str, Any]:
        values = {k: v for k, v in given.items() if v is not None or k not in cls.model_fields}
        # The general message would show the value.
        for name in ("base_url", "api_key"):
            if not isinstance(values.get(name, ""), str | pydantic.SecretStr):
                raise ConfigError(f"{name} is a {type(values[name]).__name__}. Give a string.")
        if "backend" in values:
            values["backend"] = BackendType(values["backend"])
        if "dtype" in values:
            name = str(values["dtype"]).removeprefix("torch.")
            values["dtype"] = _DTYPES.get(name, name)
        if isinstance(values.get("speculative"), str):
            values["speculative"] = _parse(values["speculative"], "speculative")
        if isinstance(values.get("speculative"), Mapping):
            values["speculative"] = SpeculativeConfig(**_named(values["speculative"]))
        return values


def _named(settings: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).replace("-", "_"): value for key, value in settings.items()}


def _parse(text: str, origin: object) -> dict[str, Any]:
    try:
        try:
            settings = json.loads(text)
        except ValueError:
            settings = yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        # Its own message quotes the line, which may hold a key.
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{origin} is neither YAML nor JSON: {error.problem}{line}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ConfigError(
            f"{origin} is neither YAML nor JSON: {' '.join(str(error).split())}"
        ) from None
    if not isinstance(settings, dict | None):
        raise ConfigError(f"{origin} must hold a mapping of settings, such as model: NAME.")
    return settings or {}


def read_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `LLM` in a YAML or JSON file, or in a mapping."""
    if not isinstance(source, Mapping):
        source = _parse(read_text(source, "config", ConfigError), source)
    settings = _named(source)
    for key in settings.keys() - EngineConfig.model_fields.keys():
        raise ConfigError(unknown_name("setting", key, EngineConfig.model_fields))
    return settings
