"""Check that a model can run in padded batches.

A trial's logits do not show these faults: its texts are short, and in 16 bits a small fault looks
like rounding.
"""

import torch

from tokenrail.errors import Unsuited
from tokenrail.runner.base import Slot
from tokenrail.runner.padded.runner import PaddedRunner
from tokenrail.runner.stock import caches as stock_caches

_TOKEN = 5
# Well above a usual value in a cache, and too small to overflow a sum in float16.
_LOUD_FILLER = 10.0
# A share of the logits' spread. On a GPU even the same pass may round differently each time.
_NOISE = 0.15


def require_harmless_padding(runner: PaddedRunner) -> None:
    """Raise `Unsuited` if padding moves a token's position.

    Some models take the position from the cache's length, in which padding counts.
    """
    plain, padded = _cache_behind(runner, 0), _cache_behind(runner, 8)
    # The first layer's keys come from a token and its position alone, so not a bit may differ.
    if stock_caches.has_keys(plain[0]) and not torch.equal(plain[0].keys, padded[0].keys):
        raise Unsuited("padding moves its positions")
    for one, other in zip(plain, padded, strict=True):
        for name, stream in stock_caches.streams_by_token(one).items():
            if not torch.equal(stream.any(-1), other.compressed_states[name].any(-1)):
                raise Unsuited("padding moves the keys of its sparse attention")


def require_hidden_padding(runner: PaddedRunner) -> None:
    """Raise `Unsuited` if the model attends to padding. Some ignore or shift the mask."""
    quiet, loud = (_logits_behind(runner, filler) for filler in (0.0, _LOUD_FILLER))
    # A model may forbid some tokens itself.
    is_open = quiet.isfinite()
    if not (loud - quiet)[is_open].std() <= _NOISE * quiet[is_open].std():
        raise Unsuited("it attends to padding")


def _logits_behind(runner: PaddedRunner, filler: float) -> torch.Tensor:
    """Compute the logits of a short sequence whose cache is padded with `filler`."""
    short, long = _slot_with(runner, 2), _slot_with(runner, 10)
    runner.filler = filler
    try:
        return _read(runner, [short, long], 1)[0].float()
    finally:
        runner.filler = 0.0


def _cache_behind(runner: PaddedRunner, padding: int) -> list:
    """Return a sequence's cache layers after a step beside one that is `padding` tokens longer."""
    short, long = _slot_with(runner, 2), _slot_with(runner, 2 + padding)
    _read(runner, [short, long], 1)
    return [stock_caches.joined([row]) for row in runner.layer_rows(short)]


def takes_several_tokens(runner: PaddedRunner) -> bool:
    """Whether recurrent layers go on from their state when they get several tokens at once.

    Some drop it in silence. A NaN that is put into the state then never reaches the logits.
    """
    rows = runner.layer_rows(_slot_with(runner, 2))
    counts = {index: len(stock_caches.states_of(row.layer)) for index, row in enumerate(rows)}
    first = next((index for index, count in counts.items() if count), 0)
    for state in range(counts[first]):
        slot = _slot_with(runner, 2)
        stock_caches.states_of(runner.layer_rows(slot)[first].layer)[state].fill_(torch.nan)
        if not _read(runner, [slot], 2).isnan().any():
            return False
    return True


def _slot_with(runner: PaddedRunner, count: int) -> Slot:
    slot = runner.open([_TOKEN] * count)
    _read(runner, [slot], count)
    return slot


def _read(runner: PaddedRunner, slots: list[Slot], count: int) -> torch.Tensor:
    for slot in slots:
        runner.queue(slot, [_TOKEN] * count, [len(slot.tokens) + count - 1])
    return runner.run()
