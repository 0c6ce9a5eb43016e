"""vLLM's requests as constraints, and the grammar object that its scheduler drives."""

import functools
from typing import Any

import numpy as np
import torch
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from tokenrail.bitmask import word_count
from tokenrail.checkpoint.checkpoint import as_ids
from tokenrail.cursor.compiler import CompiledConstraint, compiler_for
from tokenrail.errors import ConstraintError, RequestError
from tokenrail.integrations.hosted import HostedOutput, Reasoning, compile_for_host, stopping_at
from tokenrail.types.constraints import KINDS, JsonSchema


class Host:
    """Compiles requests: in the front end to refuse bad ones, and in the core to make masks."""

    def __init__(self, vllm_config: Any, tokenizer: Any) -> None:
        model = vllm_config.model_config
        if tokenizer is None or getattr(model, "is_diffusion", False):
            raise RequestError(
                "Structured outputs need a tokenizer, and a model that writes in order."
            )
        self._config, self._vocab_size = vllm_config, model.get_vocab_size()
        stop_ids = as_ids(tokenizer.eos_token_id)
        stop_ids += as_ids(model.try_get_generation_config().get("eos_token_id"))
        unwrapped = getattr(tokenizer, "tokenrail_tokenizer", tokenizer)
        self._tokenizer = stopping_at(unwrapped, stop_ids, self._vocab_size)
        # This takes a second, which the first request should not wait for.
        compiler_for(self._tokenizer)
        self._bitmask: tuple[Any, np.ndarray] | None = None

    def _compile(self, given: Any) -> CompiledConstraint:
        if given.whitespace_pattern is not None:
            raise ConstraintError("whitespace_pattern is not supported. Remove it.")
        if given.json is not None or given.json_object:
            is_fixed = self._config.structured_outputs_config.disable_any_whitespace
            whitespace = "spaced" if is_fixed or given.disable_any_whitespace else None
            schema = {"type": "object"} if given.json is None else given.json
            return compile_for_host(JsonSchema(schema, whitespace=whitespace), self._tokenizer)
        for kind, make in KINDS.items():
            if (value := getattr(given, kind)) is not None:
                return compile_for_host(make(value), self._tokenizer)
        raise ConstraintError(f"structured_outputs needs one of: json_object, {', '.join(KINDS)}.")

    def _budget(self, request: Any) -> int:
        embeds = getattr(request, "prompt_embeds", None)
        prompt = len(request.prompt_token_ids or (() if embeds is None else embeds))
        room = self._config.model_config.max_model_len - prompt
        return min(request.sampling_params.max_tokens, room)

    def check(self, request: Any) -> None:
        self._compile(request.sampling_params.structured_outputs).matcher(self._budget(request))

    def grammar_for(self, request: Any, reasoner: Any) -> "Grammar":
        params, drafts = request.sampling_params, self._config.num_speculative_tokens
        output = HostedOutput(
            self._compile(params.structured_outputs),
            self._budget(request),
            (token for token in params.all_stop_token_ids if token < self._vocab_size),
            reasoner and self._reasoning(reasoner, list(request.prompt_token_ids or ())),
            drafts + 1 if drafts else 0,
        )
        return Grammar(output, self)

    def _reasoning(self, reasoner: Any, prompt: list[int]) -> Reasoning:
        closer = getattr(reasoner, "reasoning_end_str", None)
        return Reasoning(
            functools.partial(_ends_with, reasoner, prompt),
            self._tokenizer.encode(closer) if closer else (),
            getattr(reasoner, "implicit_reasoning_end_token_ids", ()),
        )

    def as_array(self, bitmask: torch.Tensor) -> np.ndarray:
        """A cached view of vLLM's one bitmask. A new view takes as long as a quick mask."""
        if self._bitmask is None or self._bitmask[0] is not bitmask:
            self._bitmask = bitmask, bitmask.numpy()
        return self._bitmask[1]

    def allocate_token_bitmask(self, rows: int) -> torch.Tensor:
        return torch.full((rows, word_count(self._vocab_size)), -1, dtype=torch.int32, device="cpu")

    def destroy(self) -> None:
        self._bitmask = None


def _ends_with(reasoner: Any, prompt: list[int], tokens: list[int]) -> bool | None:
    find = getattr(reasoner, "find_reasoning_end", None)
    if find and getattr(reasoner, "reasoning_end_token_ids", True) and (end := find(tokens[-1:])):
        return None if end.offset else end.implicit
    return False if reasoner.is_reasoning_end_streaming(prompt + tokens, tokens[-1:]) else None


class Grammar(StructuredOutputGrammar):
    def __init__(self, output: HostedOutput, host: Host) -> None:
        self._output, self._host = output, host

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        """Take all the tokens or none. Whatever follows a stop token is ignored."""
        for taken, token in enumerate(tokens):
            if not (self._output.has_stopped or self._output.accept(token)):
                self._output.rollback(taken)
                return False
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        self._output.rollback(taken := self._output.accept_all(tokens))
        return tokens[:taken]

    def rollback(self, num_tokens: int) -> None:
        self._output.rollback(num_tokens)

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        self._output.fill(self._host.as_array(bitmask), batch_index)

    def is_terminated(self) -> bool:
        return self._output.has_stopped

    def reset(self) -> None:
        self._output.rollback(len(self._output.tokens))
