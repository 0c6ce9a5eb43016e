"""One request to a model, as plain data: no compiled parser, no callback, nothing of one model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenrail.errors import RequestError
from tokenrail.types.constraints import Constraint
from tokenrail.types.messages import Tool, ToolChoice
from tokenrail.types.sampling import SamplingParams


@dataclass(frozen=True)
class Probe:
    """The goal of writing one string field of the query's schema, and nothing else.

    The output's `text` is the JSON string as far as it was written, and it has `logprobs`. Both
    are empty if the field is a quote and the source has none that it could hold.
    """

    field: str
    # A quote is given up once it is less likely than this.
    least_likely: float
    # The keys that lead from the record's top to the field's object, through any lists. Of a
    # list, the first item is written, or the next if the beginning ends with a comma. A record
    # that is a list has the field "".
    within: tuple[str, ...] = ()


@dataclass(frozen=True)
class Scoring:
    """The goal of finding how likely each label is as the answer, with no token drawn.

    The output's `value` is a list with the log of each label's likelihood.
    """

    labels: tuple[str, ...]
    # Whether a label counts only where the answer ends after it, and then in any usual spelling.
    is_whole_answer: bool = True
    # A label that has at most this fraction of the best one's share may get an estimate.
    tolerance: float = 0.0
    # What the asker will add to each label's score before it takes the shares, if anything.
    log_weights: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance < 1:
            raise RequestError(f"tolerance is {self.tolerance}. Give one from 0 to below 1.")
        weights = self.log_weights
        if len(weights) not in (0, len(self.labels)) or not all(map(math.isfinite, weights)):
            raise RequestError("log_weights must have a finite number for each label, or none.")


@dataclass(frozen=True)
class Marking:
    """The goal of copying the query's source, with a label on each mention in it.

    The output's `value` is a list of `Mark`, or None if the model could not finish the copy.
    """

    labels: tuple[str, ...]
    # Whether each word whose capital shows that it may be a name must be in a mark.
    marks_names: bool = False

    def __post_init__(self) -> None:
        if not self.labels or any(not each or set(each) & set("()[]") for each in self.labels):
            raise RequestError("A marking needs labels, and none may be empty or have a bracket.")


@dataclass(frozen=True)
class Mark:
    """A mention's place in the source and its label, with their chances if the model gives any."""

    start: int
    end: int
    label: str
    # That a mark opens here, that it then has just these words, and that it has this label.
    opening: float | None = None
    extent: float | None = None
    share: float | None = None


@dataclass(frozen=True)
class Query:
    """What a model is asked: a prompt, what the answer must obey, and how it is sampled."""

    # Messages, or a raw prompt: a text, or the token ids that a caller gave.
    prompt: Any
    is_chat: bool = False
    constraint: Constraint | None = None
    sampling: SamplingParams = field(default_factory=SamplingParams)
    tools: Sequence[Tool] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] | None = None
    # The text that quotes come from. By default it is the last user message, or the raw prompt.
    source: str | None = None
    # Whether a task wrote the messages. A model with no chat template then reads them as plain
    # text, one to a line, and the prompt stays cached for the task's next queries.
    is_from_task: bool = False
    # What to do in place of writing a whole answer, and the answer's text up to that place.
    goal: Probe | Scoring | Marking | None = None
    beginning: str = ""
    # A prompt that leaves fewer tokens of the context than this is refused as too long.
    least_room: int = 0
    # Whether the model was trained on such queries, under their masks. What it thinks of the tokens
    # that a mask removes then means nothing, and counts in no confidence.
    is_trained: bool = False
