"""The numba loops over a trie of tokens.

A trie is an array of nodes in depth-first order. The entries that end at a node are those from
its FIRST up to the next node's.
"""

import functools

import numpy as np

from tokenrail import jit

# For those that take microseconds, as getting the interpreter's lock back can take milliseconds.
quick_entry_point = functools.partial(jit.entry_point, releases_gil=False)

BYTE, DEPTH, SKIP, FIRST = range(4)
# A row of the transition table holds the next state for each byte, or 0, and then these. In place
# of a state, `~i` is target `i` of the owner, whose targets begin at its TARGETS.
IS_KNOWN, LABEL, AT_BOUNDARY, TARGETS, IS_INSIDE, LOOPS = range(256, 262)
ROW_WIDTH = 262
# Bytes in kinds that patterns seldom tell apart. The last kind is all the others. LOOPS has a bit
# for each kind that leads from a state back to it.
KINDS = [b"abcdef", bytes(range(103, 123)), b"ABCDEF", bytes(range(71, 91)), b"0123456789"]
KINDS += [*(bytes([byte]) for byte in b" _-./,:;()'\"\\\n=*<>{}[]"), b"!#$%&+?@^`|~", b"\t\r"]
KIND_BITS = np.array(
    [
        1 << next((at for at, kind in enumerate(KINDS) if byte in kind), len(KINDS))
        for byte in range(256)
    ],
    np.int32,
)
# Where a walk has got to, so that it can go on after an unknown state is filled in.
NODE, FOUND, EXITS = range(3)
_KEY_BYTES = 7
_ROOT = 256


@jit.entry_point
def sort_entries(spelled: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The order that sorts the entries `spelled[starts[i]:ends[i]]`, by merging sorted runs."""
    count = len(starts)
    # Each has an entry's first seven bytes and their number, which settle most comparisons.
    keys = np.zeros(count, np.uint64)
    for entry in range(count):
        size = min(ends[entry] - starts[entry], _KEY_BYTES)
        for at in range(size):
            keys[entry] |= np.uint64(spelled[starts[entry] + at]) << np.uint64(56 - 8 * at)
        keys[entry] |= np.uint64(size)

    def is_in_order(first: int, second: int) -> bool:
        if keys[first] != keys[second]:
            return keys[first] < keys[second]
        a, b = starts[first], starts[second]
        while a < ends[first] and b < ends[second] and spelled[a] == spelled[b]:
            a, b = a + 1, b + 1
        return a == ends[first] or (b < ends[second] and spelled[a] < spelled[b])

    bounds = [at for at in range(count) if not at or not is_in_order(at - 1, at)] + [count]
    order, merged = np.arange(count), np.empty(count, np.int64)
    while len(bounds) > 2:
        for run in range(0, len(bounds) - 1, 2):
            low, middle, high = bounds[run], bounds[run + 1], bounds[min(run + 2, len(bounds) - 1)]
            left, right = low, middle
            for place in range(low, high):
                takes_left = right == high or (
                    left < middle and is_in_order(order[left], order[right])
                )
                merged[place] = order[left if takes_left else right]
                left, right = left + takes_left, right + (not takes_left)
        order, merged, bounds = merged, order, bounds[:-1:2] + [count]  # noqa: RUF005 (numba)
    return order


@jit.entry_point
def build_trie(spelled: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The trie of the sorted, non-empty entries `spelled[starts[i]:ends[i]]`."""
    nodes = np.empty(((ends - starts).sum() + 1, 4), np.int32)
    path = np.empty((ends - starts).max() + 1, np.int32)
    count = depth = 0
    for entry in range(len(starts)):
        start, length = starts[entry], ends[entry] - starts[entry]
        shared = 0
        while shared < min(depth, length) and spelled[start + shared] == nodes[path[shared], BYTE]:
            shared += 1
        for level in range(shared, depth):
            nodes[path[level], SKIP] = count
        for level in range(shared, length):
            nodes[count, BYTE], nodes[count, DEPTH] = spelled[start + level], level
            nodes[count, FIRST], path[level] = entry, count
            count += 1
        depth = length
    for level in range(depth):
        nodes[path[level], SKIP] = count
    nodes[count, FIRST] = len(starts)
    return nodes[: count + 1].copy()


@jit.entry_point
def kinds_under(nodes: np.ndarray, kind_bits: np.ndarray) -> np.ndarray:
    """For each node, the bits of the kinds of bytes in it and under it."""
    kinds = np.zeros(len(nodes), np.int32)
    for node in range(len(nodes) - 2, -1, -1):
        kinds[node], child = kind_bits[nodes[node, BYTE]], node + 1
        while child < nodes[node, SKIP]:
            kinds[node] |= kinds[child]
            child = nodes[child, SKIP]
    return kinds


def shortcuts_of(nodes: np.ndarray) -> np.ndarray:
    """The nodes of the first two levels by their bytes, and -1 where there is none.

    That of `a` is at `256 * 256 + a`, and that of `ab` at `256 * a + b`. Siblings there lie far
    apart, so going through them would miss the processor's cache at each.
    """
    shortcuts = np.full((_ROOT + 1, 256), -1, np.int32)
    firsts, seconds = (np.flatnonzero(nodes[:-1, DEPTH] == depth) for depth in (0, 1))
    parents = firsts[firsts.searchsorted(seconds) - 1]
    shortcuts[_ROOT, nodes[firsts, BYTE]] = firsts
    shortcuts[nodes[parents, BYTE], nodes[seconds, BYTE]] = seconds
    return shortcuts.reshape(-1)


@quick_entry_point
def walk(
    nodes: np.ndarray,
    tokens: np.ndarray,
    table: np.ndarray,
    targets: np.ndarray,
    wanted_before: np.ndarray,
    kinds: np.ndarray,
    path: np.ndarray,
    found: np.ndarray,
    exits: np.ndarray,
    progress: np.ndarray,
) -> int:
    """Run the automaton down the trie. Returns 0 when done, or a state whose row is needed first.

    `path` holds the state, the characters begun and the owner at each depth. A column of `found`
    gets a token that the automaton reads whole, its last state, its characters, and the owner if it
    ends inside a character. A column of `exits` gets a node before whose byte the automaton may
    end, that state's label and its characters.

    Unless it is empty, `wanted_before` counts the wanted entries before each, and the walk leaves
    out the nodes that lead to none. With `kinds_under`, it takes in one go the tokens under a node
    that stay in one state. Those then get no exits, and their characters are not counted.
    """
    node, found_count, exit_count = progress[NODE], progress[FOUND], progress[EXITS]
    needed = 0
    while node < len(nodes) - 1:
        depth, after = nodes[node, DEPTH], nodes[node, SKIP]
        if (
            len(wanted_before)
            and wanted_before[nodes[node, FIRST]] == wanted_before[nodes[after, FIRST]]
        ):
            node = after
            continue
        state, characters = path[depth, 0], path[depth, 1]
        if not table[state, IS_KNOWN]:
            needed = state
            break
        if depth and table[state, LABEL] >= 0:
            exits[0, exit_count], exits[1, exit_count] = node, table[state, LABEL]
            exits[2, exit_count] = characters
            exit_count += 1
        if len(kinds) and not kinds[node] & ~table[state, LOOPS]:
            for entry in range(nodes[node, FIRST], nodes[after, FIRST]):
                found[0, found_count], found[1, found_count] = tokens[entry], state
                found[3, found_count] = 0
                found_count += 1
            node = after
            continue
        target = table[state, nodes[node, BYTE]]
        if not target:
            node = after
            continue
        owner = path[depth, 2] if table[state, IS_INSIDE] else state
        if target < 0:
            target, owner = targets[table[owner, TARGETS] + ~target], 0
        elif not table[target, IS_INSIDE]:
            owner = 0
        characters += table[state, AT_BOUNDARY]
        path[depth + 1, 0], path[depth + 1, 1], path[depth + 1, 2] = target, characters, owner
        for entry in range(nodes[node, FIRST], nodes[node + 1, FIRST]):
            found[0, found_count], found[1, found_count] = tokens[entry], target
            found[2, found_count], found[3, found_count] = characters, owner
            found_count += 1
        node += 1
    progress[NODE], progress[FOUND], progress[EXITS] = node, found_count, exit_count
    return needed


@quick_entry_point
def walk_words(
    nodes: np.ndarray,
    tokens: np.ndarray,
    shortcuts: np.ndarray,
    spelled: np.ndarray,
    places: np.ndarray,
    offered: bytes,
    first_word: int,
    read: int,
) -> tuple:
    """The tokens that begin some word, and the exits after the words: their nodes and labels.

    Bit `i` of `offered` is for word `first_word + i`. The first `read` bytes of each are left out.
    `shortcuts` is what `shortcuts_of` gives, or is empty.
    """
    found, exits = [np.int32(0)][:0], [(0, np.int64(0))][:0]
    # The nodes along the word before, which the next one shares as far as their bytes agree.
    path = [0][:0]
    for bit in range(8 * len(offered)):
        if not offered[bit >> 3] >> (bit & 7) & 1:
            continue
        start, end = places[0, first_word + bit] + read, places[1, first_word + bit]
        depth = 0
        while (
            depth < min(len(path), end - start)
            and nodes[path[depth], BYTE] == spelled[start + depth]
        ):
            depth += 1
        del path[depth:]
        child, last = (
            (path[-1] + 1, np.int64(nodes[path[-1], SKIP])) if depth else (0, len(nodes) - 1)
        )
        while child < last and start + len(path) < end:
            if len(shortcuts) and len(path) < 2:
                first = int(spelled[start]) if len(path) else _ROOT
                child = shortcuts[first * 256 + spelled[start + len(path)]]
                if child < 0:
                    break
            if nodes[child, BYTE] < spelled[start + len(path)]:
                child = nodes[child, SKIP]
            elif nodes[child, BYTE] > spelled[start + len(path)]:
                break
            else:
                for entry in range(nodes[child, FIRST], nodes[child + 1, FIRST]):
                    found.append(tokens[entry])
                path.append(child)
                child, last = child + 1, nodes[child, SKIP]
        while child < last and start + len(path) == end and len(path):
            exits.append((child, np.int64(places[2, first_word + bit])))
            child = nodes[child, SKIP]
    columns = np.empty((2, len(exits)), np.int32)
    for at, (node, label) in enumerate(exits):
        columns[0, at], columns[1, at] = node, label
    return np.array(found, np.int32), columns


@quick_entry_point
def first_open_token(nodes: np.ndarray, shortcuts: np.ndarray, text: bytes, wanted: bytes) -> int:
    """The first place from which a token spells the rest of `text` and then a `wanted` byte.

    That is the text's length if there is none. `wanted` has a bit for each byte.
    """
    for start in range(len(text)):
        node = shortcuts[_ROOT * 256 + text[start]]
        if start + 1 < len(text):
            node = shortcuts[text[start] * 256 + text[start + 1]]
        for at in range(start + 2, len(text)):
            if node < 0:
                break
            child, last = node + 1, nodes[node, SKIP]
            while child < last and nodes[child, BYTE] < text[at]:
                child = nodes[child, SKIP]
            node = child if child < last and nodes[child, BYTE] == text[at] else -1
        child = node + 1
        while node >= 0 and child < nodes[node, SKIP]:
            if wanted[nodes[child, BYTE] >> 3] >> (nodes[child, BYTE] & 7) & 1:
                return start
            child = nodes[child, SKIP]
    return len(text)


@quick_entry_point
def digest(words: np.ndarray) -> int:
    """A hash of a bitmask. Python's own, of its bytes, takes longer than most masks do."""
    total = np.uint64(0)
    for at in range(len(words)):
        mixed = np.uint32((at + 1) * 2654435761)
        total += np.uint64(np.uint32(words[at])) * np.uint64(np.uint32(mixed ^ mixed >> 15))
    return int(total >> np.uint64(1))


@quick_entry_point
def set_bits(words: np.ndarray, tokens: np.ndarray) -> None:
    for token in tokens:
        words[token >> 5] |= np.int32(1) << (token & 31)


@quick_entry_point
def has_unset(words: np.ndarray, tokens: np.ndarray) -> bool:
    for token in tokens:  # noqa: SIM110 (numba)
        if not words[token >> 5] >> (token & 31) & 1:
            return True
    return False


@quick_entry_point
def count_unset(words: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """How many of the tokens before each, and before the end, lack their bit."""
    counts = np.zeros(len(tokens) + 1, np.int32)
    for at, token in enumerate(tokens):
        counts[at + 1] = counts[at] + 1 - (words[token >> 5] >> (token & 31) & 1)
    return counts


@quick_entry_point
def distinct(values: np.ndarray) -> np.ndarray:
    return values[:1].copy() if values.min() == values.max() else np.unique(values)


@quick_entry_point
def wanted_exits(
    nodes: np.ndarray, exits: np.ndarray, label: int, wanted: np.ndarray
) -> np.ndarray:
    """The columns of `exits` that have `label`, and a node whose byte has its bit in `wanted`."""
    columns, count = np.empty(exits.shape[1], np.int32), 0
    for column in range(exits.shape[1]):
        byte = nodes[exits[0, column], BYTE]
        columns[count] = column
        count += (wanted[byte >> 3] >> (byte & 7) & 1) & (exits[1, column] == label)
    return columns[:count].copy()


@quick_entry_point
def leading_to_unset(
    nodes: np.ndarray, tokens: np.ndarray, words: np.ndarray, chosen: np.ndarray
) -> np.ndarray:
    """Where in the ascending `chosen` the nodes are that lead to a token without its bit."""
    places, count, entry = np.empty(len(chosen), np.int32), 0, 0
    for place, node in enumerate(chosen):
        # All the entries from the node's first up to this one have their bit.
        entry, end = max(entry, nodes[node, FIRST]), nodes[nodes[node, SKIP], FIRST]
        while entry < end and words[tokens[entry] >> 5] >> (tokens[entry] & 31) & 1:
            entry += 1
        places[count] = place
        count += entry < end
    return places[:count].copy()


@quick_entry_point
def entries_under(
    nodes: np.ndarray, tokens: np.ndarray, starts: np.ndarray, chosen: np.ndarray, read: np.ndarray
) -> np.ndarray:
    """The entries under the `chosen` nodes, as `Vocabulary.remainders` gives them.

    `read` may be empty.
    """
    count = 0
    for node in chosen:
        count += nodes[nodes[node, SKIP], FIRST] - nodes[node, FIRST]
    entries, count = np.empty((2, count), np.int32), 0
    for node in chosen:
        for entry in range(nodes[node, FIRST], nodes[nodes[node, SKIP], FIRST]):
            token = tokens[entry]
            entries[0, count], entries[1, count] = token, starts[entry] + nodes[node, DEPTH]
            count += not len(read) or not read[token >> 5] >> (token & 31) & 1
    return entries[:, :count].copy()


@quick_entry_point
def mask_of_groups(
    every: np.ndarray, tokens: np.ndarray, starts: np.ndarray, is_kept: np.ndarray
) -> np.ndarray:
    """The bitmask of some groups. `every` is that of all, the nearer start if most stay."""
    kept = 0
    for group in range(len(is_kept)):
        kept += is_kept[group] * (starts[group + 1] - starts[group])
    are_most = 2 * kept > len(tokens)
    words = every.copy() if are_most else np.zeros_like(every)
    for group in range(len(is_kept)):
        if is_kept[group] != are_most:
            for token in tokens[starts[group] : starts[group + 1]]:
                words[token >> 5] ^= np.int32(1) << (token & 31)
    return words


@jit.entry_point
def fewest_tokens(
    nodes: np.ndarray, tokens: np.ndarray, roots: np.ndarray, text: np.ndarray
) -> np.ndarray:
    """The shortest spelling of `text`, which ends in -1 if there is none.

    `roots` has the node of each first byte, or -1. Of equal entries the last is taken.
    """
    size = len(text)
    # From each place on: how many tokens are needed, the first of them, and where that one ends.
    best = np.full((size + 1, 3), -1, np.int32)
    best[size, 0] = 0
    for start in range(size - 1, -1, -1):
        node, end = roots[text[start]], start + 1
        while node >= 0:
            rest, known = best[end, 0], best[start, 0]
            is_token = nodes[node + 1, FIRST] > nodes[node, FIRST]
            if is_token and rest >= 0 and (known < 0 or rest < known):
                best[start, 0], best[start, 1] = rest + 1, tokens[nodes[node + 1, FIRST] - 1]
                best[start, 2] = end
            if end == size:
                break
            child, last = node + 1, nodes[node, SKIP]
            while child < last and nodes[child, BYTE] < text[end]:
                child = nodes[child, SKIP]
            node = child if child < last and nodes[child, BYTE] == text[end] else -1
            end += 1
    spelling, start = np.empty(abs(best[0, 0]), np.int32), 0
    for index in range(len(spelling)):
        spelling[index], start = best[start, 1], best[start, 2]
    return spelling


@quick_entry_point
def group_tokens(found: np.ndarray, count: int, most_characters: int) -> tuple:
    """The tokens in groups of equal (state, characters), where each group starts, and the pairs."""
    lowest = found[1, :count].min()
    ranks = np.full(found[1, :count].max() - lowest + 1, -1, np.int32)
    states = 0
    for state in found[1, :count]:
        if ranks[state - lowest] < 0:
            ranks[state - lowest] = states
            states += 1
    numbers = np.full((states, most_characters + 1), -1, np.int32)
    groups, pairs, size = np.empty(count, np.int32), np.empty((count, 2), np.int32), 0
    for index in range(count):
        state, characters = found[1, index], found[2, index]
        if numbers[ranks[state - lowest], characters] < 0:
            numbers[ranks[state - lowest], characters] = size
            pairs[size, 0], pairs[size, 1] = state, characters
            size += 1
        groups[index] = numbers[ranks[state - lowest], characters]
    starts, tokens = np.zeros(size + 1, np.int64), np.empty(count, np.int32)
    for group in groups:
        starts[group + 1] += 1
    starts = starts.cumsum()
    places = starts.copy()
    for index in range(count):
        tokens[places[groups[index]]] = found[0, index]
        places[groups[index]] += 1
    return tokens, starts, pairs[:size].copy()
