"""The `tokenrail` command. Each command imports what is heavy only when it runs."""

import os
import sys
from typing import Any

import click

from tokenrail.cli import batch, bench, check, generate, learn, plugins, serve
from tokenrail.cli.streams import write_any_character
from tokenrail.errors import TokenrailError


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        write_any_character()
        # On Windows click would expand `*`, `~` and `$NAME` in a regex or a prompt, as in a path.
        return super().main(*args, **{"windows_expand_args": False, **kwargs})

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TokenrailError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2)


def _hyphenated(name: str) -> str:
    return name.replace("_", "-")


@click.group(
    cls=_Commands,
    context_settings={"token_normalize_func": _hyphenated, "help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="tokenrail")
def main() -> None:
    """Make a language model's output obey a regex, a JSON Schema, a list of choices or a
    grammar."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


for _command in (
    generate.generate,
    check.check,
    batch.batch,
    learn.evaluate,
    learn.tune,
    serve.serve,
    bench.bench,
    plugins.plugins,
):
    main.add_command(_command)
