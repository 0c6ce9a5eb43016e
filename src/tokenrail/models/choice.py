"""Choose the kind of model that some settings ask for."""

from typing import Any

from tokenrail.config import EngineConfig
from tokenrail.errors import ConfigError
from tokenrail.models.base import Model
from tokenrail.registry.plugins import installed


def open_model(config: EngineConfig) -> Model[Any]:
    """Load or reach a model. A name of the form `kind:name` asks for a registered kind."""
    kinds, kind = installed().models, "openai" if config.base_url else "local"
    if isinstance(config.model, str):
        prefix, colon, name = config.model.partition(":")
        # A server's own names may have a colon too, so with `base_url` the name stays whole.
        is_plugin = prefix.lower() not in ("local", "openai")
        if colon and prefix.lower() in kinds.claims and (is_plugin or not config.base_url):
            kind, config = prefix, config.model_copy(update={"model": name})
    model_class = kinds.resolve(kind)
    if not (isinstance(model_class, type) and issubclass(model_class, Model)):
        raise ConfigError(
            f"The kind of model {kind!r} is {model_class!r:.100}. Have its plugin register a "
            "subclass of tokenrail.TextModel."
        )
    return model_class.from_config(config)
