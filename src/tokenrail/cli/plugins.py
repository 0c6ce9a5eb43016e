"""tokenrail plugins"""

import sys
from typing import Any

import click

from tokenrail.chat.family import Family
from tokenrail.cli import options
from tokenrail.errors import TokenizerError
from tokenrail.types.tools import ToolCall


@click.command()
@click.option(
    "--check", "alias", help="Run the tokenizer contract on this alias or class, with --model."
)
@options.tokenizer_options
def plugins(alias: str | None, **values: Any) -> None:
    """List what each plugin has registered and any that failed, or check a tokenizer."""
    from tokenrail.registry.plugins import installed

    if alias or values["model"] or values["config"]:
        return _check(
            options.take_settings(values) | ({"custom_tokenizer": alias} if alias else {})
        )
    found = installed()
    for title, aliases in (
        ("Tokenizers", found.tokenizers),
        ("Grammar back ends", found.grammar_backends),
        ("Models", found.models),
        ("Readers", found.readers),
        ("Formats", found.formats),
    ):
        click.echo(f"{title}:")
        for name, claims in sorted(aliases.claims.items()):
            clash = " (claimed more than once, so it cannot be used)" if len(claims) > 1 else ""
            click.echo(f"  {name:<22} {', '.join(claim.package for claim in claims)}{clash}")
    if found.failures:
        click.echo("\n  ".join(["Failures:", *found.failures]))


def _check(settings: dict[str, Any]) -> None:
    from tokenrail.testing import check_tokenizer
    from tokenrail.tokenizer.loader import load_configured_tokenizer

    tokenizer = load_configured_tokenizer(settings)
    try:
        check_tokenizer(tokenizer)
    except TokenizerError as error:
        click.echo(str(error))
        sys.exit(1)
    click.echo(
        f"{tokenizer} passes the tokenizer contract: {len(tokenizer):,} tokens, stop ids "
        f"{tokenizer.stop_ids}."
    )
    click.echo("\n".join(_described(tokenizer.family)))


def _described(family: Family) -> list[str]:
    layout, syntax = family.format, family.syntax
    reasoning = (
        f"{layout.think_open!r} ... {layout.think_close!r}" if layout.think_close else "none"
    )
    lines = [f"Reasoning: {reasoning}"]
    lines += [f"An answer begins with: {layout.before_answer!r}"] if layout.before_answer else []
    if syntax is None:
        return [*lines, "Tool calls: the syntax is unknown, so requests with tools are refused"]
    calls = [ToolCall(name, {"text": "a", "count": 1}) for name in ("first", "second")]
    lines.append(f"Tool calls: {syntax.render(calls if syntax.is_parallel else calls[:1])!r}")
    where = "by the chat template" if family.shows_tools else "in the system prompt, by tokenrail"
    return [*lines, f"Tools are described {where}"]
