"""The grammar back end, and the grammar object that SGLang's scheduler drives."""

import json
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.constrained.base_grammar_backend import (
    BaseGrammarBackend,
    BaseGrammarObject,
    GrammarStats,
    InvalidGrammarObject,
)

from tokenrail import kernels
from tokenrail.bitmask import allow, forbid, word_count
from tokenrail.checkpoint.checkpoint import as_ids
from tokenrail.cursor.compiler import CompiledConstraint, compiler_for
from tokenrail.errors import ConfigError, RequestError, TokenrailError
from tokenrail.integrations.hosted import HostedOutput, compile_for_host, stopping_at
from tokenrail.types.constraints import Constraint, Grammar, JsonSchema, Regex, StructuralTag

# How many tokens a draft may have, for the masks to hold exactly after it is rolled back.
_MOST_DRAFTS = 16


def _resolved(server_args: Any) -> Callable[[str], Any]:
    """A function that gives a setting as SGLang has resolved it.

    `server_args` is as the user gave it. What became of an "auto" is in a context.
    """

    def setting(name: str) -> Any:
        try:
            from sglang.srt.runtime_context import get_serving, get_spec

            return getattr(get_spec() if name.startswith("speculative") else get_serving(), name)
        except Exception:
            # Outside a scheduler there is no such context.
            return getattr(server_args, name, None)

    return setting


def create(server_args: Any, tokenizer: Any, vocab_size: int, stop_ids: Any) -> Any:
    setting = _resolved(server_args)
    if setting("constrained_json_whitespace_pattern"):
        raise ConfigError("tokenrail has no --constrained-json-whitespace-pattern. Leave it out.")
    backend = Backend(setting, tokenizer, vocab_size, stop_ids)
    if not setting("reasoning_parser"):
        return backend
    # SGLang does this for its own back ends, and not for a registered one.
    from sglang.srt.constrained.reasoner_grammar_backend import ReasonerGrammarBackend
    from sglang.srt.parser.reasoning_parser import ReasoningParser

    parser = ReasoningParser(
        model_type=setting("reasoning_parser"), stream_reasoning=False, tokenizer=tokenizer
    )
    is_strict = bool(setting("enable_strict_thinking"))
    return ReasonerGrammarBackend(backend, parser, tokenizer, enable_strict_thinking=is_strict)


def _is_prefill_server(scheduler: Any) -> bool:
    return bool(scheduler.disaggregation_mode.value == "prefill")


def keep_budget(request: Any, scheduler: Any) -> None:
    """On a prefill server, note the budget that the decode server will give a request.

    The first token is drawn here, and must be one from which the output can close over there.
    """
    if _is_prefill_server(scheduler):
        budget = scheduler.max_req_len - len(request.origin_input_ids)
        if (asked := request.sampling_params.max_new_tokens) is not None:
            budget = min(budget, asked)
        if (limit := scheduler.max_new_tokens_limit or 0) > 0:
            budget = min(budget, limit)
        request.tokenrail_budget = budget


def give_budget(request: Any, scheduler: Any) -> None:
    """Tell a request's grammar its budget and stop tokens, if the grammar is ready."""
    outer, params = request.grammar, request.sampling_params
    if not isinstance(grammar := getattr(outer, "grammar", outer), GrammarObject):
        return
    grammar.other_stops = params.stop_token_ids or ()
    budget = params.max_new_tokens
    if _is_prefill_server(scheduler):
        budget = getattr(request, "tokenrail_budget", None)
    if budget is None:
        return
    try:
        grammar.compiled.matcher(budget)
    except RequestError as error:
        return request.set_finish_with_abort(str(error))

    def room() -> int:
        # SGLang's wrapper counts -1 tokens of reasoning until the model has begun any.
        has_reasoned = grammar is not outer and getattr(outer, "tokens_in_think", 0) >= 0
        if not has_reasoned or getattr(outer, "reasoning_in_grammar", False):
            return int(budget)
        # The answer starts after the reasoning, whose last tokens may still be in a draft.
        return int(budget - len(request.output_ids) - grammar.most_drafts - 1)

    grammar.room = room


class _Masks:
    """The operations on a batch's masks, which SGLang asks of a back end and of any grammar."""

    @staticmethod
    def allocate_vocab_mask(vocab_size: int, batch_size: int, device: Any) -> torch.Tensor:
        shape, is_pinned = (batch_size, word_count(vocab_size)), torch.cuda.is_available()
        return torch.full(shape, -1, dtype=torch.int32, device="cpu", pin_memory=is_pinned)

    @staticmethod
    def reset_vocab_mask(vocab_mask: torch.Tensor) -> None:
        vocab_mask.fill_(-1)

    @staticmethod
    def move_vocab_mask(vocab_mask: torch.Tensor, device: Any) -> torch.Tensor:
        return vocab_mask.to(device, non_blocking=True)

    @staticmethod
    def apply_vocab_mask(logits: torch.Tensor, vocab_mask: torch.Tensor) -> None:
        kernels.apply_bitmask(logits, vocab_mask)


class GrammarObject(_Masks, BaseGrammarObject):
    def __init__(self, compiled: CompiledConstraint, most_drafts: int, stats: Any) -> None:
        super().__init__()
        self.compiled, self.most_drafts, self.grammar_stats = compiled, most_drafts, stats
        # The request's tokens that are left when the answer starts, and its own stop tokens.
        self.room: Callable[[], int | None] = lambda: None
        self.other_stops: Any = ()
        self._started: HostedOutput | None = None

    @property
    def _output(self) -> HostedOutput:
        if self._started is None:
            stops = [*self.compiled.vocabulary.stop_ids, *self.other_stops]
            try:
                self._started = HostedOutput(
                    self.compiled, self.room(), stops, None, self.most_drafts
                )
            except RequestError:
                # The reasoning has left little. If any answer still fits, the shortest does.
                least = self.compiled.fewest_tokens() or None
                self._started = HostedOutput(self.compiled, least, stops, None, self.most_drafts)
        return self._started

    def _renew_budget(self) -> None:
        """Count the room again if the answer has not begun.

        SGLang asks for its first mask early where reasoning is optional, or a draft has ended it.
        `accept_token` does not count again, as it must take what the last mask allowed.
        """
        if self._started and not self._started.tokens:
            self._started = None

    def accept_token(self, token: int) -> None:
        if not self.is_terminated():
            if not self._output.accept(int(token)):
                raise ValueError(f"The constraint does not allow token {token} here.")
            self.current_token = token

    def try_accept_tokens(self, tokens: list[int]) -> bool:
        self._renew_budget()
        if (taken := self._output.accept_all(tokens)) < len(tokens):
            self.rollback(taken)
            return False
        self.current_token = tokens[-1] if tokens else self.current_token
        return True

    def rollback(self, k: int) -> None:
        self._output.rollback(k)

    def is_terminated(self) -> bool:
        return self._started is not None and self._started.has_stopped

    def fill_vocab_mask(self, vocab_mask: torch.Tensor, idx: int) -> None:
        self._renew_budget()
        self._output.fill(vocab_mask.numpy(), idx)

    def copy(self) -> "GrammarObject":
        """A new grammar at its start and for no request, as SGLang's cache wants it."""
        stats = GrammarStats(is_cache_hit=True, dispatch_type=self.grammar_stats.dispatch_type)
        return GrammarObject(self.compiled, self.most_drafts, stats)


class Backend(_Masks, BaseGrammarBackend):
    is_support_token_filter = True

    def __init__(
        self, setting: Callable[[str], Any], tokenizer: Any, vocab_size: int, stop_ids: Any
    ) -> None:
        super().__init__()
        stops = [*(stop_ids or ()), *as_ids(tokenizer.eos_token_id)]
        self._tokenizer = stopping_at(tokenizer, stops, vocab_size)
        compiler_for(self._tokenizer)
        is_fixed = setting("constrained_json_disable_any_whitespace")
        self._whitespace = "spaced" if is_fixed else None
        self._most_drafts = _MOST_DRAFTS if setting("speculative_algorithm") else 0

    def _dispatch(self, kind: str, make: Callable[[], Constraint]) -> Any:
        try:
            compiled = compile_for_host(make(), self._tokenizer)
        except (TokenrailError, ValueError) as error:
            return InvalidGrammarObject(str(error))
        return GrammarObject(compiled, self._most_drafts, GrammarStats(dispatch_type=kind))

    def dispatch_json(self, key_string: str) -> Any:
        schema = "{}" if key_string == "$$ANY$$" else key_string
        return self._dispatch("json", lambda: JsonSchema(schema, whitespace=self._whitespace))

    def dispatch_regex(self, key_string: str) -> Any:
        return self._dispatch("regex", lambda: Regex(key_string))

    def dispatch_ebnf(self, key_string: str) -> Any:
        return self._dispatch("ebnf", lambda: Grammar(key_string))

    def dispatch_structural_tag(self, key_string: str) -> Any:
        return self._dispatch(
            "structural_tag",
            lambda: StructuralTag(json.loads(key_string, object_hook=_with_schema)),
        )

    def reserve_framing_tokens(self, token_ids: Any) -> None:
        raise ConfigError(
            "This reasoning parser puts a frame around each answer, which tokenrail cannot do in "
            "SGLang. Use --grammar-backend xgrammar."
        )

    @staticmethod
    def set_token_filter(
        vocab_mask: torch.Tensor,
        token_ids: list[int],
        batch_idx: int,
        is_allowed: bool = True,
        reset_vocab_mask: bool = True,
    ) -> None:
        words = vocab_mask.numpy()[batch_idx]
        if reset_vocab_mask:
            words.fill(0 if is_allowed else -1)
        for token in token_ids:
            (allow if is_allowed else forbid)(words, token)


def _with_schema(part: dict[str, Any]) -> dict[str, Any]:
    """Give a tool's arguments the empty schema where SGLang writes null, meaning any."""
    if isinstance(part.get("begin"), str) and part.get("schema", {}) is None:
        return part | {"schema": {}}
    is_arguments = part.get("type") in ("json_schema", "qwen_xml_parameter")
    return part | {"json_schema": {}} if is_arguments and part.get("json_schema") is None else part
