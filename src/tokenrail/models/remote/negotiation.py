"""Send a server the most that it takes, and step down when it rejects something."""

import json
import logging
import re
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tokenrail.errors import PromptTooLong, RequestError, TokenrailError, Unsupported
from tokenrail.models.remote.bodies import Body
from tokenrail.models.remote.connection import Connection, Rejected
from tokenrail.models.remote.dialects import Form
from tokenrail.models.remote.judge import Question
from tokenrail.types.sampling import SamplingParams

T = TypeVar("T")
logger = logging.getLogger("tokenrail")

_CONTEXT = re.compile(r"context[ _](?:length|size|window)|max(?:imum)?[ _](?:model|seq)[ _]len")
_CONTEXT_SIZE = re.compile(r"(?:context (?:length|size)|model length|holds)\D{0,12}(\d+)")
_BUDGETS = ("max_tokens", "max_completion_tokens")
# What a message calls the constraint, whatever its field.
_CONSTRAINT_WORDS = ("response_format", "structured_outputs", "json_schema", "schema", "grammar")
# These words are in many messages that are not about them.
_COMMON_WORDS = ("model", "messages", "prompt")
_MOST_REMEMBERED = 1024


class Negotiator:
    """Remembers what a server has rejected, so that each step down costs a request only once."""

    def __init__(self, connection: Connection, model: str) -> None:
        self._connection, self._model = connection, model
        self._lock = threading.Lock()
        self._omitted: set[str] = set()
        # A form may fail for one constraint only, so each is known with its constraint.
        self._rejected: dict[int, None] = {}
        self._reported: set[str] = set()

    def send(
        self,
        question: Question,
        body: Body,
        forms: Callable[[], Iterable[Form]],
        post: Callable[[dict[str, Any], Form], T],
    ) -> T:
        """What `post` gives for the first of `forms` that the server takes."""
        omitted, first = set(self._omitted), None
        # If no form will do and the server does not say why, our own additions are next to go.
        for is_bare in (False, True):
            if is_bare and body.optional <= omitted:
                break
            omitted |= body.optional if is_bare else set()
            failed: list[Form] = []
            for form in forms():
                if form.fields and _key(body, form) in self._rejected:
                    continue
                outcome = self._try(question, body, form, omitted, post)
                if not isinstance(outcome, Rejected):
                    self._remember(body, failed, omitted, first)
                    return outcome
                failed.append(form)
                first = first or outcome
        said = first or "it has rejected the constraint before"
        raise RequestError(f"{self._connection.address.url} rejected the request: {said}.")

    def _try(
        self,
        question: Question,
        body: Body,
        form: Form,
        omitted: set[str],
        post: Callable[[dict[str, Any], Form], T],
    ) -> T | Rejected:
        """Ask in one form, adding to `omitted` each optional field that the server names."""
        has_budget = True
        while True:
            fields = body.json(question, form, omitted)
            fields = {k: v for k, v in fields.items() if has_budget or k not in _BUDGETS}
            try:
                return post(fields, form)
            except Rejected as caught:
                rejected = caught
            culprit = _culprit(rejected, fields)
            if _CONTEXT.search(f"{rejected} {rejected.details.get('code')}".lower()):
                if not (has_budget and fields.keys() & _BUDGETS):
                    raise _too_long(rejected)
                # The prompt may fit with a smaller budget, and the context then is the budget.
                has_budget = False
            elif culprit in body.optional - omitted:
                omitted.add(culprit)
            elif error := self._lasting_error(rejected, body, culprit):
                raise error
            else:
                return rejected

    def _lasting_error(self, rejected: Rejected, body: Body, name: str) -> TokenrailError | None:
        """The error for a rejection that no other form can help."""
        if name in _CONSTRAINT_WORDS:
            return None
        if error := self._connection.setup_error(rejected, self._model, body.path):
            return error
        if name in SamplingParams.model_fields or name in ("top_logprobs", "chat_template_kwargs"):
            return Unsupported(f"The server cannot honour {name}: {rejected}. Change or remove it.")
        return None

    def _remember(
        self, body: Body, failed: list[Form], omitted: set[str], reason: Rejected | None
    ) -> None:
        with self._lock:
            self._omitted = self._omitted | omitted
            self._rejected |= dict.fromkeys(_key(body, form) for form in failed)
            while len(self._rejected) > _MOST_REMEMBERED:
                del self._rejected[next(iter(self._rejected))]
            news = {*omitted, *(form.name for form in failed)} - self._reported
            self._reported |= news
        if news:
            logger.warning(
                "%s rejected %s%s, so tokenrail does without. Every answer is still judged.",
                self._connection.address.url,
                ", ".join(sorted(news)),
                f" ({reason})" if reason else "",
            )


def _key(body: Body, form: Form) -> int:
    """Only a hash is kept, as a form may hold a user's text."""
    return hash((body.path, "tools" in body.fields, json.dumps(form.fields)))


def _culprit(rejected: Rejected, fields: dict[str, Any]) -> str:
    """The field that a rejection names first, or "" if it names none."""
    names = [*(fields.keys() - _COMMON_WORDS), *_CONSTRAINT_WORDS]
    said = f"{rejected.details.get('param') or ''} {rejected}"
    found = re.search(rf"\b({'|'.join(map(re.escape, names))})\b", said, re.IGNORECASE)
    return found[1].lower() if found else ""


def _too_long(rejected: Rejected) -> RequestError:
    if size := _CONTEXT_SIZE.search(str(rejected).lower()):
        count = rejected.details.get("n_prompt_tokens")
        return PromptTooLong(count if type(count) is int else f"over {size[1]}", int(size[1]))
    return RequestError(f"The prompt is too long for the server: {rejected}. Shorten it.")
