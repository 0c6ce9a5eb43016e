"""A radix tree of prompts, in which a prefix that several of them have is stored once."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

_NOTHING = np.empty(0, np.int32)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens the two have in common at their starts."""
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


@dataclass(eq=False)
class Node:
    """A run of tokens with their cells. It ends a prefix of `end` tokens, and always will."""

    tokens: np.ndarray
    cells: np.ndarray
    end: int
    parent: "Node | None"
    # By their first tokens.
    children: dict[int, "Node"] = field(default_factory=dict)
    # How many owners hold a prefix that includes it.
    holders: int = 0
    last_used: int = 0

    def lineage(self) -> Iterator["Node"]:
        """This node and those before it, without the root."""
        node = self
        while node.parent:
            yield node
            node = node.parent


class PrefixTree:
    """Each owner holds one prefix. What nobody holds stays until it is dropped, leaf by leaf."""

    def __init__(self) -> None:
        self._root = Node(_NOTHING, _NOTHING, 0, None)
        self._held: dict[Hashable, Node] = {}
        self._clock = 0
        # How many tokens the tree has.
        self.size = 0
        # The leaves that nobody holds.
        self.idle_leaves: dict[Node, None] = {}

    def match(self, tokens: np.ndarray) -> tuple[Node, int]:
        """The node in which the tree's longest prefix of `tokens` ends, and its length."""
        node = self._root
        while node.end < len(tokens) and (child := node.children.get(int(tokens[node.end]))):
            length = node.end + common_length(child.tokens, tokens[node.end :])
            if length < child.end:
                return child, length
            node = child
        return node, node.end

    def hold_match(self, owner: Hashable, tokens: np.ndarray) -> np.ndarray:
        """Have `owner` hold the tree's longest prefix of `tokens`, and return its cells."""
        node = self._ending_at(*self.match(tokens))
        self._hold(owner, node)
        return np.concatenate([_NOTHING, *reversed([each.cells for each in node.lineage()])])

    def add(self, owner: Hashable, tokens: np.ndarray, cells: np.ndarray = _NOTHING) -> np.ndarray:
        """Have `owner` hold all of `tokens`. Return those of `cells` that are new to the tree."""
        node = self._ending_at(*self.match(tokens))
        new_tokens, new_cells = tokens[node.end :].copy(), cells[node.end :].copy()
        if len(new_tokens):
            parent, node = node, Node(new_tokens, new_cells, len(tokens), node)
            parent.children[int(new_tokens[0])] = node
            self.size += len(new_tokens)
        self._hold(owner, node)
        return new_cells

    def node_of(self, owner: Hashable) -> Node:
        """The node that ends the prefix that `owner` holds."""
        return self._held[owner]

    def release(self, owner: Hashable) -> None:
        if last := self._held.pop(owner, None):
            self._clock += 1
            for node in last.lineage():
                node.holders -= 1
                node.last_used = self._clock
            self._note_if_idle(last)

    def drop(self, leaf: Node) -> np.ndarray:
        """Remove one of the `idle_leaves`, and return its cells."""
        assert leaf.parent
        del self.idle_leaves[leaf], leaf.parent.children[int(leaf.tokens[0])]
        self.size -= len(leaf.tokens)
        self._note_if_idle(leaf.parent)
        return leaf.cells

    def all_cells(self) -> np.ndarray:
        nodes = [self._root]
        for node in nodes:
            nodes.extend(node.children.values())
        return np.concatenate([node.cells for node in nodes])

    def _hold(self, owner: Hashable, last: Node) -> None:
        for node in last.lineage():
            node.holders += 1
            self.idle_leaves.pop(node, None)
        self.release(owner)
        self._held[owner] = last

    def _note_if_idle(self, node: Node) -> None:
        if node.parent and not (node.holders or node.children):
            self.idle_leaves[node] = None

    def _ending_at(self, node: Node, length: int) -> Node:
        """`node` if it ends at `length`, and else a new node for its part before that."""
        if length == node.end:
            return node
        assert node.parent
        cut = length - node.parent.end
        head = Node(node.tokens[:cut].copy(), node.cells[:cut].copy(), length, node.parent)
        head.holders, head.last_used = node.holders, node.last_used
        node.parent.children[int(head.tokens[0])] = head
        node.tokens, node.cells, node.parent = node.tokens[cut:], node.cells[cut:], head
        head.children[int(node.tokens[0])] = node
        return head
