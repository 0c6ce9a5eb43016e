"""The interface between tasks and models."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, Self, TypeVar

from tokenrail.config import EngineConfig
from tokenrail.errors import TokenrailError
from tokenrail.types.query import Query
from tokenrail.types.results import Piece, Result
from tokenrail.types.tuning import Tuning

# A query that one kind of model has checked, in whatever form suits that kind.
Prepared = TypeVar("Prepared")


@dataclass(frozen=True)
class Abilities:
    """What a model can do. A task asks it nothing else."""

    # How many outputs it works on at once.
    concurrency: int
    has_chat_template: bool = True
    # Whether it takes a query whose goal is a `Probe` or a `Marking`.
    can_probe: bool = False
    # Whether it scores labels exactly. Any other model only estimates, and takes no `beginning`.
    can_score: bool = False
    # How many tokens a prompt and its answer may have together, if that is known.
    context: int | None = None
    # What `tune` has trained it for, if anything.
    tuning: Tuning | None = None
    # Whether it is known to have a vision tower. An image may be sent to any model all the same.
    sees: bool = False


class Answer(NamedTuple):
    """What became of a query. `result` always has all its outputs, each with any `error`."""

    result: Result
    # What is wrong with the query, if only the model's server could tell.
    refusal: TokenrailError | None = None
    # What went wrong in the model or on the way to it, if that spoilt every output.
    failure: BaseException | None = None


# These are called on the model's own threads, and must not wait.
OnAnswer = Callable[[int, Answer], object]
OnPiece = Callable[[Piece], object]


class Session(abc.ABC, Generic[Prepared]):
    """One caller's use of a model. Sessions take turns, however much each has asked."""

    @abc.abstractmethod
    def submit(
        self, item: int, queries: list[Prepared], on_answer: OnAnswer, on_piece: OnPiece | None
    ) -> None:
        """Start some queries about one item, without waiting. After `close` it does nothing.

        `on_answer` hears once of each, with its index. With `on_piece`, the outputs are streamed
        to it first, and each one's last piece has its `output`.
        """

    def finish(self, item: int) -> None:
        """Let go of what was kept for the item's next queries, as there are no more."""

    @abc.abstractmethod
    def close(self) -> None:
        """Cancel all that is under way. It never waits, and any thread may call it."""

    def join(self) -> None:
        """After `close`, wait until the cancelled work no longer uses anything of the caller's."""


class Model(abc.ABC, Generic[Prepared]):
    """Answers queries. Threads may share one."""

    abilities: Abilities

    @classmethod
    @abc.abstractmethod
    def from_config(cls, config: EngineConfig) -> Self:
        """Load or reach the model. A setting that it would not honour raises `ConfigError`."""

    @abc.abstractmethod
    def prepare(self, query: Query) -> Prepared:
        """Check and compile a query, on the calling thread. Bad input raises a `TokenrailError`."""

    @abc.abstractmethod
    def open_session(self) -> Session[Prepared]:
        """Begin one caller's work."""

    def reset_prefix_cache(self) -> None:
        """Forget the cached prompts, if it keeps any."""

    def close(self) -> None:
        """Free the model, and end its threads."""
