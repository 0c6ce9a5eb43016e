"""Arguments that stand one by one between tags."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments written one by one: strings as they are, and other values as JSON."""

    before_key: str
    before_string: str
    before_json: str
    after_value: str
    separator: str = ""
    # If it is not `after_value`.
    after_json: str | None = None
    # Where the text before a value names its type: that text for each JSON type but strings.
    before_type: tuple[tuple[str, str], ...] = ()
    # A second pair of texts around a string, such as CDATA's.
    wrapped_string: tuple[str, ...] = ()
    # If not, a string is written as any other value is.
    has_bare_strings: bool = True

    @property
    def after_other(self) -> str:
        return self.after_value if self.after_json is None else self.after_json

    @property
    def strings(self) -> list[tuple[str, ...]]:
        """Each pair of texts around a bare string, the longer first."""
        pairs = [self.wrapped_string, (self.before_string, self.after_value)]
        return list(filter(None, pairs)) if self.has_bare_strings else []

    @property
    def others(self) -> tuple[tuple[str, str], ...]:
        """Each type, or "" for all, and the text before a value of it."""
        return self.before_type or (("", self.before_json),)
