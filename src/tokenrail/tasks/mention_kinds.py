"""Decide whether a marked mention is of a type that was asked for, and of which.

A small model finds a mention's words far better than it labels them. It does know what they name.
So it is asked, with no list of types before it, to complete `"Oslo" is the name of`.
"""

import math
import re
from collections.abc import Sequence

from tokenrail.tasks.findings import as_json
from tokenrail.types.query import Mark

# Words that name nothing, in a text that says nothing, show the model's liking of each type.
NOTHING = "X"
NO_CONTEXT = f"We talked about {NOTHING}."
_PLURALS = [("people$", "person"), ("ies$", "y"), ("(ss|x|ch|sh)es$", r"\1"), ("(?<![sui])s$", "")]
# The power to which that liking is divided out, and the weight of the mark's own label.
_CORRECTION, _LABEL_WEIGHT = 0.6, 0.5
# A type that fits only as well as `_FIT_OF_NONE` is as likely as none at all.
_LEAST_FIT, _FIT_OF_NONE, _BEST_FIT = -7.0, -2.0, 3.0
_TINY = 1e-4


def question_about(passage: str) -> str:
    return f"Text: {passage.strip()}\n\nWhat kind of thing does each name in this text refer to?"


def answer_about(words: str) -> str:
    """The answer, up to the place of the kind."""
    return f"{as_json(words)} is the name of"


def kind_of(label: str) -> str:
    """A label as it ends that answer: "companies" as " a company"."""
    ending, singular = next((pair for pair in _PLURALS if re.search(pair[0], label)), ("$", ""))
    label = re.sub(ending, singular, label).removesuffix(" name")
    return f" an {label}" if re.match("[aeio]|u(?!ni|s[aeu])", label) else f" a {label}"


def fits_of(scores: Sequence[float], *priors: Sequence[float]) -> list[float]:
    """How well each type fits some words: its score, without most of the mean of its priors."""
    return [
        score - _CORRECTION * sum(own) / len(own)
        for score, *own in zip(scores, *priors, strict=True)
    ]


def chances_of(
    mark: Mark, words: str, labels: Sequence[str], fits: Sequence[float] | None
) -> list[float]:
    """The chance that a mark is a mention of each type. With no `fits`, it has its own label."""
    if mark.opening is None or mark.extent is None or mark.share is None:
        return [float(label == mark.label) for label in labels]
    rest = max(1 - mark.share, _TINY)
    votes = [mark.share if label == mark.label else rest / len(labels) for label in labels]
    if fits:
        # A small model calls most marks "other", so that label counts against no type.
        weights = [
            math.exp(f - max(fits)) * v**_LABEL_WEIGHT for f, v in zip(fits, votes, strict=True)
        ]
        shares = [weight / (sum(weights) or 1) for weight in weights]
    else:
        shares = [mark.share if label == mark.label else 0.0 for label in labels]
    best = max(range(len(labels)), key=shares.__getitem__)
    if not shares[best]:
        return shares
    agreed = mark.opening * mark.extent * mark.share if labels[best] == mark.label else 0.0
    fit = min(max(fits[best], _LEAST_FIT), _BEST_FIT) if fits else 0.0
    # A logistic regression, fitted to SmolLM2-360M's marks on training rows of five kinds of text.
    odds = (
        -4.55
        + 0.33 * fit
        + 2.1 * shares[best] / (1 + math.exp(_FIT_OF_NONE - fit))
        + 1.5 * (any(map(str.isalpha, words)) and not words.islower())
        + 1.2 * mark.extent
        + 0.85 * mark.opening
        - 0.35 * math.log(max(1 - agreed, 0.005))
    )
    chance = 1 / (1 + math.exp(-odds))
    return [chance * share / shares[best] for share in shares]
