"""How well each tool's description matches the words of a request."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

# Words are compared by their first letters, so that "lawsuits" finds "lawsuit_search".
_STEM = 5
_WORD = re.compile(r"[A-Z]?[a-z]{3,}|[A-Z]{3,}(?![a-z])|[^\W\x00-\x7f]{2,}")
# What a word counts for in a tool's name, its description, and its parameters.
_NAME, _DESCRIPTION, _PARAMETERS = 2.0, 1.0, 0.5
_MOST_BIAS = 4.0


def name_biases(functions: Sequence[Mapping[str, Any]], request: str) -> dict[str, float]:
    """A logit bias for each tool: the most for the best match, and less as a tool falls behind."""
    asked = stems(request)
    weights = {function["name"]: _weights(function) for function in functions}
    # A word says less, the more tools have it.
    users = Counter(stem for each in weights.values() for stem in each)
    scores = {
        name: sum(weight / users[stem] for stem, weight in sorted(each.items()) if stem in asked)
        for name, each in weights.items()
    }
    best = max(scores.values())
    return {name: max(_MOST_BIAS - (best - score), 0.0) for name, score in scores.items()}


def _weights(function: Mapping[str, Any]) -> dict[str, float]:
    return (
        dict.fromkeys(stems(str(function.get("parameters") or "")), _PARAMETERS)
        | dict.fromkeys(stems(str(function.get("description") or "")), _DESCRIPTION)
        | dict.fromkeys(stems(function["name"]), _NAME)
    )


def stems(text: str) -> set[str]:
    """The first letters of each word, also of those inside a name such as `maxPrice`."""
    return {word.lower().removesuffix("s")[:_STEM] for word in _WORD.findall(text)}
