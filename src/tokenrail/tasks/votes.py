"""Let the nearest examples vote on a text's label, and join their verdict with the model's."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenrail.grammar.schema.options import Option
from tokenrail.models.embedding import embedder
from tokenrail.pacing import checkpoint
from tokenrail.tasks.decide import Decision
from tokenrail.tasks.examples import Example
from tokenrail.tasks.neighbours import Neighbours, likest_first
from tokenrail.tasks.questions import as_words

_VOTERS = 64
# It steadies the votes' weights. It was chosen on training rows of Banking77.
_RIDGE = 0.3
# The factors from a label's votes to the log of its odds, of which the examples choose one.
_SHARPNESSES = (0.0, 2.0, 4.0, 7.0, 11.0, 15.0)
_MOST_TRIED = 200
# The model chooses among the labels that have this share of the probability, within these numbers.
_COVERED, _FEWEST_LISTED, _MOST_LISTED = 0.95, 5, 30
# The chance of a label that the model wrote, if it gives none.
_WRITTEN = 0.9
_TINY = 1e-6


class Votes(NamedTuple):
    """What the examples say of one text."""

    # Each option's probability.
    shares: dict[Any, float]
    # The likeliest options, in the schema's order.
    shortlist: list[Option]
    # The indices of the nearest examples that have one of those, the nearest first.
    nearest: list[int]
    # The power of the model's own probabilities.
    model_weight: float

    def joined(self, decision: Decision) -> Decision:
        """The decision of the votes and of the model, which has chosen from the shortlist."""
        values = [option.value for option in self.shortlist]
        sure = decision.confidence or _WRITTEN
        believed = decision.probabilities or {
            value: sure if value == decision.value else (1 - sure) / len(values) for value in values
        }
        weights = {
            value: self.shares[value] * max(believed[value], _TINY) ** self.model_weight
            for value in values
        }
        scale = sum(map(self.shares.__getitem__, values)) / sum(weights.values())
        shares = self.shares | {value: weight * scale for value, weight in weights.items()}
        best = max(values, key=shares.__getitem__)
        return Decision(best, shares[best], shares)


class Voters:
    """The examples' labels for one choice."""

    def __init__(self, options: Sequence[Option], examples: Sequence[Example]) -> None:
        self._options, self._count = list(options), len(examples)
        numbers: Mapping[Any, int] = {option.value: at for at, option in enumerate(options)}
        # An option's own words vote too, so that one with no example can win.
        named = [f"{as_words(option.value)} {option.description}".strip() for option in options]
        self._index = Neighbours([*(text for text, _ in examples), *named], embedder())
        self._labels = np.array([*(numbers[value] for _, value in examples), *numbers.values()])
        self._sharpness = self._best_sharpness()

    def votes_on(self, text: str) -> Votes:
        likeness = self._index.likeness_to(text)
        voters = likest_first(likeness)[:_VOTERS]
        votes = self._votes_of(voters, likeness)
        shares, order = _shares(self._sharpness * votes), likest_first(votes)
        needed = int(np.searchsorted(shares[order].cumsum(), _COVERED)) + 1
        best = set(order[: min(max(needed, _FEWEST_LISTED), _MOST_LISTED)].tolist())
        return Votes(
            dict(zip((option.value for option in self._options), shares.tolist(), strict=True)),
            [self._options[at] for at in sorted(best)],
            [at for at in voters.tolist() if at < self._count and self._labels[at] in best],
            # The model has seen these examples too, so they must not count twice.
            1 - self._sharpness / _SHARPNESSES[-1] / 2,
        )

    def _votes_of(self, voters: np.ndarray, likeness: np.ndarray) -> np.ndarray:
        """Kernel ridge regression: examples that say the same thing share one vote."""
        among = self._index.likeness_between(voters, voters) ** 2 + _RIDGE * np.eye(len(voters))
        weights = np.linalg.solve(among, likeness[voters] ** 2)
        return np.bincount(self._labels[voters], weights, len(self._options))

    def _best_sharpness(self) -> float:
        """The one under which the other examples best foretell each one's label.

        It is 0 where like texts have unlike labels, as with praise and blame of one product.
        """
        tried = np.random.default_rng(0).permutation(self._count)[:_MOST_TRIED]
        fits = np.zeros(len(_SHARPNESSES))
        for at, likeness in zip(
            tried, self._index.likeness_between(tried, slice(None)), strict=True
        ):
            checkpoint()
            nearest = likest_first(likeness)[: _VOTERS + 1]
            votes = self._votes_of(nearest[nearest != at], likeness)
            fits += [np.log(_shares(each * votes)[self._labels[at]]) for each in _SHARPNESSES]
        return _SHARPNESSES[int(fits.argmax())]


def _shares(log_odds: np.ndarray) -> np.ndarray:
    odds = np.exp(log_odds - log_odds.max())
    return odds / odds.sum()


# A program that extracts one text at a time gives the same examples each time.
voters_of = functools.lru_cache(8)(Voters)
