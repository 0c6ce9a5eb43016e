"""Find the installed plugins. One that fails is reported, and harms no other."""

import functools
import importlib.metadata
import logging
import pkgutil
from typing import Any, NamedTuple

import pluggy

from tokenrail.errors import ConfigError, TokenizerError, TokenrailError, unknown_name
from tokenrail.registry import hooks

logger = logging.getLogger("tokenrail")


class Claim(NamedTuple):
    package: str
    target: type | str


class Aliases:
    """The classes that one hook has registered."""

    def __init__(self, setting: str, error_type: type[TokenrailError], failures: list[str]) -> None:
        self.claims: dict[str, list[Claim]] = {}
        self._setting, self._error_type, self._failures = setting, error_type, failures

    def resolve(self, identifier: str) -> Any:
        """The class of an alias, of `module.Class` or of `module:Class`."""
        claims = self.claims.get(identifier.lower(), [])
        if len(claims) > 1:
            raise self._error_type(
                f"{self._setting} {identifier!r} is claimed by "
                f"{' and by '.join(claim.package for claim in claims)}. "
                "Uninstall one, or give the class as module:Class."
            )
        if not claims and "." not in identifier and ":" not in identifier:
            failed = "".join(f" {failure}" for failure in self._failures)
            message = unknown_name(self._setting, identifier, self.claims)
            raise self._error_type(f"{message} Or give a class as module:Class.{failed}")
        target = claims[0].target if claims else identifier
        try:
            return pkgutil.resolve_name(target) if isinstance(target, str) else target
        except Exception as error:
            raise self._error_type(
                f"{self._setting} {identifier!r} cannot be imported from {target}: "
                f"{type(error).__name__}: {error}. Check the path, and install its package."
            ) from error


class Plugins:
    def __init__(self) -> None:
        self.failures: list[str] = []
        self.tokenizers = Aliases("custom_tokenizer", TokenizerError, self.failures)
        self.grammar_backends = Aliases("grammar_backend", ConfigError, self.failures)
        # pluggy's own loader stops at the first failure, and skips a repeated name in silence.
        for entry_point in importlib.metadata.entry_points(group="tokenrail"):
            package = entry_point.dist.name if entry_point.dist else entry_point.module
            try:
                self._add(entry_point.load(), package)
            except (Exception, SystemExit) as error:
                self.failures.append(
                    f"Plugin {entry_point.name!r} of {package} failed to load: "
                    f"{type(error).__name__}: {error}."
                )
                logger.warning("%s", self.failures[-1])

    def _add(self, plugin: object, package: str) -> None:
        manager = pluggy.PluginManager("tokenrail")
        manager.add_hookspecs(hooks)
        manager.register(plugin)
        found: list[tuple[Aliases, str, Claim]] = []

        def register(aliases: Aliases, alias: str, cls_or_dotted_path: type | str) -> None:
            found.append((aliases, alias.lower(), Claim(package, cls_or_dotted_path)))

        manager.hook.register_tokenizers(register=functools.partial(register, self.tokenizers))
        manager.hook.register_grammar_backends(
            register=functools.partial(register, self.grammar_backends)
        )
        for aliases, alias, claim in found:
            if claim not in aliases.claims.setdefault(alias, []):
                aliases.claims[alias].append(claim)


@functools.cache
def installed() -> Plugins:
    return Plugins()
