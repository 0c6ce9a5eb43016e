"""The application, and running it."""

import contextlib
import gc
import socket
import sys

import fastapi
import prometheus_client
import uvicorn

from tokenrail.api.service import Service
from tokenrail.errors import ConfigError
from tokenrail.server.anthropic.routes import anthropic_routes
from tokenrail.server.decisions import decisions_routes
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.errors import handle_errors
from tokenrail.server.extract import extract_routes
from tokenrail.server.guard import Guard
from tokenrail.server.openai_routes import openai_routes
from tokenrail.server.query_route import query_route
from tokenrail.server.responses.routes import responses_routes
from tokenrail.server.settings import ServerSettings
from tokenrail.server.shutdown import DrainingServer, exit_cleanly_after_draining
from tokenrail.server.trl_routes import trl_routes
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.query import Query
from tokenrail.types.sampling import SamplingParams
from tokenrail.view.pages import asset

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src "
    "'self'; img-src data:"
)
# A thread that compiles a grammar holds the interpreter this long each time the engine wants it.
_SWITCH_SECONDS = 0.0005
# The largest image fits, in base64.
_BODY_BYTES_WITH_IMAGES = 32 << 20


def create_app(dispatcher: Dispatcher) -> fastapi.FastAPI:
    # The interactive docs would load scripts from another host.
    app = fastapi.FastAPI(title="tokenrail", docs_url=None, redoc_url=None)
    app.add_middleware(Guard, settings=dispatcher.settings, metrics=dispatcher.metrics)
    handle_errors(app)
    app.include_router(openai_routes(dispatcher))
    app.include_router(responses_routes(dispatcher))
    app.include_router(anthropic_routes(dispatcher))
    app.include_router(extract_routes(dispatcher))
    app.include_router(decisions_routes(dispatcher))
    app.include_router(query_route(dispatcher))
    app.include_router(trl_routes(dispatcher))
    page = asset("server/playground.html")

    @app.get("/", include_in_schema=False)
    async def playground() -> fastapi.Response:
        return fastapi.responses.HTMLResponse(
            page, headers={"Content-Security-Policy": _PAGE_POLICY}
        )

    @app.get("/health")
    @app.get("/health/", include_in_schema=False)
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics", include_in_schema=False)
    async def metrics() -> fastapi.Response:
        report = prometheus_client.generate_latest(dispatcher.metrics.registry)
        return fastapi.Response(report, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


def require_free_port(host: str, port: int) -> None:
    """Refuse a port that is taken, before the model loads, which can take minutes."""
    try:
        socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ).close()
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Change --host or --port."
        ) from None


def serve(service: Service, settings: ServerSettings, host: str, port: int) -> None:
    # The first step compiles the kernels, which no client should wait for.
    warm_up = JsonSchema({"type": "string", "maxLength": 2})
    params = SamplingParams(max_tokens=3, on_length="truncate", logprobs=1)
    list(service.pieces(service.model.prepare(Query([0], constraint=warm_up, sampling=params))))
    sys.setswitchinterval(_SWITCH_SECONDS)
    exit_cleanly_after_draining()
    # A full collection would otherwise walk all of torch and transformers, and stall every stream.
    gc.freeze()
    if service.model.abilities.sees and "max_body_bytes" not in settings.model_fields_set:
        settings = settings.model_copy(update={"max_body_bytes": _BODY_BYTES_WITH_IMAGES})
    dispatcher = Dispatcher(service, settings)
    config = uvicorn.Config(create_app(dispatcher), host=host, port=port)
    with contextlib.closing(service), contextlib.suppress(KeyboardInterrupt):
        DrainingServer(config, has_work=lambda: dispatcher.unfinished > 0).run()
