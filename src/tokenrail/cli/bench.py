"""tokenrail bench throughput, and tokenrail bench latency"""

import json
from pathlib import Path
from typing import Any

import click

from tokenrail.cli import options
from tokenrail.errors import ConfigError


@click.group()
def bench() -> None:
    """Measure throughput or latency on a dataset."""


def _add_command(name: str, summary: str, default_concurrency: int) -> None:
    @bench.command(name, help=summary)
    @click.option("--dataset", type=Path, required=True, help="JSON Lines in TensorRT-LLM's form.")
    @click.option(
        "--num-requests", type=click.IntRange(0), default=0, help="0, the default, is all."
    )
    @click.option(
        "--concurrency",
        type=click.IntRange(-1),
        default=default_concurrency,
        show_default=True,
        help="The requests in flight; -1 is all.",
    )
    @click.option(
        "--warmup",
        type=click.IntRange(0),
        default=2,
        show_default=True,
        help="Requests to run first, untimed.",
    )
    @click.option("--report-json", type=Path, help="Also write the report to this file.")
    @options.tokenizer_options
    @options.engine_options
    def command(
        dataset: Path,
        num_requests: int,
        concurrency: int,
        warmup: int,
        report_json: Path | None,
        **values: Any,
    ) -> None:
        from tokenrail.bench.dataset import build_requests, read_lines
        from tokenrail.bench.measure import measure

        settings, lines = options.take_settings(values), read_lines(dataset, num_requests)
        # The service closes the model when it goes.
        service = options.load_announced(settings, "tokenrail bench")
        model = service.local_model("tokenrail bench")
        requests = build_requests(lines, model.requests)
        concurrency = concurrency if concurrency > 0 else len(requests)
        if warmup:
            measure(model.engine, requests[:warmup], concurrency)
        report = {"model": str(settings["model"]), "backend": model.backend.value}
        report |= measure(model.engine, requests, concurrency)
        for key, value in report.items():
            click.echo(f"{key.replace('_', ' '):<28}{_readable(value)}")
        try:
            if report_json:
                report_json.write_text(json.dumps(report, indent=2) + "\n")
        except OSError as error:
            raise ConfigError(
                f"Cannot write {report_json}: {error.strerror}. Change --report-json."
            ) from None


def _readable(value: Any) -> str:
    if isinstance(value, dict):
        return "  ".join(f"{name} {_readable(figure)}" for name, figure in value.items())
    return f"{value:,.2f}" if isinstance(value, float) else str(value)


_add_command(
    "throughput", "Send all requests at once, and report tokens and valid outputs per second.", -1
)
_add_command(
    "latency", "Send one request at a time, and report the times to and between tokens.", 1
)
