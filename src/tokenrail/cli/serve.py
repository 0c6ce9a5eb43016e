"""tokenrail serve"""

from typing import Any

import click

from tokenrail.cli import options
from tokenrail.errors import ConfigError


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option("--served-model-name", help="The name that clients ask for. By default the model's.")
@click.option(
    "--api-key", envvar="TOKENRAIL_API_KEY", show_envvar=True, help="Require this bearer token."
)
@click.option("--logprobs-mode", type=click.Choice(["raw", "constrained"]))
@click.option(
    "--allow-chat-template", is_flag=True, help="Let a request bring its own chat template."
)
@click.option("--max-body-bytes", type=int)
@click.option("--max-n", type=int)
@click.option("--max-prompts", type=int, help="In one request.")
@click.option("--max-queue", type=int, help="The samples that may wait for the batch.")
@click.option("--max-stored-bytes", type=int, help="Of the responses that later requests refer to.")
@click.option("--stored-seconds", type=float, help="How long such a response is kept.")
@options.tokenizer_options
@options.engine_options
def serve(host: str, port: int, **values: Any) -> None:
    """Serve the OpenAI API, TRL's routes and the playground."""
    settings = options.take_settings(values)
    try:
        from tokenrail.server import app
        from tokenrail.server.settings import ServerSettings
    except ImportError as error:
        raise ConfigError(
            f"The server needs {error.name}. Install the extra with: pip install '.[server]'"
        ) from None
    given = {name: value for name, value in values.items() if value is not None}
    server_settings = ServerSettings(**{"served_model_name": str(settings["model"]), **given})
    app.require_free_port(host, port)
    app.serve(options.load_announced(settings, "tokenrail serve"), server_settings, host, port)
