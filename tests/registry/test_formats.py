"""JSON Schema formats from plugins."""

import json
from typing import Annotated

import jsonschema_rs
import pydantic
import pytest

from tests.support import GRAMMAR_BACKENDS, walks
from tokenrail import ConstraintError, JsonSchema
from tokenrail.grammar.backends.export import ExportedGrammar
from tokenrail.grammar.recognizer import recognizer_of
from tokenrail.grammar.schema.formats import format_named
from tokenrail.grammar.verdict import problem_with
from tokenrail.registry.plugins import installed

COLOUR = {"type": "string", "format": "hex-colour"}


def registering(arguments):
    return f"import re\n@hookimpl\ndef register_formats(register): register({arguments})"


@pytest.mark.parametrize("backend", GRAMMAR_BACKENDS)
def test_the_masks_enforce_a_format(example_plugins, backend):
    assert walks(COLOUR, '"#0af"', backend=backend) and walks(COLOUR, '"#00aaff"', backend=backend)
    assert not walks(COLOUR, '"#00aa"', backend=backend)


def test_other_back_ends_are_told_of_it(example_plugins):
    exported = ExportedGrammar(recognizer_of(JsonSchema(COLOUR)).symbol)
    assert "[0-9a-f]" in exported.gbnf() and not exported.is_loose


def test_the_validator_enforces_it(example_plugins):
    typed = Annotated[str, pydantic.Field(json_schema_extra={"format": "hex-colour"})]
    old = COLOUR | {"$schema": "http://json-schema.org/draft-04/schema#"}
    for schema in map(JsonSchema, (COLOUR, typed, old)):
        assert problem_with(schema, '"#0af"') is None
        assert all("hex-colour" in problem_with(schema, json.dumps(t)) for t in ("red", "#0af\n"))
    negated = {"type": "string", "not": {"format": "hex-colour"}}
    assert walks(negated, '"red"') and not walks(negated, '"#0af"')


def test_a_compiled_pattern_keeps_its_flags(add_plugin):
    add_plugin("loud", registering("'yes', re.compile('yes', re.I)"))
    assert walks({"format": "yes"}, '"YeS"') and not walks({"format": "yes"}, '"no"')
    assert walks({"format": "Yes"}, '"no"')


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("twice", r"r'(a)\1'", "'twice' of faulty cannot be used. .* backreference"),
        ("open", "'('", "'open' of faulty cannot be used. .* malformed"),
        ("call", "str.isdigit", "must be a regex"),
        ("uuid", "'a'", "claimed by faulty and by tokenrail"),
    ],
)
def test_a_faulty_format_fails_only_the_schemas_that_use_it(name, target, message, add_plugin):
    add_plugin("faulty", registering(f"{name!r}, {target}"))
    with pytest.raises(ConstraintError, match=message):
        recognizer_of(JsonSchema({"properties": {"faulty": {"format": name}}}))
    assert walks({"title": name, "format": "date"}, '"2024-02-29"')


def test_the_standards_formats_come_through_the_hook():
    names = jsonschema_rs.known_formats(jsonschema_rs.Draft202012)
    assert set(installed().formats.claims) == set(names) and all(map(format_named, names))
