"""The names that plugins have registered with one hook, and what each stands for."""

import pkgutil
from typing import Any, NamedTuple

from tokenrail.errors import ConfigError, ConstraintError, TokenrailError, describe, unknown_name
from tokenrail.registry.hooks import ImportPath


class Claim(NamedTuple):
    package: str
    target: Any


class Aliases:
    """Classes by name, in any case. `setting` is what error messages call such a name."""

    # Whether a user may give an import path in place of a name.
    takes_paths = True

    def __init__(
        self, setting: str, failures: list[str], error_type: type[TokenrailError] = ConfigError
    ) -> None:
        self.claims: dict[str, list[Claim]] = {}
        self._setting, self._error_type, self._failures = setting, error_type, failures

    def key(self, name: str) -> str:
        """The name as it stands in `claims`."""
        return name.lower()

    def add(self, name: str, claim: Claim) -> None:
        claims = self.claims.setdefault(self.key(name), [])
        if claim not in claims:
            claims.append(claim)

    def resolve(self, name: str) -> Any:
        """What a name stands for. It is imported now, if it was given as a path."""
        target = self._target(name)
        if not self._is_path(target):
            return target
        try:
            return pkgutil.resolve_name(target)
        except Exception as error:
            raise self._error_type(
                f"{self._setting} {name!r} cannot be imported from {target}: {describe(error)}. "
                "Check the path, and install its package."
            ) from error

    def _is_path(self, target: Any) -> bool:
        return isinstance(target, str)

    def _target(self, name: str) -> Any:
        claims = self.claims.get(self.key(name), [])
        if len(claims) > 1:
            packages = " and by ".join(claim.package for claim in claims)
            other_fix = ", or give the class as module:Class" if self.takes_paths else ""
            raise self._error_type(
                f"{self._setting} {name!r} is claimed by {packages}. Uninstall one{other_fix}."
            )
        if claims:
            return claims[0].target
        if self.takes_paths and ("." in name or ":" in name):
            return name
        other_fix = "Or give a class as module:Class." if self.takes_paths else ""
        sentences = [unknown_name(self._setting, name, self.claims), other_fix, *self._failures]
        raise self._error_type(" ".join(filter(None, sentences)))


class Readers(Aliases):
    """Functions by a file's suffix, which may have several parts, as ".jsonl.gz" has."""

    takes_paths = False

    def __init__(self, failures: list[str]) -> None:
        super().__init__("extension", failures)

    def key(self, name: str) -> str:
        return "." + name.lower().removeprefix(".")

    def add(self, name: str, claim: Claim) -> None:
        """A plugin's reader, such as one with OCR, takes the place of the built-in one."""
        super().add(name, claim)
        claims = self.claims[self.key(name)]
        claims[:] = [each for each in claims if each.package != "tokenrail"] or claims

    def suffix_of(self, filename: str) -> str | None:
        """The longest registered suffix that the name ends with."""
        return max(filter(filename.lower().endswith, self.claims), key=len, default=None)


class Formats(Aliases):
    """Regexes by the name of a JSON Schema `format`, whose case counts."""

    takes_paths = False

    def __init__(self, failures: list[str]) -> None:
        super().__init__("format", failures, ConstraintError)

    def key(self, name: str) -> str:
        return name

    def _is_path(self, target: Any) -> bool:
        return isinstance(target, ImportPath)
