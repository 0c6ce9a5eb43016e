"""Decide whether a marked mention is of a type that was asked for, and of which.

A small model finds a mention's words far better than it labels them. It does know what they name.
So it is asked, with no list of types before it, to complete `"Oslo" is the name of`.
"""

import math
import re
import statistics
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
# How well a wrong type fits, as a rule.
_USUAL_FIT = -5.0
_TINY = 1e-4
_GOES_ON = re.compile(r" (of|for|de) (the )?[A-Z]")
_HAS_BEGUN = re.compile(r"\b[A-Z]\w+ (of|for|de) (the )?$")
_SEPARATOR, _ARTICLE = re.compile(r"[,;()]| and "), re.compile(r"\ban? $")
_PAUSE = re.compile(r"\s*([,.;()]|and\b|$)")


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
    mark: Mark, passage: str, labels: Sequence[str], fits: Sequence[float] | None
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
    # A logistic regression, fitted to SmolLM2-360M's marks on training rows of several sets.
    odds = (
        -3.9
        + 0.37 * fit
        + (_odds_of_contrast(fits, best) if fits else 0.0)
        + 1.7 * shares[best] / (1 + math.exp(_FIT_OF_NONE - fit))
        + 1.0 * mark.extent
        + 0.7 * mark.opening
        - 0.28 * math.log(max(1 - agreed, 0.005))
        + _odds_of_shape(passage, mark.start, mark.end)
    )
    chance = 1 / (1 + math.exp(-odds))
    return [chance * share / shares[best] for share in shares]


def _odds_of_contrast(fits: Sequence[float], best: int) -> float:
    """What the other types add to the log of the odds. Words that fit every type name none."""
    others = [min(max(fit, -12.0), 5.0) for index, fit in enumerate(fits) if index != best]
    # Few types say little, so two more count, with a usual fit.
    return -2.8 - 0.48 * statistics.fmean([*others, _USUAL_FIT, _USUAL_FIT])


def _odds_of_shape(passage: str, start: int, end: int) -> float:
    """What its spelling and its neighbours add to the log of the odds that a mark is whole."""
    before, words, after = passage[:start], passage[start:end], passage[end:]
    is_name = any(map(str.isalpha, words)) and not words.islower()
    first, last = words.split()[0][0], words.split()[-1][0]
    is_mixed = (first + last).isalpha() and first.isupper() != last.isupper()
    signs = [
        (1.2, is_name),
        # "Bank" of "Bank of Japan", or "Japan".
        (-1.05, _GOES_ON.match(after) or _HAS_BEGUN.search(before)),
        # Two mentions in one, or a name with a common word at its end.
        (-0.65, is_mixed or _SEPARATOR.search(words)),
        # "German" of "a German film".
        (-1.5, is_name and _ARTICLE.search(before)),
        (0.65, _PAUSE.match(after)),
    ]
    length = max(math.log(len(words.split()) / 3), 0)
    return sum(weight for weight, holds in signs if holds) - 1.3 * length
