"""Find out whether a runner computes what the model does, by running both on two short texts."""

import functools
from typing import Any

import torch

from tokenrail.errors import Unsuited
from tokenrail.runner.base import Runner
from tokenrail.runner.stock import caches as stock_caches
from tokenrail.runner.stock.model import base_of, evaluating
from tokenrail.runner.stock.view import autocast_of

LENGTH = 12
# Each text is read in two passes, which are cut here. Both passes then have LENGTH tokens.
_CUTS = (7, 5)
# The share of the logits' spread by which rounding may move them, in float32 and in less.
_EXACT, _ROUNDED = 2e-3, 0.15


class Trial:
    """Two short texts, with the model's own logits for them.

    `cache` is the one that the model made for the texts, or None.
    """

    def __init__(self, model: Any) -> None:
        size = min(model.config.get_text_config().vocab_size, 1000)
        ids = (torch.arange(2 * LENGTH, device="cpu") * 37 + 11).view(2, LENGTH) % size
        self._model, self._texts, self.cache = model, ids.tolist(), None
        self._expected: list[torch.Tensor] = []
        self._tolerance = _EXACT if _is_exact(model) else _ROUNDED
        if model.device.type != "meta":
            with torch.inference_mode(), evaluating(model):
                output = model(input_ids=ids.to(model.device), use_cache=True)
            name = stock_caches.name_of_cache(base_of(model).forward)
            self.cache = stock_caches.cache_in(output, name or "")
            self._expected = [output.logits[row, cut:].float() for row, cut in enumerate(_CUTS)]

    def require_agreement(self, runner: Runner, order: tuple[int, int] = (0, 1)) -> None:
        """Raise `Unsuited` unless the runner gives the model's logits.

        `order` is that of the texts in each pass.
        """
        runner.reset()
        texts = [(runner.open(self._texts[i]), self._texts[i], _CUTS[i]) for i in order]
        for slot, text, cut in texts:
            runner.queue(slot, text[:cut], [cut - 1])
            runner.share_prefix(slot, cut)
        runner.run()
        for slot, text, cut in texts:
            runner.queue(slot, text[cut:], list(range(cut, LENGTH)))
        found = runner.run()
        if not self._expected:
            return
        expected = torch.cat([self._expected[index] for index in order]).to(found.device)
        error = _error(found, expected)
        if not (error <= self._tolerance or error <= 2 * self._own_error):
            require_close(self._model, found, expected)

    def require_positions_to_matter(self) -> None:
        """Raise `Unsuited` if the model ignores its position ids, and so counts its own.

        In 16 bits that may look like rounding.
        """
        if self._tolerance == _EXACT or not self._expected:
            return
        ids = torch.tensor(self._texts[:1], device=self._model.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        positions = torch.arange(LENGTH, device=ids.device)[None]
        with torch.inference_mode(), evaluating(self._model):
            one, other = (self._model(**inputs, position_ids=positions * n).logits for n in (1, 2))
        if torch.equal(one, other):
            raise Unsuited("it ignores the positions that it is given")

    @functools.cached_property
    def _own_error(self) -> float:
        """How far the model's own logits depend on the batch, as with bitsandbytes' 8 bits."""
        if self._tolerance == _EXACT:
            return 0.0
        with torch.inference_mode(), evaluating(self._model):
            ids = torch.tensor(self._texts, device=self._model.device)
            alone = [self._model(input_ids=row[None]).logits[0] for row in ids]
        found = torch.cat([logits[cut:] for logits, cut in zip(alone, _CUTS, strict=True)])
        return _error(found, torch.cat(self._expected))


def require_close(model: Any, found: torch.Tensor, expected: torch.Tensor) -> None:
    """Raise `Unsuited` unless some logits differ from the model's own only by rounding."""
    if not (error := _error(found, expected)) <= (_EXACT if _is_exact(model) else _ROUNDED):
        raise Unsuited(f"a trial gave logits that are off by {error:.2g} of their spread")


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    # A model may forbid some tokens itself.
    is_open = expected.isfinite().all(0)
    found, expected = found[:, is_open].float(), expected[:, is_open]
    errors = (found - expected).square().mean(1).sqrt() / expected.std(1).clamp(min=1e-6)
    # Rounding can send a token to another expert, so a few rows may be far off.
    return float(errors.nan_to_num(torch.inf).quantile(0.7, interpolation="lower"))


def _is_exact(model: Any) -> bool:
    device = model.device.type
    return (
        all(parameter.dtype in (torch.float32, torch.float64) for parameter in model.parameters())
        and not (getattr(model, "is_quantized", False) or autocast_of(model))
        and not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device))
        and not (device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32")
    )
