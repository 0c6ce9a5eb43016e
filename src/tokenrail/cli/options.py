"""Options that several commands share. Each group has a function that takes its values."""

import codecs
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tokenrail.errors import ConfigError, ConstraintError, describe
from tokenrail.types.backend import BackendType
from tokenrail.types.constraints import (
    KEY_ORDERS,
    WHITESPACE_MODES,
    Choice,
    Constraint,
    Grammar,
    JsonSchema,
    Regex,
    StructuralTag,
)

if TYPE_CHECKING:
    from tokenrail.api.service import Service

Values = dict[str, Any]
_CLASS = re.compile(r"(?:[\w.]{1,200}|[^{]{1,200}\.py):[\w.]{1,200}")


class Group:
    """Some flags that several commands share."""

    def __init__(self, *options: Callable[[Any], Any]) -> None:
        self._options = options
        self.names = [option.name or "" for option in click.command()(self(lambda: None)).params]

    def __call__(self, command: Any) -> Any:
        for option in reversed(self._options):
            command = option(command)
        return command

    def take(self, values: Values) -> Values:
        """Remove this group's values, and return those that were given."""
        taken = {name: values.pop(name) for name in self.names}
        return {name: value for name, value in taken.items() if value is not None and value != ()}


_BACKENDS = ", ".join(f"{each.value} ({', '.join(each.aliases)})" for each in BackendType)

tokenizer_options = Group(
    click.option("--model", "-m", help="A hub name, a folder, a GGUF file, or repo:QUANT."),
    click.option(
        "--config",
        "--extra-llm-api-options",
        "config",
        help="YAML or JSON with the arguments of LLM. Flags win.",
    ),
    click.option("--tokenizer", help="As --model, if it is not the model's own."),
    click.option("--custom-tokenizer", help="A plugin's alias, module.Class or module:Class."),
    click.option("--chat-template", help="Jinja text or a file, in place of the model's own."),
    click.option(
        "--grammar-backend", help="auto, native, xgrammar, outlines, llguidance or a plugin's."
    ),
    click.option(
        "--trust-remote-code/--no-trust-remote-code",
        default=None,
        help="Run the checkpoint's own code.",
    ),
)
engine_options = Group(
    click.option("--backend", help=f"The kernels: {_BACKENDS}. By default the best available."),
    click.option("--dtype", help="float32, float16 or bfloat16."),
    click.option("--quantization", help="int8 or int4: round the weights as they load."),
    click.option("--max-batch-size", type=int),
    click.option("--max-seq-len", type=int),
    click.option(
        "--speculative", "--speculative-config", "speculative", help="vLLM's JSON, or false."
    ),
    click.option("--jump-forward/--no-jump-forward", default=None),
)
served_options = Group(
    click.option("--base-url", help="An OpenAI-compatible server, whose model --model names."),
    click.option("--api-key", help="That server's key. By default TOKENRAIL_API_KEY."),
)
constraint_options = Group(
    click.option(
        "--schema", help="A JSON Schema, as a file or its text, or a class as module:Class."
    ),
    click.option("--regex", help="A pattern that the whole output matches."),
    click.option("--choice", multiple=True, help="An allowed output. Repeat it for each."),
    click.option("--grammar", help="GBNF or Lark: a file, a built-in grammar's name, or its text."),
    click.option("--structural-tag", help="xgrammar's structural tag, as a file or its text."),
    click.option("--whitespace", type=click.Choice(WHITESPACE_MODES), help="The layout of JSON."),
    click.option(
        "--undeclared-keys/--no-undeclared-keys",
        default=None,
        help="Whether an object that lists its properties may have other keys.",
    ),
    click.option(
        "--key-order", type=click.Choice(KEY_ORDERS), help="The order of an object's keys."
    ),
)
sampling_options = Group(
    click.option("--max-tokens", type=int),
    click.option("--min-tokens", type=int),
    click.option("--temperature", type=float, help="0 is greedy. The default is 1."),
    click.option("--top-k", type=int),
    click.option("--top-p", type=float),
    click.option("--min-p", type=float),
    click.option("--repetition-penalty", type=float),
    click.option("--presence-penalty", type=float),
    click.option("--frequency-penalty", type=float),
    click.option("--stop", multiple=True),
    click.option("--seed", type=int),
    click.option("--on-length", type=click.Choice(["finish", "truncate"])),
    click.option("--thinking-budget", type=int),
)
examples_sheet_option = click.option(
    "--examples-sheet", help="The sheet of an .xlsx file of examples, if it is not --sheet."
)
raw_option = click.option("--raw", is_flag=True, help="Do not use the chat template.")


def take_settings(values: Values, needs_model: bool = True) -> Values:
    """The arguments of `LLM`: the config file's, under the flags."""
    from tokenrail.config import read_config

    flags = tokenizer_options.take(values) | (
        engine_options.take(values) if "backend" in values else {}
    )
    flags |= served_options.take(values) if "base_url" in values else {}
    if str(flags.get("speculative")).lower() == "false":
        flags["speculative"] = False
    settings = (read_config(flags.pop("config")) if "config" in flags else {}) | flags
    if settings.get("base_url") and not settings.get("api_key"):
        settings["api_key"] = os.environ.get("TOKENRAIL_API_KEY") or None
    if needs_model and not settings.get("model"):
        raise ConfigError("No model was given. Give --model, or a --config that has one.")
    return settings


def require_encoding(encoding: str | None) -> None:
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise ConfigError(f"--encoding {encoding} is unknown. Give one such as cp1252.") from None


def _imported(name: str) -> Any:
    """Import `module:Class` or `file.py:Class`. The current folder is searched too."""
    module, _, attribute = name.rpartition(":")
    file = Path(module) if module.endswith(".py") else None
    sys.path.insert(0, str((file.parent if file else Path()).resolve()))
    try:
        return pkgutil.resolve_name(f"{file.stem if file else module}:{attribute}")
    except Exception as error:
        raise ConstraintError(
            f"--schema {name} cannot be imported: {describe(error)}. Check the name, and run from "
            "the folder that holds the module."
        ) from None


def take_constraint(values: Values) -> Constraint | None:
    given = constraint_options.take(values)
    names = ("whitespace", "undeclared_keys", "key_order")
    options = {name: given.pop(name) for name in names if name in given}
    if len(given) > 1 or (options and "schema" not in given):
        raise ConstraintError(
            "Give one of --schema, --regex, --choice, --grammar and --structural-tag, and "
            "--whitespace, --undeclared-keys and --key-order only with --schema."
        )
    if (schema := given.get("schema")) is not None:
        is_text = schema.lstrip().startswith("{") or schema in ("true", "false")
        if _CLASS.fullmatch(schema) and not Path(schema).exists():
            return JsonSchema(_imported(schema), **options)
        return JsonSchema(schema if is_text else Path(schema), **options)
    if (grammar := given.get("grammar")) is not None:
        if os.path.exists(grammar):  # noqa: PTH110 (a Path raises on a long text)
            return Grammar(Path(grammar))
        return (
            Grammar(grammar)
            if ":" in grammar
            else Grammar.builtin(grammar)
            if grammar.isidentifier()
            else Grammar(Path(grammar))
        )
    if (tag := given.get("structural_tag")) is not None:
        return StructuralTag(tag if tag.lstrip().startswith("{") else Path(tag))
    if "choice" in given:
        return Choice(given["choice"])
    return Regex(given["regex"]) if "regex" in given else None


def load_announced(settings: Values, command: str) -> "Service":
    """Load a model for a command that needs it in this process, and log its back end."""
    from tokenrail.api.service import Service

    logger = logging.getLogger("tokenrail")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    service = Service(**settings)
    logger.info(
        "Backend: %s%s",
        service.local_model(command).backend.display_name,
        "" if settings.get("backend") else " (default)",
    )
    return service
