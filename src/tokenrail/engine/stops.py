"""Stop strings, which may spell control tokens although those add nothing to the text."""

from collections.abc import Iterable, Mapping


class StopStrings:
    def __init__(
        self, stops: Iterable[str] = (), control_tokens: Mapping[str, int] | None = None
    ) -> None:
        stops = list(stops)
        # A control token counts only where its whole name is spelled, so "end" never finds <|end|>.
        every_stop = "\0".join(stops)
        named = {name: t for name, t in (control_tokens or {}).items() if name in every_stop}
        self._names = {token: name.encode() for name, token in named.items()}
        self._stops = {stop.encode(errors="replace"): stop for stop in stops}
        self._naming = [s for s in self._stops if any(name in s for name in self._names.values())]
        # What a stream must hold back, as it may turn out to be a stop string.
        self.texts = list(filter(None, {*stops, *(_without(named, stop) for stop in stops)}))

    def find(
        self, data: bytearray, ends: list[int], tokens: list[int], first: int
    ) -> tuple[int, str] | None:
        """Find the earliest stop string that the last token completes, and its place in `data`.

        Only one from `first` on counts. `ends` has the end in `data` of each output token, and
        `tokens` ends with those.
        """
        searched = ends[-2] if len(ends) > 1 else 0
        found = [(data.find(s, max(searched - len(s) + 1, first)), s) for s in self._stops]
        found += [(self._find_named(s, data, ends, tokens), s) for s in self._naming]
        return min(((at, self._stops[s]) for at, s in found if at >= first), default=None)

    def _find_named(self, stop: bytes, data: bytearray, ends: list[int], tokens: list[int]) -> int:
        spelled = b""
        for back in range(1, min(len(stop), len(ends)) + 1):
            start = ends[-back - 1] if back < len(ends) else 0
            text = data[start : ends[-back]]
            spelled = bytes(text or self._names.get(tokens[-back], b"")) + spelled
            if (place := spelled.find(stop)) >= 0:
                return start + min(place, len(text))
        return -1


def _without(names: Iterable[str], stop: str) -> str:
    for name in names:
        stop = stop.replace(name, "")
    return stop
