"""The engine's requests for a `Scoring`: a walk down the trie of the labels' tokens.

What several labels begin with is read once. No label is likelier than its beginning, so a branch
whose beginning is unlikely enough is never read at all.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokenrail.engine.request import Request
from tokenrail.models.local.requests import RequestBuilder
from tokenrail.models.local.rounds import Rounds
from tokenrail.pacing import checkpoint
from tokenrail.types.query import Scoring
from tokenrail.types.results import Logprob, Output

# A trie with no more branches than this is read in one round, which costs less than several.
_FEW_BRANCHES = 16
# A round leaves a branch for later if another may be this much likelier, in the log.
_ROUND_SPREAD = math.log(10)


@dataclass(eq=False)
class Branch:
    """A run of tokens that the same labels have, after `start`. Only the root's may be empty."""

    start: tuple[int, ...]
    tokens: tuple[int, ...]
    # The indices of the labels that have these tokens, and of those that end with them.
    labels: list[int]
    ending: list[int]
    children: list["Branch"] = field(default_factory=list)

    def with_descendants(self) -> Iterator["Branch"]:
        branches = [self]
        for branch in branches:
            yield branch
            branches += branch.children


class Spelling(NamedTuple):
    label: int
    tokens: tuple[int, ...]


def label_trie(
    builder: RequestBuilder,
    labels: tuple[str, ...],
    is_whole_answer: bool,
    previous: int,
    gaps: tuple[str, ...],
    begins_answer: bool,
) -> Branch:
    """The trie of each way to write a label after the token `previous` and one of `gaps`."""
    spellings, known = [], set(labels)
    for index, label in enumerate(labels):
        checkpoint()
        if begins_answer and not is_whole_answer:
            spellings.append(Spelling(index, tuple(builder.encode_label(label))))
            continue
        # A model begins its answer with a capital.
        capitalised = label[:1].upper() + label[1:] if begins_answer else label
        for text in [label] if capitalised in known else [label, capitalised]:
            written = (builder.tokens_after([previous], gap + text) for gap in gaps)
            spellings += [Spelling(index, tuple(tokens)) for tokens in written]
    return _trie_of(list(dict.fromkeys(spellings)))


def _trie_of(spellings: list[Spelling]) -> Branch:
    root = _branch(spellings, 0, 0)
    pending = [(root, spellings)]
    for parent, members in pending:
        depth = len(parent.start) + len(parent.tokens)
        groups: dict[int, list[Spelling]] = {}
        for member in members:
            if len(member.tokens) > depth:
                groups.setdefault(member.tokens[depth], []).append(member)
        for group in groups.values():
            # The first and the last in order have in common what all have.
            first, last = min(each.tokens for each in group), max(each.tokens for each in group)
            end = next((at for at, token in enumerate(first) if token != last[at]), len(first))
            parent.children.append(_branch(group, depth, end))
            pending.append((parent.children[-1], group))
    return root


def _branch(members: list[Spelling], start: int, end: int) -> Branch:
    tokens = members[0].tokens
    labels = list(dict.fromkeys(member.label for member in members))
    ending = [member.label for member in members if len(member.tokens) == end]
    return Branch(tokens[:start], tokens[start:end], labels, ending)


def score_labels(
    builder: RequestBuilder, goal: Scoring, prompt: list[int], shared_length: int, root: Branch
) -> Rounds:
    """Find the log of each label's likelihood after `prompt`."""
    branches = list(root.with_descendants())
    longest = max(branches, key=lambda branch: len(branch.start) + len(branch.tokens))
    tokens = [*prompt, *longest.start, *longest.tokens]
    builder.room_after(tokens if goal.is_whole_answer else tokens[:-1])
    walk = _Walk(goal, root)
    is_pruned = goal.tolerance > 0 and len(branches) > _FEW_BRANCHES
    while chosen := walk.likeliest() if is_pruned else branches:
        requests = {
            branch: _request(builder, goal, prompt, shared_length, branch) for branch in chosen
        }
        asked = {branch: request for branch, request in requests.items() if request}
        outputs = (yield list(asked.values())) if asked else []
        entries = {branch: output.logprobs for branch, output in zip(asked, outputs, strict=True)}
        for branch in chosen:
            walk.enter(branch, entries.get(branch) or [])
        branches = []
    return Output("", [], "stop", value=walk.scores())


def _request(
    builder: RequestBuilder, goal: Scoring, prompt: list[int], shared_length: int, branch: Branch
) -> Request | None:
    """Score the branch's tokens after its first, which its parent has scored, and what follows."""
    has_follower = bool(branch.children) or goal.is_whole_answer
    if not (has_follower or branch.tokens[1:]):
        return None
    followers = tuple(child.tokens[0] for child in branch.children) if has_follower else None
    begun = [*prompt, *branch.start, *branch.tokens[:1]]
    return builder.of_labels(begun, shared_length, branch.tokens[1:], followers)


class _Walk:
    """What is known so far of the labels' likelihoods. All figures are logs."""

    def __init__(self, goal: Scoring, root: Branch) -> None:
        self._goal = goal
        self._weights = np.array(goal.log_weights or [0.0] * len(goal.labels))
        self._found = np.full(len(goal.labels), -math.inf)
        # The branches that have not been read, though their parents have, with the likelihood up
        # to each one's first token.
        self._open = {root: 0.0}

    def likeliest(self) -> list[Branch]:
        """The branches to read next, or none once no label of those that are left can matter."""
        bounds = {
            branch: begun + self._weights[branch.labels].max()
            for branch, begun in self._open.items()
        }
        negligible = (self._found + self._weights).max() + math.log(self._goal.tolerance)
        least = max(negligible, max(bounds.values(), default=-math.inf) - _ROUND_SPREAD)
        return [branch for branch, bound in bounds.items() if bound > least]

    def enter(self, branch: Branch, entries: Sequence[Logprob]) -> None:
        """Take in the output of a branch's request."""
        inner = len(branch.tokens[1:])
        reached = self._open.pop(branch) + sum(entry.logprob for entry in entries[:inner])
        ended = reached + (_end_mass(entries[inner]) if self._goal.is_whole_answer else 0.0)
        np.logaddexp.at(self._found, branch.ending, ended)
        followers = {each.token_id: each.logprob for entry in entries[inner:] for each in entry.top}
        for child in branch.children:
            self._open[child] = reached + followers.get(child.tokens[0], -math.inf)

    def scores(self) -> list[float]:
        """Each label's likelihood. Those of an unread branch share its own, and so weigh alike."""
        scores = self._found.copy()
        for branch, begun in self._open.items():
            parts = -self._weights[branch.labels]
            np.logaddexp.at(scores, branch.labels, begun + parts - np.logaddexp.reduce(parts))
        return scores.tolist()


def _end_mass(entry: Logprob) -> float:
    """The log of the chance that the answer ends, from an entry under the mask of those tokens.

    A token that goes on with a longer label ends none, or "1.5" could never beat "1".
    """
    left = 1 - sum(math.exp(follower.constrained_logprob) for follower in entry.top)
    if left <= 0 or entry.logprob == -math.inf:
        return -math.inf
    return entry.logprob - entry.constrained_logprob + math.log(left)
