"""Find the installed plugins. One that fails is reported, and harms no other."""

import functools
import importlib.metadata
import logging

import pluggy

from tokenrail.errors import TokenizerError, describe, unknown_name
from tokenrail.registry import hooks
from tokenrail.registry.aliases import Aliases, Claim, Formats, Readers

logger = logging.getLogger("tokenrail")


class Plugins:
    """What the installed plugins have registered, and a sentence for each one's failure."""

    def __init__(self) -> None:
        self.failures: list[str] = []
        self.tokenizers = Aliases("custom_tokenizer", self.failures, TokenizerError)
        self.grammar_backends = Aliases("grammar_backend", self.failures)
        self.models = Aliases("kind of model", self.failures)
        self.readers = Readers(self.failures)
        self.formats = Formats(self.failures)
        self._by_hook = {
            hooks.register_tokenizers.__name__: self.tokenizers,
            hooks.register_grammar_backends.__name__: self.grammar_backends,
            hooks.register_models.__name__: self.models,
            hooks.register_readers.__name__: self.readers,
            hooks.register_formats.__name__: self.formats,
        }
        # pluggy's own loader stops at the first failure, and skips a repeated name in silence.
        for entry_point in importlib.metadata.entry_points(group="tokenrail"):
            package = entry_point.dist.name if entry_point.dist else entry_point.module
            try:
                problems = self._add(entry_point.load(), package)
            except (Exception, SystemExit) as error:
                problems = [f"failed to load: {describe(error).rstrip('.')}."]
            for problem in problems:
                self.failures.append(f"Plugin {entry_point.name!r} of {package} {problem}")
                logger.warning("%s", self.failures[-1])

    def _add(self, plugin: object, package: str) -> list[str]:
        """Take what a plugin registers, unless a hook raises. Return its mistakes."""
        # With no specifications pluggy refuses nothing, so each mistake gets a message of ours.
        manager = pluggy.PluginManager("tokenrail")
        manager.register(plugin)
        callers = manager.get_hookcallers(plugin)
        if not callers:
            return ["has no hook. Mark each with @tokenrail.hookimpl."]
        found: list[tuple[Aliases, str, Claim]] = []
        mistakes = []

        def register(aliases: Aliases, alias: str, cls_or_dotted_path: object) -> None:
            if not isinstance(alias, str) or not alias:
                raise TypeError(f"register takes a name first, and got {alias!r}")
            found.append((aliases, alias, Claim(package, cls_or_dotted_path)))

        for caller in callers:
            functions = caller.get_hookimpls()
            if caller.name not in self._by_hook:
                if not all(function.optionalhook for function in functions):
                    message = unknown_name("hook", caller.name, self._by_hook)
                    mistakes.append(f"has a function that is never called. {message}")
            elif wrong := list(filter(None, map(_wrong_arguments, functions))):
                mistakes += [f"has a {caller.name} that cannot be called. {each}" for each in wrong]
            else:
                caller(register=functools.partial(register, self._by_hook[caller.name]))
        for aliases, alias, claim in found:
            aliases.add(alias, claim)
        return mistakes


def _wrong_arguments(function: pluggy.HookImpl) -> str | None:
    for name in function.argnames:
        if name != "register":
            return unknown_name("argument", name, ["register"])
    if not (function.argnames or function.wrapper or function.hookwrapper):
        return "Give it one argument, register, with no default."
    return None


@functools.cache
def installed() -> Plugins:
    """The plugins of this process, which are looked for once."""
    return Plugins()
