"""The `Model` that is loaded in this process."""

import dataclasses
import functools
from typing import Self

from tokenrail.config import EngineConfig
from tokenrail.engine.callers import Caller
from tokenrail.engine.engine import Engine
from tokenrail.engine.request import Request
from tokenrail.engine.submission import Listener, Submission
from tokenrail.errors import ConfigError
from tokenrail.models.base import Abilities, Answer, Model, OnAnswer, OnPiece, Session
from tokenrail.models.local.assembly import assemble
from tokenrail.models.local.queries import Compiled, QueryCompiler
from tokenrail.models.local.rounds import Chain, Round, RoundsQuery
from tokenrail.types.query import Query
from tokenrail.types.sampling import derived_seed


class LocalModel(Model[Compiled]):
    """A model in this process.

    `requests` checks and compiles at the level of tokens, and `engine` takes what that gives.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.tokenizer, self.backend, self.requests, self.engine, tuning = assemble(config)
        self.abilities = Abilities(
            self.engine.max_batch_size,
            self.tokenizer.has_chat_template,
            can_probe=True,
            can_score=True,
            context=self.requests.context,
            tuning=tuning,
            sees=bool(self.requests.vision and self.requests.vision.has_tower),
        )
        self._compiler = QueryCompiler(self.requests)

    @classmethod
    def from_config(cls, config: EngineConfig) -> Self:
        if config.base_url or config.api_key:
            raise ConfigError(
                "base_url and api_key are for a served model. Give base_url with the name that the "
                "server has for its model, or remove both."
            )
        return cls(config)

    def prepare(self, query: Query) -> Compiled:
        return self._compiler.compile(query)

    def open_session(self) -> "LocalSession":
        return LocalSession(self.engine)

    def reset_prefix_cache(self) -> None:
        self.engine.reset_prefix_cache()
        if self.requests.vision:
            self.requests.vision.forget()

    def close(self) -> None:
        self.engine.close()


class LocalSession(Session[Compiled]):
    """One caller's queries with the engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._caller = engine, engine.open_caller()
        self._items: dict[int, _LocalItem] = {}

    def submit(
        self, item: int, queries: list[Compiled], on_answer: OnAnswer, on_piece: OnPiece | None
    ) -> None:
        if item not in self._items:
            self._items[item] = _LocalItem(self._engine, self._caller)
        submit = self._items[item].submit
        plain = {index: each for index, each in enumerate(queries) if isinstance(each, Request)}
        if indices := list(plain):
            Round(submit, list(plain.values()), lambda at, a: on_answer(indices[at], a), on_piece)
        for index, query in enumerate(queries):
            if isinstance(query, RoundsQuery):
                Chain(submit, query, functools.partial(on_answer, index))
            elif isinstance(query, Answer):
                on_answer(index, query)

    def finish(self, item: int) -> None:
        if finished := self._items.pop(item, None):
            finished.close()

    def close(self) -> None:
        self._caller.close()

    def join(self) -> None:
        # The model's owner may go on to train it.
        if self._items and self._engine.has_shared_weights:
            self._engine.wait_for_step()


class _LocalItem:
    """One item's place with the engine, which keeps its prompt cached between its rounds."""

    def __init__(self, engine: Engine, caller: Caller) -> None:
        self._engine, self._item = engine, caller.open_item()
        self.close = self._item.close
        self._seed: int | None = None

    def submit(self, requests: list[Request], listener: Listener, is_streamed: bool) -> Submission:
        # Items start in order, but their later rounds come in any. So only a first round takes its
        # seeds from torch's generator, and `torch.manual_seed` still decides them all.
        if self._seed is not None:
            requests = [_seeded(request, self._seed) for request in requests]
        submission = self._engine.submit(requests, listener, is_streamed, self._item)
        self._seed = derived_seed(submission.samples[0][1], "next round")
        return submission


def _seeded(request: Request, seed: int) -> Request:
    if request.params.seed not in (None, -1):
        return request
    return dataclasses.replace(request, params=request.params.model_copy(update={"seed": seed}))
