"""A schema as its author wrote it: its draft, its references, and where each part stands."""

import collections
import contextvars
import functools
import json
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urldefrag, urljoin

import jsonschema_rs

from tokenrail.convert.keywords import QUOTE_KEYWORD, TYPE_KEYWORD
from tokenrail.convert.subschemas import DATA_KEYWORDS, REFERENCES, Place, subschemas, walk
from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.schema import formats, pydantic_types, routes
from tokenrail.grammar.schema.validator import Keywords, Schema, Validator, pointer_of
from tokenrail.pacing import cached_property, checkpoint

_DRAFT_OF_KEYWORD = {
    **dict.fromkeys(["const", "contains", "propertyNames"], 6),
    **dict.fromkeys(["if", "then", "else"], 7),
    **dict.fromkeys(["dependentRequired", "dependentSchemas", "minContains", "maxContains"], 2019),
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], 2019),
    "prefixItems": 2020,
}
# So few references cannot make as many as `limits.ROUTES`.
_FEW_REFERENCES = 36
# `urljoin` only joins under a scheme that it knows.
_DEFAULT_BASE = "https://schema.invalid/"
# The validator is shared by all texts, so its check of a quote finds the source here.
_current_source: contextvars.ContextVar[Source | None] = contextvars.ContextVar("source")
_Result = TypeVar("_Result")
# Whether a value is valid, with its quotes from that source.
Test = Callable[[Any, Source | None], bool]


def _expand_nullable(schema: dict) -> None:
    """OpenAPI's `nullable`, in plain JSON Schema."""
    if schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "const", "not"}:
        # Pointers into these, and the draft, must stay where they are.
        staying = ("$schema", "$id", "id", "$defs", "definitions", "components", "nullable")
        moved = {key: schema.pop(key) for key in list(schema) if key not in staying}
        schema["anyOf"] = [moved, {"type": "null"}]
        return
    types = schema.get("type", ["null"])
    types = types if isinstance(types, list) else [types]
    if "null" not in types:
        schema["type"] = [*types, "null"]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"].append(None)


def _require_short_references(root: Schema) -> None:
    """Refuse a long chain of references.

    The validator's time grows with the square of its length, with no checkpoint.
    """
    path, seen = [iter([root])], set()
    while path:
        limits.require(len(path), "references that follow one another", limits.REFERENCE_DEPTH)
        checkpoint()
        if (part := next(path[-1], None)) is None:
            path.pop()
        elif id(part) not in seen:
            seen.add(id(part))
            references = [each.get("$ref") for each, _, is_schema in walk(part) if is_schema]
            checkpoint(len(references) // 8)
            path.append(filter(None, (_at_pointer(root, reference) for reference in references)))


def _at_pointer(part: Any, reference: Any) -> Any:
    """The part that a reference's JSON pointer leads to, or None if it leads nowhere."""
    try:
        for step in reference.partition("#")[2].split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            part = part[int(key) if isinstance(part, list) else key]
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return part


def _misquoted(is_quote: Any, value: Any) -> str | None:
    source = _current_source.get()
    if source and is_quote is True and isinstance(value, str) and not source.has(value):
        return f"{value!r} does not stand in the source, as whole words"
    return None


def _validated(validate: Callable[[Any], _Result], value: Any, source: Source | None) -> _Result:
    earlier = _current_source.set(source)
    try:
        return validate(value)
    finally:
        _current_source.reset(earlier)


class Document:
    """A schema that has been read and checked, with its validator. It holds nothing of a source.

    Where a method takes a `source`, None lets a quote be any string.
    """

    def __init__(self, text: str, is_of_type: bool = False) -> None:
        self.root = json.loads(text)

        def users_of(keyword: str) -> list[dict]:
            # Most schemas lack the word, and need no walk.
            schemas = subschemas(self.root) if f'"{keyword}"' in text else []
            return [schema for schema in schemas if keyword in schema]

        self._has_facts = is_of_type and bool(users_of(TYPE_KEYWORD))
        self._references = sum(text.count(f'"{keyword}"') for keyword in REFERENCES)
        self.has_unevaluated = any(map(users_of, ("unevaluatedItems", "unevaluatedProperties")))
        for schema in users_of("nullable"):
            if schema["nullable"] is True:
                _expand_nullable(schema)
        if self._references > limits.REFERENCE_DEPTH:
            _require_short_references(self.root)
        keywords: Keywords = {}
        for schema in users_of(QUOTE_KEYWORD):
            self._require_boolean(schema, QUOTE_KEYWORD)
            keywords[QUOTE_KEYWORD] = _misquoted
        if self._has_facts:
            keywords[TYPE_KEYWORD] = pydantic_types.problem
        names = formats.added_formats() if '"format"' in text else []
        added = [name for name in names if json.dumps(name) in text]
        used = [schema["format"] for schema in users_of("format")] if added else []
        checks = {name: formats.check_for(name) for name in added if name in used}
        self.validator = Validator(self.root, len(text), keywords, checks)
        self.draft = self.validator.draft
        self._id_keyword = "id" if self.draft == 4 else "$id"
        # Most schemas name only themselves, and then no reference needs to know where it stands.
        ids_of_root = 1 if self._own_id(self.root) else 0
        self._may_nest_resources = text.count(f'"{self._id_keyword}"') > ids_of_root
        self._later_keywords = {
            key for key, since in _DRAFT_OF_KEYWORD.items() if since > self.draft
        }

    def _schemas(self) -> list[dict]:
        return [part for part, _, is_schema in walk(self.root) if is_schema]

    def _require_boolean(self, schema: dict, keyword: str) -> None:
        if not isinstance(schema[keyword], bool):
            raise ConstraintError(
                f"The schema is malformed at {self.pointer(schema)}/{keyword}. Make it true or "
                "false."
            )

    def problem(self, value: Any, source: Source | None) -> str | None:
        """What the validator has against `value`, if anything."""
        if self._passes(self.validator.is_valid, value, source):
            return None
        if self._references and not routes.is_quick_to_explain(self.root, value, self.target):
            return "the value does not satisfy the schema"
        return _validated(self.validator.problem, value, source)

    def _passes(self, test: Callable[[Any], bool], value: Any, source: Source | None) -> bool:
        if self._references > _FEW_REFERENCES and isinstance(value, dict | list):
            if (most := self._routes) > limits.ROUTES:
                # On one level of a value, the validator follows each reference only once.
                most = self._references ** routes.depth_of(value)
            limits.require(most, "routes through references to one value", limits.ROUTES)
        return _validated(test, value, source)

    @cached_property
    def _routes(self) -> int:
        return routes.most_routes(self.root, self.target)

    def is_free_of_quotes(self, schema: Schema) -> bool:
        """Whether `schema` is a part of this document from which no quote can be reached."""
        return isinstance(schema, bool) or (self.has(schema) and id(schema) not in self._quoting)

    @cached_property
    def _quoting(self) -> set[int]:
        """The ids of the parts that hold a quote, or may refer to one."""
        users: dict[int, list[Any]] = collections.defaultdict(list)
        pending = []
        for part, place, is_schema in walk(self.root):
            checkpoint()
            if place:
                users[id(part)].append(place[0])
            if not is_schema:
                continue
            names = [name for name in REFERENCES if isinstance(part.get(name), str)]
            targets = [self.target(part, name) for name in names]
            for target in targets:
                users[id(target)].append(part)
            if part.get(QUOTE_KEYWORD) or not all(map(self.has, targets)):
                pending.append(part)
        found = set()
        while pending:
            if (key := id(pending.pop())) not in found:
                found.add(key)
                pending += users[key]
        return found

    def facts_of(self, atom: dict) -> dict[str, Any] | None:
        """What pydantic asks of the value, beyond the standard's keywords."""
        return atom.get(TYPE_KEYWORD) if self._has_facts else None

    def drop_foreign_keywords(self, schema: dict) -> None:
        """Remove from `schema` each later draft's keyword that is plainly used for something else.

        The others are enforced.
        """
        for key in self._later_keywords.intersection(schema):
            if not jsonschema_rs.meta.is_valid({key: schema[key]}):
                del schema[key]

    @cached_property
    def _places(self) -> dict[int, Place | None]:
        return {id(part): place for part, place, _ in walk(self.root)}

    def _ancestry(self, part: Any) -> list[Place]:
        places = []
        while place := self._places.get(id(part)):
            places.append(place)
            part = place[0]
        checkpoint(len(places) // 8)
        return places

    def has(self, schema: Schema) -> bool:
        """Whether `schema` is a part of the document, and not made up, as for a negation."""
        return id(schema) in self._places

    def pointer(self, schema: Schema) -> str:
        return pointer_of(key for _, key in reversed(self._ancestry(schema)))

    def _own_id(self, schema: Any) -> str:
        name = schema.get(self._id_keyword) if isinstance(schema, dict) else None
        is_ignored = self.draft <= 7 and name and "$ref" in schema
        return name if isinstance(name, str) and not is_ignored else ""

    def _resources(self, schema: dict) -> list[dict]:
        """`schema` and its ancestors that set a base URI, innermost first, and then the root."""
        if not self._may_nest_resources:
            return [self.root]
        chain = [schema, *(parent for parent, _ in self._ancestry(schema))]
        return [part for part in chain[:-1] if self._own_id(part)[:1] not in "#"] + [self.root]

    def _base(self, schema: dict) -> str:
        base = _DEFAULT_BASE
        for resource in reversed(self._resources(schema)):
            checkpoint(2)
            base = urldefrag(urljoin(base, self._own_id(resource))).url or base
        return base

    @cached_property
    def _named(self) -> dict[tuple[str, str], dict]:
        """Schemas by base URI and anchor."""
        named = {}
        for schema in self._schemas():
            schema_id = self._own_id(schema)
            anchors = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
            anchors += [schema_id.partition("#")[2]] if schema_id or schema is self.root else []
            for anchor in anchors:
                if isinstance(anchor, str):
                    named[self._base(schema), anchor] = schema
        return named

    def target(self, schema: dict, keyword: str) -> Schema | None:
        """What a reference leads to, or None where only the validator can tell."""
        address, _, fragment = schema[keyword].partition("#")
        fragment = unquote(fragment)
        if keyword != "$ref" and not self._has_one_target(keyword, fragment):
            return None
        is_pointer = fragment[:1] in "/"
        part: Any = self._resources(schema)[0]
        try:
            if address or not is_pointer:
                base = urljoin(self._base(schema), address) if address else self._base(schema)
                part = self._named[base, "" if is_pointer else fragment]
        except (LookupError, TypeError, ValueError):
            return None
        part = _at_pointer(part, "#" + quote(fragment))
        return part if isinstance(part, dict | bool) else None

    def _has_one_target(self, keyword: str, anchor: str) -> bool:
        mark = (
            ("$dynamicAnchor", anchor) if keyword == "$dynamicRef" else ("$recursiveAnchor", True)
        )
        schemas = self._schemas()
        checkpoint(len(schemas) // 4)
        return sum(schema.get(mark[0]) == mark[1] for schema in schemas) < 2

    def test_for(self, schema: Schema) -> Test:
        """A validator for a part of this document, or for a schema built from such parts."""
        return functools.partial(self._passes, self.validator.test_for(self._by_reference(schema)))

    def _by_reference(self, part: Any) -> Any:
        if isinstance(part, list):
            return [self._by_reference(child) for child in part]
        if not isinstance(part, dict):
            return part
        if id(part) in self._places:
            return self.validator.reference("#" + quote(self.pointer(part)[1:]))
        return {
            key: child if key in DATA_KEYWORDS else self._by_reference(child)
            for key, child in part.items()
        }


class Check:
    """A schema that a value must satisfy once it is whole, because masks cannot enforce it."""

    def __init__(self, document: Document, schema: Schema, origin: Schema, keyword: str) -> None:
        self._document, self._schema = document, schema
        self._origin, self.keyword = origin, keyword

    @property
    def place(self) -> str:
        return f"{self._document.pointer(self._origin)}/{self.keyword}".rstrip("/")

    @cached_property
    def _test(self) -> Test:
        return self._document.test_for(self._schema)

    def passes(self, written: bytes | bytearray, source: Source | None) -> bool:
        checkpoint(1 + len(written) // 256)
        try:
            return self._test(json.loads(written), source)
        except (ValueError, RecursionError, jsonschema_rs.ReferencingError):
            return False
