"""tokenrail check"""

import sys
from typing import Any

import click

from tokenrail.cli import options
from tokenrail.errors import ConstraintError, RequestError
from tokenrail.files import read_text
from tokenrail.types.constraints import Constraint, JsonSchema

_CONTEXT_CHARACTERS = 60


@click.command()
@click.argument("argument", metavar="[TEXT]", required=False)
@options.constraint_options
@click.option("--text", help="A text to check, if not the argument.")
@click.option("--file", "path", help="A file whose text to check.")
@options.tokenizer_options
def check(argument: str | None, text: str | None, path: str | None, **values: Any) -> None:
    """Say whether a constraint compiles, and whether a text satisfies it (exit 1 if not).

    It loads no weights. With --model it compiles for that model's tokenizer.
    """
    from tokenrail.cursor.backends import grammar_backend_named
    from tokenrail.cursor.compiler import compiler_for
    from tokenrail.grammar.recognizer import recognizer_of
    from tokenrail.tokenizer.bytewise import ByteTokenizer
    from tokenrail.tokenizer.loader import load_configured_tokenizer

    constraint, settings = (
        options.take_constraint(values),
        options.take_settings(values, needs_model=False),
    )
    if constraint is None:
        raise ConstraintError(
            "There is nothing to check. Give --schema, --regex, --choice, --grammar or "
            "--structural-tag."
        )
    has_model = settings.get("model") or settings.get("tokenizer")
    tokenizer = load_configured_tokenizer(settings) if has_model else ByteTokenizer()
    backend = grammar_backend_named(settings.get("grammar_backend"))
    compilable = constraint.for_tokens(tokenizer.token_names) if has_model else constraint
    compiled = compiler_for(tokenizer).compile(recognizer_of(compilable), *backend)
    click.echo(f"The constraint compiles.\nGrammar back end: {compiled.grammar_backend}")
    click.echo(f"Checked at run time: {', '.join(compiled.run_time_checks) or 'nothing'}")
    for place, reason in compiled.recognizer.never_written().items():
        click.echo(f"Never written: {place}. {reason}")
    if constraint.has_quotes:
        click.echo("Not checked: whether each quote stands in its source, as there is none here.")
    texts = [each for each in (argument, text) if each is not None]
    for each in texts + ([read_text(path, "text", RequestError)] if path else []):
        if compiled.recognizer.token_names:
            fault = _fault_of_tokens(compiled.matcher(), tokenizer, each)
        elif compiled.recognizer.has_tokens:
            raise ConstraintError("The constraint names tokens. Give --model to check a text.")
        else:
            fault = _fault(constraint, each)
        click.echo(fault or "The text is valid.")
        if fault:
            sys.exit(1)


def _fault_of_tokens(matcher: Any, tokenizer: Any, text: str) -> str | None:
    ids = tokenizer.encode(text)
    for count, token in enumerate(ids):
        if not matcher.accept(token):
            before = tokenizer.decode(ids[:count])[-_CONTEXT_CHARACTERS:]
            return f"The text is not valid: {tokenizer.decode([token])!r} cannot follow {before!r}."
    has_ended = (ids[-1:] and ids[-1] in tokenizer.stop_ids) or any(
        map(matcher.accept, tokenizer.stop_ids)
    )
    return None if has_ended else "The text is not valid: it ends too early."


def _fault_of_type(constraint: JsonSchema, text: str) -> str | None:
    try:
        constraint.value_of(text)
    except ValueError as error:
        return f"The text is not valid: {error}"
    return None


def _fault(constraint: Constraint, text: str) -> str | None:
    from tokenrail.grammar.recognizer import recognizer_of

    skipped, problem = 0, None
    if isinstance(constraint, JsonSchema):
        # Layout and the order of keys bind what the model writes, and not what is valid.
        constraint = constraint.replace(whitespace="flexible", key_order="any")
        skipped, problem = len(text) - len(text.lstrip()), recognizer_of(constraint).problem(text)
        # The validator reads the schema as the standard does, and knows of no closed object.
        if constraint.is_of_type:
            return _fault_of_type(constraint, text)
        if problem is None and constraint.undeclared_keys is not False:
            return None
    is_json = isinstance(constraint, JsonSchema)
    fault = recognizer_of(constraint).first_fault(text.strip() if is_json else text)
    index, reason = (fault[0] + skipped, fault[1]) if fault else (len(text), problem)
    if reason is None:
        return None
    start = text.rfind("\n", 0, index) + 1
    before = text[max(start, index - _CONTEXT_CHARACTERS) : index]
    line = before + text[index : index + _CONTEXT_CHARACTERS].partition("\n")[0]
    shown = "".join(character if character.isprintable() else "·" for character in line)
    place = (
        f"line {text.count(chr(10), 0, index) + 1}, column {index - start + 1} (position {index})"
    )
    also = f"\nThe validator says: {problem}." if problem not in (None, reason) else ""
    return f"The text is not valid at {place}: {reason}.\n  {shown}\n  {' ' * len(before)}^{also}"
