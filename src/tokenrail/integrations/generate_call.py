"""The options of the call of transformers' `generate` that is under way.

`generate` tells a logits processor neither its stop tokens nor its length, and never shows it the
last token. So the options are read from its frame, and the ends are seen by a stopping criterion.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

from tokenrail.checkpoint.checkpoint import as_ids

# The name under which `generate` keeps the criteria that it gives to its decoding loop.
_CRITERIA = "prepared_stopping_criteria"


class GenerateCall(NamedTuple):
    prompts: torch.Tensor
    config: transformers.GenerationConfig
    criteria: transformers.StoppingCriteriaList

    @property
    def max_new_tokens(self) -> int:
        return int(self.config.max_length) - self.prompts.shape[1]

    @property
    def stop_ids(self) -> list[int]:
        given = self.config.eos_token_id
        return as_ids(given.tolist() if hasattr(given, "tolist") else given)

    @property
    def has_beams(self) -> bool:
        return (self.config.num_beams or 1) > 1

    @property
    def distinct_outputs(self) -> int:
        """How many different outputs a prompt must have, for each returned one to be real.

        Beam search makes up a lack with repeats only if it is greedy and its length penalty lifts
        them above the score of an empty place.
        """
        config = self.config
        repeats = not config.do_sample and config.length_penalty > 0 and self.max_new_tokens > 1
        return config.num_return_sequences if self.has_beams and not repeats else 1

    def watch(self, check: Callable[[torch.Tensor, list[bool]], list[bool]]) -> None:
        """After each step, give `check` the rows and which of them stop. Its answer holds."""
        self.criteria[:] = [_Watched(transformers.StoppingCriteriaList(self.criteria), check)]


class _Watched(transformers.StoppingCriteria):
    def __init__(
        self,
        criteria: transformers.StoppingCriteriaList,
        check: Callable[[torch.Tensor, list[bool]], list[bool]],
    ) -> None:
        self._criteria, self._check = criteria, check

    def __call__(self, input_ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        stops = self._criteria(input_ids, scores, **options)
        return stops.new_tensor(self._check(input_ids, stops.tolist()))


def current_call() -> GenerateCall | None:
    """The call of `generate` that led here, if any. An assistant's belongs to the main model's."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        # Reading a frame's locals copies them, so only `generate`'s are read.
        names = frame.f_locals if _CRITERIA in frame.f_code.co_varnames else {}
        if _CRITERIA in names and not names["generation_config"].is_assistant:
            return GenerateCall(names["input_ids"], names["generation_config"], names[_CRITERIA])
    return None
