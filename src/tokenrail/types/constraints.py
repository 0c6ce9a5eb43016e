"""The kinds of constraint. Each is plain data that can be compared, hashed and pickled."""

import copy
import enum
import json
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from tokenrail.convert import sql
from tokenrail.convert.decimals import with_decimals_as_text
from tokenrail.convert.keywords import QUOTE_KEYWORD
from tokenrail.convert.subschemas import subschemas
from tokenrail.errors import ConstraintError, unknown_name
from tokenrail.files import read_text
from tokenrail.types.token_names import TokenNames

WHITESPACE_MODES = ("default", "spaced", "compact", "flexible", "indented")
KEY_ORDERS = ("schema", "any")
_MOVING_BOUND = re.compile(r'"[lg]t": "\d{4}-[^"]*"')
# Where a structural tag has its schemas.
_SCHEMA_FIELDS = ("json_schema", "schema")
_PACKAGE = Path(__file__).parent.parent
# The wheel has the grammars inside the package, and a checkout has them at its top.
_GRAMMAR_FOLDERS = (_PACKAGE / "grammars", _PACKAGE.parent.parent / "grammars")


class Constraint:
    """What an output must obey. It is plain data, and equal constraints compile once."""

    # Whether it is a schema that was made for one text, and may hold its words. It is compiled with
    # that text's `Source`, and no shared cache keeps it.
    is_one_off = False

    def _key(self) -> tuple:
        """All that decides which texts are allowed."""
        raise NotImplementedError

    def for_generation(self) -> Self:
        """The constraint with the defaults that apply when tokenrail writes the text."""
        return self

    def for_tokens(self, names: TokenNames) -> Self:
        """The constraint for one tokenizer, whose tokens it may name."""
        return self

    def mentions(self, marker: str) -> bool:
        """Whether it lays out a whole reply, of which `marker` is a part."""
        return False

    @property
    def has_quotes(self) -> bool:
        return False

    @property
    def needs_source(self) -> bool:
        """Whether it is compiled anew for each text."""
        return self.is_one_off or self.has_quotes

    def value_of(self, text: str) -> Any:
        """What a valid `text` means. Raises ValueError if a pydantic validator refuses it."""
        return text

    def identity(self) -> list[Any]:
        """Plain data that tells it from other constraints, in another process too."""
        return [type(self).__name__, *self._key()]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._key()[0]!r})"


def _require_text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise ConstraintError(f"{what} must be a string, not {type(value).__name__}.")
    return value


def _plain_data(value: object) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    raise TypeError(f"{type(value).__name__} is not JSON")


class JsonSchema(Constraint):
    """A mapping, a boolean, JSON text, a `Path`, or any type that pydantic can describe.

    `whitespace` is "compact", "spaced" (as `json.dumps`), "indented" or "flexible". By default the
    model chooses between spaced and indented.

    `undeclared_keys` says whether an object that lists `properties`, and says nothing of other
    keys, may have them. By default it may not, except where a raw schema only judges a text.
    With `key_order="any"`, no key waits for the required ones before it.
    """

    # Whether its values stay JSON data although it is of a type, whose validators then never run.
    keeps_data = False

    def __init__(
        self,
        schema: Any,
        *,
        whitespace: str | None = None,
        undeclared_keys: bool | None = None,
        key_order: str = "schema",
    ) -> None:
        if not isinstance(undeclared_keys, bool | None):
            raise ConstraintError(
                f"undeclared_keys is {undeclared_keys!r}. Give True, False or None."
            )
        if key_order not in KEY_ORDERS:
            raise ConstraintError(unknown_name("key_order", key_order, KEY_ORDERS))
        self.undeclared_keys, self.key_order = undeclared_keys, key_order
        self.whitespace = "default" if whitespace is None else whitespace
        if self.whitespace not in WHITESPACE_MODES:
            raise ConstraintError(unknown_name("whitespace", whitespace, WHITESPACE_MODES))
        self._has_quotes: bool | None = None
        # What no free string may hold. Only a structural tag sets it, or the key order "strict".
        self.excludes: tuple[str, ...] = ()
        self._type: Any = None
        self._adapter: Any = None
        if isinstance(schema, os.PathLike):
            schema = read_text(schema, "schema", ConstraintError)
        try:
            if isinstance(schema, str | bytes):
                schema = json.loads(
                    schema.removeprefix("\ufeff") if isinstance(schema, str) else schema
                )
            elif not isinstance(schema, Mapping | bool | list | int | float | None):
                self._type, schema = schema, self._describe(schema)
                self.undeclared_keys = bool(undeclared_keys)
            if not isinstance(schema, Mapping | bool):
                raise TypeError(f"it is a {type(schema).__name__}, not an object or a boolean")
            self.source = json.dumps(schema, allow_nan=False, default=_plain_data)
        except RecursionError:
            raise ConstraintError("The schema is past the limit on nesting. Flatten it.") from None
        except (TypeError, ValueError) as error:
            raise ConstraintError(
                f"The schema cannot be read: {error}. Give a mapping, JSON text, a Path or a type."
            ) from None

    def _describe(self, python_type: Any) -> dict[str, Any]:
        import pydantic

        from tokenrail.convert.pydantic_schema import schema_of

        try:
            self._adapter = pydantic.TypeAdapter(python_type)
            return schema_of(self._adapter)
        except (pydantic.PydanticUserError, AttributeError) as error:
            raise TypeError(f"pydantic cannot describe {python_type!r} ({error})") from None

    def _key(self) -> tuple:
        # A batch's state file holds this, so an option at its default must add nothing.
        options = {
            "undeclared_keys": self.undeclared_keys,
            "any_order": self.key_order == "any" or None,
            "strict_order": self.key_order == "strict" or None,
            "excludes": self.excludes or None,
            "of_type": self.is_of_type or None,
        }
        given = [(name, value) for name, value in options.items() if value is not None]
        return self.source, self.whitespace, *given

    def identity(self) -> list[Any]:
        # A type's bound for the past or the future moves with the clock, and is the same type.
        name, source, *options = super().identity()
        return [name, _MOVING_BOUND.sub("", source) if self.is_of_type else source, *options]

    def replace(self, **changes: Any) -> Self:
        # Each request makes one, and `copy.copy` takes several times as long.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self) | changes)
        if "source" in changes:
            twin._has_quotes = None
        return twin

    @property
    def is_of_type(self) -> bool:
        return self._type is not None

    @property
    def has_quotes(self) -> bool:
        if self._has_quotes is None:
            # Most schemas lack the word, and need not be read.
            schemas = subschemas(json.loads(self.source)) if QUOTE_KEYWORD in self.source else []
            self._has_quotes = any(schema.get(QUOTE_KEYWORD) is True for schema in schemas)
        return self._has_quotes

    def for_generation(self) -> Self:
        return self.replace(undeclared_keys=False) if self.undeclared_keys is None else self

    def value_of(self, text: str) -> Any:
        if self._type is None or self.keeps_data:
            return json.loads(text)
        if self._adapter is None:
            self._describe(self._type)
        return self._adapter.validate_json(with_decimals_as_text(text, self.source))

    def enums(self) -> list[type[enum.Enum]]:
        """The Enums in its type, if it is of one."""
        if self._type is None:
            return []
        if self._adapter is None:
            self._describe(self._type)
        parts, seen = [self._adapter.core_schema], set()
        for part in parts:
            if isinstance(part, dict | list | tuple) and id(part) not in seen:
                seen.add(id(part))
                parts += part.values() if isinstance(part, dict) else part
        classes = dict.fromkeys(part for part in parts if isinstance(part, type))
        return [each for each in classes if issubclass(each, enum.Enum)]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_adapter": None}


class Regex(Constraint):
    """A pattern of Python's `re`, which the whole output matches."""

    def __init__(self, pattern: Any) -> None:
        self.flags = getattr(pattern, "flags", 0)
        self.pattern = _require_text(getattr(pattern, "pattern", pattern), "A regex")

    def _key(self) -> tuple:
        return self.pattern, self.flags


def _literal_values(given: Any) -> list[Any] | None:
    """The values of a `Literal`, or of a union of them. None for anything else."""
    origin, parts = typing.get_origin(given), typing.get_args(given)
    if origin is Literal:
        return list(parts)
    if origin is Annotated:
        return _literal_values(parts[0])
    if type(given).__name__ == "TypeAliasType":
        return _literal_values(given.__value__)
    if origin in (typing.Union, types.UnionType):
        found = [[None] if part is type(None) else _literal_values(part) for part in parts]
        return None if None in found else [value for each in found for value in each or ()]
    return None


class Choice(Constraint):
    """One of some strings, or of the values of an Enum or a `Literal`.

    The output's `value` is then the member, or the literal's own value.
    """

    def __init__(self, values: Iterable[str] | type[enum.Enum] | Any) -> None:
        literals = _literal_values(values)
        # A type with arguments, such as `list[str]`, is iterable too.
        is_listed = isinstance(values, Iterable) and not typing.get_origin(values)
        if literals is None and (isinstance(values, str | bytes) or not is_listed):
            raise ConstraintError(
                f"Choice got {values!r}. Give a list of strings, an Enum or a Literal."
            )
        self._meanings = {}
        for value in literals or values:
            text = value.value if isinstance(value, enum.Enum) else value
            is_typed = literals or isinstance(value, enum.Enum)
            self._meanings[str(text) if is_typed else _require_text(text, "A choice")] = value
        self.values = tuple(self._meanings)
        if not self.values:
            raise ConstraintError("Choice got no values. Give at least one.")

    def _key(self) -> tuple:
        return (self.values,)

    def value_of(self, text: str) -> Any:
        return self._meanings[text]


class _WithTokens(Constraint):
    """A constraint that is read from `source`, and may name tokens."""

    source: str
    token_names: TokenNames | None = None

    def for_tokens(self, names: TokenNames) -> Self:
        twin = copy.copy(self)
        twin.token_names = names
        return twin

    def mentions(self, marker: str) -> bool:
        return marker in self.source

    def _key(self) -> tuple:
        return (self.source,) if self.token_names is None else (self.source, self.token_names)


class Grammar(_WithTokens):
    """GBNF with the start rule `root`, or Lark with `start`; as text or a `Path`."""

    def __init__(self, text: str | os.PathLike[str]) -> None:
        if isinstance(text, os.PathLike):
            text = read_text(text, "grammar", ConstraintError)
        self.text = self.source = _require_text(text, "A grammar").removeprefix("\ufeff")

    @classmethod
    def builtin(cls, name: str, *, tables: Mapping[str, Iterable[str]] | None = None) -> Self:
        """`tables` limits "sql" to those tables, each with the names of its columns."""
        folder = next(folder for folder in _GRAMMAR_FOLDERS if folder.is_dir())
        paths = {path.stem: path for path in sorted(folder.iterdir())}
        stem = str(name).removesuffix(".gbnf").removesuffix(".lark")
        if stem not in paths:
            raise ConstraintError(unknown_name("built-in grammar", name, paths))
        if tables is not None and stem != "sql":
            raise ConstraintError(f"The built-in grammar {name!r} has no tables. Only sql does.")
        return cls(paths[stem] if tables is None else sql.for_tables(cls(paths[stem]).text, tables))


class StructuralTag(_WithTokens):
    """Free text with constrained parts, in xgrammar's format: a mapping, JSON text or a `Path`."""

    def __init__(self, spec: Any) -> None:
        if isinstance(spec, os.PathLike):
            spec = read_text(spec, "structural tag", ConstraintError)
        try:
            if isinstance(spec, str | bytes):
                spec = json.loads(spec.removeprefix("\ufeff") if isinstance(spec, str) else spec)
            elif hasattr(spec, "model_dump"):
                spec = spec.model_dump(by_alias=True)
            if not isinstance(spec, Mapping):
                raise TypeError(f"it is a {type(spec).__name__}, not an object")
            self.source = json.dumps(spec, ensure_ascii=False, allow_nan=False, default=_plain_data)
        except (RecursionError, TypeError, ValueError) as error:
            raise ConstraintError(
                f"The structural tag cannot be read: {error}. Give a mapping, JSON text or a Path."
            ) from None

    def mentions(self, marker: str) -> bool:
        pending = [json.loads(self.source)]
        for part in pending:
            if isinstance(part, dict):
                # A schema describes one value, and lays out no reply.
                pending += [value for key, value in part.items() if key not in _SCHEMA_FIELDS]
            elif isinstance(part, list):
                pending += part
        return any(marker in part for part in pending if isinstance(part, str))


# Each kind, by the name that it has in a request or a batch file.
KINDS: dict[str, Callable[[Any], Constraint]] = {
    "json": JsonSchema,
    "regex": Regex,
    "choice": Choice,
    "grammar": Grammar,
    "structural_tag": StructuralTag,
}


def require_no_quotes(constraint: Constraint) -> None:
    """Refuse a constraint that has quotes, where there is no text to quote from."""
    if constraint.has_quotes:
        raise ConstraintError(
            f"A Quote ({QUOTE_KEYWORD}) needs a text to quote from, and there is none here. Use "
            "LLM.extract, chat or generate, or make the field a plain string."
        )


def as_constraint(given: Any) -> Constraint:
    """The constraint that `given` stands for. It may be a bare schema, pydantic class or Enum."""
    if isinstance(given, Constraint):
        return given
    if isinstance(given, enum.EnumType):
        return Choice(given)
    if isinstance(given, str | bytes | list | tuple | int | float | None):
        raise ConstraintError(
            f"constraint is a {type(given).__name__}. Wrap it in Regex, Choice, JsonSchema or "
            "Grammar."
        )
    is_tag = isinstance(given, Mapping) and given.get("type") == "structural_tag"
    return StructuralTag(given) if is_tag else JsonSchema(given)
