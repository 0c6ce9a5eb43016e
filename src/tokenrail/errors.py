"""The errors that tokenrail raises for bad input. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable


class TokenrailError(Exception):
    """The root of every error that tokenrail raises on purpose."""


class ConfigError(TokenrailError):
    """A model or an engine setting cannot be used."""


class ConstraintError(TokenrailError):
    """A constraint is malformed, or cannot be enforced."""


class TokenizerError(TokenrailError):
    """A tokenizer or its chat template cannot be loaded or used."""


class RequestError(TokenrailError):
    """A prompt or a sampling option cannot be used."""


class HubError(ConfigError, TokenizerError):
    """A file cannot be fetched from the hub, whether for a model or for its tokenizer."""


class MustReason(RequestError):
    """The chat template has the model reason first, so its answer cannot be begun for it."""


class Unsupported(RequestError):
    """A model cannot honour an option. The next query would fail too, so it stops a batch."""


class ModelUnavailable(TokenrailError):
    """A served model gave no answer, even after waiting and asking again."""


class Unsuited(Exception):
    """A runner cannot serve a model. The message is a clause that says why."""


def describe(error: BaseException) -> str:
    """An exception that was not foreseen, on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())


def reason_of(error: BaseException) -> str:
    """Why an item failed: tokenrail's own message, or else the exception's description."""
    return str(error) if isinstance(error, TokenrailError) else describe(error)


class PromptTooLong(RequestError):
    """A prompt leaves no room in the context."""

    def __init__(self, count: object, context: int) -> None:
        super().__init__(count, context)
        self.count, self.context = count, context

    def __str__(self) -> str:
        return (
            f"The prompt has {self.count} tokens, and the context (max_seq_len) holds "
            f"{self.context} with the output. Shorten the prompt."
        )


def unknown_name(what: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the closest one suggested."""
    choices = list(known)
    closest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f" Did you mean {closest[0]!r}?" if closest else ""
    return f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(choices)}."
