"""A model behind a server: find out which kind of server it is, and speak to it accordingly."""

import dataclasses
import logging
from typing import Any, Literal, Self

from pydantic import Field

from tokenrail.config import EngineConfig
from tokenrail.errors import ConfigError, ModelUnavailable, unknown_name
from tokenrail.models.base import Model, Session
from tokenrail.models.remote import wire
from tokenrail.models.remote.address import Address
from tokenrail.models.remote.compatible import CompatibleModel
from tokenrail.models.remote.connection import Connection, Rejected, Unreachable
from tokenrail.models.remote.dialects import DIALECTS, Dialect
from tokenrail.models.remote.judge import Question
from tokenrail.models.remote.own_server import OwnServerModel
from tokenrail.models.remote.threaded import ThreadedModel, refuse_other_settings
from tokenrail.types.query import Query
from tokenrail.types.validation import Settings

logger = logging.getLogger("tokenrail")

_SETTINGS = frozenset(["base_url", "api_key", "model_kwargs"])
# These servers list every model that they have.
_COMPLETE_LISTS = ("tokenrail", "vllm")


class ServedOptions(Settings):
    """The `model_kwargs` of a served model."""

    noun = "option in a served model's model_kwargs"

    # How many seconds the server may be silent.
    timeout: float = Field(default=300, gt=0)
    # How often a request is sent again after a 429, a 5xx, a time-out or a junk body.
    max_retries: int = Field(default=5, ge=0)
    # How often an answer is asked for, at most, while it breaks its constraint.
    attempts: int = Field(default=3, ge=1)
    # For a server that does not say what it is, as behind a proxy.
    server: Literal["openai", "vllm", "llamacpp"] | None = None


class ServedModel(Model[Question]):
    """It hands every query to the model that suits its server."""

    def __init__(self, connection: Connection, model: ThreadedModel) -> None:
        self._connection, self._model, self.abilities = connection, model, model.abilities

    @classmethod
    def from_config(cls, config: EngineConfig) -> Self:
        refuse_other_settings(config, _SETTINGS, "a served model, whose server decides that")
        if not isinstance(config.model, str) or not config.model:
            raise ConfigError(
                "A served model goes by the name that its server has for it. Give that."
            )
        options = ServedOptions(**config.model_kwargs)
        key = config.api_key.get_secret_value() if config.api_key else None
        connection = Connection(Address(config.base_url, key), options.timeout, options.max_retries)
        try:
            return cls(connection, _model_for(config, options, connection))
        except BaseException:
            connection.close()
            raise

    def prepare(self, query: Query) -> Question:
        return self._model.prepare(query)

    def open_session(self) -> Session[Question]:
        return self._model.open_session()

    def close(self) -> None:
        self._connection.close()


def _model_for(
    config: EngineConfig, options: ServedOptions, connection: Connection
) -> ThreadedModel:
    card = _card_of(config.model, connection)
    ours = card.get(wire.CARD_KEY)
    if isinstance(ours, dict) and ours.get("format") == wire.FORMAT and not options.server:
        if "attempts" in options.model_fields_set and options.attempts > 1:
            raise ConfigError(
                "attempts is of no use to tokenrail's own server, which answers once, as a model "
                "in this process does. Remove it."
            )
        return OwnServerModel(config, connection, ours)
    dialect = DIALECTS.get(options.server or str(card.get("owned_by")), Dialect)
    model = CompatibleModel(config, connection, dialect(), options.attempts)
    model.abilities = dataclasses.replace(model.abilities, context=_context_in(card))
    return model


def _context_in(card: dict[str, Any]) -> int | None:
    """The model's context, as vLLM or llama.cpp gives it."""
    meta = card["meta"] if isinstance(card.get("meta"), dict) else {}
    sizes = card.get("max_model_len"), meta.get("n_ctx"), meta.get("n_ctx_train")
    return next((size for size in sizes if type(size) is int and size > 0), None)


def _card_of(name: str, connection: Connection) -> dict[str, Any]:
    """What the server says of the model. A wrong key, address or name raises `ConfigError`."""
    cards, url = _listed_models(name, connection), connection.address.url
    for card in cards:
        aliases = card.get("aliases")
        if card["id"] == name or (isinstance(aliases, list) and name in aliases):
            return card
    if not cards:
        return {}
    if len(cards) == 1 and cards[0].get("owned_by") == "llamacpp":
        logger.warning("%s has one model, %r, which answers to any name.", url, cards[0]["id"])
        return cards[0]
    if cards[0].get("owned_by") in _COMPLETE_LISTS:
        raise ConfigError(f"{url}: {unknown_name('model', name, [card['id'] for card in cards])}")
    # An API may take names that it does not list.
    return {}


def _listed_models(name: str, connection: Connection) -> list[dict[str, Any]]:
    """There are none if the server keeps no list, which many APIs do not."""
    try:
        listing = connection.list_models()
    except Unreachable as error:
        raise ConfigError(f"{error} Start the server, or correct base_url.") from None
    except ModelUnavailable as error:
        logger.warning("%s Its kind is unknown, so it gets plain OpenAI requests.", error)
        return []
    except Rejected as rejected:
        # A key may be allowed to ask a model and not to list them, which gives 403.
        if rejected.status in (400, 401) and (wrong := connection.setup_error(rejected, name, "")):
            raise wrong from None
        return []
    cards = listing.get("data") if isinstance(listing, dict) else listing
    cards = cards if isinstance(cards, list) else []
    return [card for card in cards if isinstance(card, dict) and isinstance(card.get("id"), str)]
