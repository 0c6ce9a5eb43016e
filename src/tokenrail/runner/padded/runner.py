"""Any causal model of transformers as it is, on the cache that it makes itself."""

import collections
import copy
import enum
import inspect
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from tokenrail.kernels.attention import by_similar_length
from tokenrail.runner.base import FEW_TOKENS, Runner, Slot, Work
from tokenrail.runner.prefixes import common_length
from tokenrail.runner.stock import caches as stock_caches
from tokenrail.runner.stock.caches import LayerRow
from tokenrail.runner.stock.model import (
    base_of,
    evaluating,
    is_causal,
    longrope_threshold,
)

# A prefix that two prompts happen to share is worth a snapshot from this many tokens on.
_WORTH_A_SNAPSHOT = 64


class Caching(enum.Enum):
    """How far the model's own cache can be used. The values are words for the log."""

    JOINED = "in padded batches"
    SEPARATE = "one sequence at a time"
    NONE = "one sequence at a time, reading all of it again for each token"


class _Past(NamedTuple):
    """Where a sequence's cached tokens are.

    A row of `cache` has `length` of them, and then `spare` tokens that are not this sequence's.
    """

    cache: Any = None
    row: int = 0
    length: int = 0
    spare: int = 0
    # Whether they were read with LongRoPE's long-context frequencies.
    is_long: bool = False

    def layer_rows(self) -> list[LayerRow]:
        return [LayerRow(layer, self.row, self.length, self.spare) for layer in self.cache.layers]


@dataclass(eq=False)
class _Snapshot:
    """A prefix that slots begin from. The first pass that needs it reads it, on top of `base`."""

    tokens: np.ndarray
    base: "_Snapshot | None"
    past: _Past | None = None


@dataclass
class _State:
    prompt_length: int
    snapshot: _Snapshot | None
    past: _Past


class _Piece(NamedTuple):
    """What a sequence reads in one call of the model, and which of those tokens want logits."""

    past: _Past
    tokens: list[int]
    wanted: list[int]


def _length_of(snapshot: _Snapshot | None) -> int:
    return len(snapshot.tokens) if snapshot else 0


class PaddedRunner(Runner):
    """Calls the model as `generate` does, on padded batches where its cache allows that.

    `sample` is a cache that the model has made, to show what kind it makes.
    """

    def __init__(self, model: Any, caching: Caching, sample: Any) -> None:
        super().__init__()
        self._model, self.device, self.caching = model, model.device, caching
        forward = base_of(model).forward
        self._cache_name = stock_caches.name_of_cache(forward) or "past_key_values"
        self._arguments = inspect.signature(forward).parameters
        self._is_causal, self._long_after = is_causal(model), longrope_threshold(model)
        self._is_attention_only = stock_caches.is_attention_only(sample)
        self._can_cut_off = self._is_causal and (
            self._is_attention_only or stock_caches.keeps_every_token(sample)
        )
        # Other kinds of state get one token at a time, unless a check shows that they take more.
        self.splits_prompts = self._can_cut_off
        self._needs_mask = caching is Caching.JOINED and any(
            map(stock_caches.has_keys, sample.layers)
        )
        # The value in the padding of a cache. A check changes it, to see that it has no effect.
        self.filler = 0.0
        self.step_tokens = 512 if self.device.type == "cpu" else 4096
        self.forget_prefixes()

    def forget_prefixes(self) -> None:
        # A snapshot lasts while a slot has it, or while it is the latest of its kind.
        self._snapshots: weakref.WeakSet[_Snapshot] = weakref.WeakSet()
        self._latest_used: _Snapshot | None = None
        self._latest_common: _Snapshot | None = None
        self._last_prompt = np.empty(0, np.int32)

    def cached_length(self, prompt: np.ndarray) -> int:
        return _length_of(self._longest_snapshot(prompt))

    def open(self, prompt: list[int], *shared_lengths: int) -> Slot:
        tokens = np.array(prompt, np.int32)
        snapshot = self._longest_snapshot(tokens)
        common, self._last_prompt = common_length(tokens[:-1], self._last_prompt), tokens
        # A prompt that ends with a shared prefix has to read that one's last token itself.
        cuts = sorted(min(length, len(prompt)) - 1 for length in shared_lengths if length > 1)
        is_worth_it = (
            _length_of(snapshot) + _WORTH_A_SNAPSHOT <= common < min(cuts, default=len(prompt))
        )
        if is_worth_it and self._can_begin_at(common, len(prompt)):
            snapshot = self._latest_common = self._new_snapshot(tokens[:common], snapshot)
        for cut in cuts:
            if cut > _length_of(snapshot) and self._can_begin_at(cut, len(prompt)):
                snapshot = self._new_snapshot(tokens[:cut], snapshot)
        self._latest_used = snapshot or self._latest_used
        return Slot(prompt[: _length_of(snapshot)], _State(len(prompt), snapshot, _Past()))

    def _can_begin_at(self, length: int, prompt_length: int) -> bool:
        return (
            self._is_causal
            and self.caching is not Caching.NONE
            and prompt_length <= self._long_after
            and (self.splits_prompts or prompt_length - length <= FEW_TOKENS)
        )

    def _longest_snapshot(self, prompt: np.ndarray) -> _Snapshot | None:
        usable = [
            each
            for each in self._snapshots
            if common_length(each.tokens, prompt[:-1]) == len(each.tokens)
            and self._can_begin_at(len(each.tokens), len(prompt))
        ]
        return max(usable, key=_length_of, default=None)

    def _new_snapshot(self, tokens: np.ndarray, base: _Snapshot | None) -> _Snapshot:
        self._snapshots.add(snapshot := _Snapshot(tokens, base if self.splits_prompts else None))
        return snapshot

    def close(self, slot: Slot) -> None:
        super().close(slot)
        slot.state.past, slot.state.snapshot = _Past(), None

    def layer_rows(self, slot: Slot) -> list[LayerRow]:
        """Say where each layer of a joined cache has the slot's tokens."""
        return slot.state.past.layer_rows()

    def _forward(self, queued: list[Work]) -> torch.Tensor:
        logits: list[list[torch.Tensor]] = [[] for _ in queued]
        with evaluating(self._model):
            for slot, start, _ in queued:
                slot.state.past = self._past_before(slot, start)
            pieces = {index: self._next_piece(work) for index, work in enumerate(queued)}
            while pieces:
                for group in self._groups(pieces):
                    results = self._call([pieces.pop(index) for index in group])
                    for index, (past, rows) in zip(group, results, strict=True):
                        queued[index].slot.state.past = past
                        logits[index].append(rows.to(self.device))
                        if past.length < len(queued[index].slot.tokens):
                            pieces[index] = self._next_piece(queued[index])
        return torch.cat([rows for pieces_logits in logits for rows in pieces_logits])

    def _past_before(self, slot: Slot, start: int) -> _Past:
        """Find as much of the slot's first `start` tokens as need not be read again."""
        state, is_long = slot.state, len(slot.tokens) > self._long_after
        past, extra = state.past, state.past.length - start
        if extra > 0 and self.caching is Caching.JOINED and self._can_cut_off:
            past = past._replace(length=start, spare=past.spare + extra)
        elif extra > 0:
            past = _Past()
        if past.length and past.is_long == is_long and self.caching is not Caching.NONE:
            return past
        if state.snapshot and len(state.snapshot.tokens) <= start and not is_long:
            return self._past_of(state.snapshot)
        return _Past(is_long=is_long)

    def _past_of(self, snapshot: _Snapshot) -> _Past:
        if (past := snapshot.past) is None:
            tokens = snapshot.tokens.tolist()
            past = self._past_of(snapshot.base) if snapshot.base else _Past()
            step = self.step_tokens if self.splits_prompts else len(tokens)
            for start in range(past.length, len(tokens), step):
                past = self._call([_Piece(past, tokens[start : start + step], [])])[0][0]
            snapshot.past, snapshot.base = past, None
        return past if self.caching is Caching.JOINED else copy.deepcopy(past)

    def _next_piece(self, work: Work) -> _Piece:
        slot, past = work.slot, work.slot.state.past
        end = len(slot.tokens)
        if self.caching is not Caching.NONE and past.length and not self.splits_prompts:
            end = past.length + 1
        elif not self._is_causal:
            # As in transformers' `generate`, only the prompt's tokens see those after them.
            end = min(end, max(slot.state.prompt_length, 1))
        wanted = [each - past.length for each in work.wanted if past.length <= each < end]
        return _Piece(past, slot.tokens[past.length : end], wanted)

    def _groups(self, pieces: dict[int, _Piece]) -> list[list[int]]:
        if self.caching is not Caching.JOINED:
            return [[index] for index in pieces]
        alike: dict[Any, dict[int, int]] = collections.defaultdict(dict)
        for index, (past, tokens, _) in pieces.items():
            # Padding after the tokens would spoil a recurrent state.
            size = max(len(tokens), FEW_TOKENS).bit_length() if self._can_cut_off else len(tokens)
            alike[size, past.length > 0, past.is_long][index] = past.length
        return [group for lengths in alike.values() for group in by_similar_length(lengths)]

    def _call(self, pieces: list[_Piece]) -> list[tuple[_Past, torch.Tensor]]:
        """Run the model once. Returns each piece's new past, and the logits that it wants."""
        width = max(len(piece.tokens) for piece in pieces)
        inputs = self._inputs(pieces, width)
        first = min((each for piece in pieces for each in piece.wanted), default=width - 1)
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = width - first
        output = self._model(**inputs, use_cache=self.caching is not Caching.NONE)
        cache = stock_caches.cache_in(output, self._cache_name)
        return [
            (
                _Past(cache, row, past.length + len(tokens), width - len(tokens), past.is_long),
                output.logits[row, [each - width for each in wanted]],
            )
            for row, (past, tokens, wanted) in enumerate(pieces)
        ]

    def _inputs(self, pieces: list[_Piece], width: int) -> dict[str, Any]:
        """Build the model's arguments for one padded batch.

        Pasts are padded in front, and new tokens behind, where no real token sees the padding.
        """

        def table(rows: list[list[int]]) -> torch.Tensor:
            padded = [row + row[-1:] * (width - len(row)) for row in rows]
            return torch.tensor(padded, device=self.device)

        pasts = [piece.past for piece in pieces]
        inputs = {"input_ids": table([piece.tokens for piece in pieces])}
        if self.caching is not Caching.NONE:
            inputs[self._cache_name] = self._cache_of(pasts)
        if self.caching is Caching.JOINED and "position_ids" in self._arguments:
            places = [range(past.length, past.length + len(new)) for past, new, _ in pieces]
            inputs["position_ids"] = table([list(each) for each in places])
        if len(pieces) > 1 and self._needs_mask and "attention_mask" in self._arguments:
            longest = max(past.length for past in pasts)
            firsts = torch.tensor([[longest - past.length] for past in pasts])
            inputs["attention_mask"] = (torch.arange(longest + width) >= firsts).to(
                self.device, torch.int64
            )
        return inputs

    def _cache_of(self, pasts: list[_Past]) -> Any:
        if self.caching is not Caching.JOINED:
            return pasts[0].cache
        if not pasts[0].length:
            # Without a config it keeps the keys that leave a window too, so it can go back.
            return transformers.DynamicCache() if self._is_attention_only else None
        cache = copy.copy(pasts[0].cache)
        by_layer = zip(*(past.layer_rows() for past in pasts), strict=True)
        cache.layers = [stock_caches.joined(list(rows), self.filler) for rows in by_layer]
        return cache
