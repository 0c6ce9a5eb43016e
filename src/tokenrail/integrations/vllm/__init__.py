"""The plugin for vLLM. It is idle unless `additional_config` has the key "tokenrail".

vLLM has no registry of grammar back ends, so four of its methods are wrapped. Every patch is in
this file, and `_require_fit` checks what they rely on.
"""

import functools
import importlib
import inspect
import logging
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

from tokenrail.errors import ConfigError, TokenrailError, describe, unknown_name

logger = logging.getLogger("tokenrail")

SUPPORTED = "0.32 to 0.36"
_SETTINGS = ("custom_tokenizer",)
_ARGUMENTS = "vllm.engine.arg_utils:EngineArgs"
_FRONT = "vllm.v1.engine.input_processor:InputProcessor"
_MANAGER = "vllm.v1.structured_output:StructuredOutputManager"
_GRAMMAR = "vllm.v1.structured_output.backend_types:StructuredOutputGrammar"
_GRAMMAR_METHODS = {
    *("accept_tokens", "validate_tokens", "rollback", "fill_bitmask", "is_terminated", "reset")
}
# What is used of each class: a method, or a field that the constructor sets.
_RELIED_ON = {
    _FRONT: ("process_inputs", "structured_outputs_config", "vllm_config"),
    _MANAGER: (
        *("grammar_init", "_get_reasoner", "enable_in_reasoning", "executor", "tokenizer"),
        *("_use_async_grammar_compilation", "fill_bitmask_parallel_threshold"),
    ),
    "vllm.v1.structured_output.request:StructuredOutputRequest": ("reasoning_ended", "grammar"),
    "vllm.sampling_params:SamplingParams": ("structured_outputs", "all_stop_token_ids"),
    "vllm.exceptions:VLLMValidationError": (),
}
# The server asks xgrammar about a structural tag before any engine sees it.
_EARLY_CHECK = ("vllm.entrypoints.generate.base.protocol", "validate_structural_tag_payload")
_failures: list[str] = []


def register() -> None:
    """Wrap vLLM's methods.

    vLLM calls this in each of its processes, switched on or not. So it must not raise.
    """
    for target, name, wrapper in (
        (_ARGUMENTS, "create_engine_config", _configure),
        (_FRONT, "process_inputs", _check_request),
        (_MANAGER, "__init__", _start_manager),
        (_MANAGER, "grammar_init", _start_grammar),
    ):
        try:
            _wrap(pkgutil.resolve_name(target), name, wrapper)
        except Exception as error:
            _failures.append(f"{target}.{name} ({describe(error)})")
            logger.warning("tokenrail cannot serve this vLLM, which lacks %s.", _failures[-1])


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    if getattr(original, "_tokenrail_wrapper", None) is not wrapper:
        wrapped: Any = functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k))
        wrapped._tokenrail_wrapper = wrapper
        setattr(owner, name, wrapped)


def _settings(holder: Any) -> Mapping[str, Any] | None:
    """The plugin's settings, or None unless it is switched on."""
    config = getattr(holder, "additional_config", None)
    if not isinstance(config, Mapping) or config.get("tokenrail", False) is False:
        return None
    settings = {} if config["tokenrail"] in (None, True) else config["tokenrail"]
    if not isinstance(settings, Mapping):
        raise ConfigError(
            f'"tokenrail" in additional_config is {settings!r}. Give a mapping: {{}}.'
        )
    for name in settings.keys() - _SETTINGS:
        raise ConfigError(unknown_name("tokenrail setting", name, _SETTINGS))
    return settings


def _has(owner: type, name: str) -> bool:
    """Whether a class has that method or field, or its constructor uses the name."""
    if hasattr(owner, name) or name in getattr(owner, "__annotations__", ()):
        return True
    code = getattr(inspect.unwrap(vars(owner).get("__init__", len)), "__code__", None)
    return name in getattr(code, "co_names", ())


def _require_fit() -> None:
    """Refuse a vLLM that lacks something which the patches rely on."""
    lacking = list(_failures)
    try:
        for target, names in _RELIED_ON.items():
            owner = pkgutil.resolve_name(target)
            lacking += [f"{target}.{name}" for name in names if not _has(owner, name)]
        if unknown := pkgutil.resolve_name(_GRAMMAR).__abstractmethods__ - _GRAMMAR_METHODS:
            lacking.append(f"a grammar without {', '.join(sorted(unknown))}")
    except (ImportError, AttributeError) as error:
        lacking.append(describe(error))
    if lacking:
        version = getattr(sys.modules["vllm"], "__version__", "")
        raise ConfigError(
            f"tokenrail supports vLLM {SUPPORTED}. It needs what vLLM {version} lacks: "
            f"{'; '.join(lacking)}. Install one of those versions, or upgrade tokenrail."
        )


def _tokenizer_mode(settings: Mapping[str, Any]) -> str | None:
    """The mode for `custom_tokenizer`, registered now, as each process has its own registry."""
    if (alias := settings.get("custom_tokenizer")) is None:
        return None
    return importlib.import_module(f"{__name__}.tokenizer").register_alias(alias)


def _configure(original: Any, arguments: Any, *rest: Any, **options: Any) -> Any:
    if (settings := _settings(arguments)) is not None:
        _require_fit()
        if mode := _tokenizer_mode(settings):
            if arguments.tokenizer_mode not in ("auto", mode):
                raise ConfigError("Give only one of custom_tokenizer and tokenizer_mode.")
            arguments.tokenizer_mode = mode
        if hasattr(server := sys.modules.get(_EARLY_CHECK[0]), _EARLY_CHECK[1]):
            setattr(server, _EARLY_CHECK[1], lambda *_, **__: None)
    return original(arguments, *rest, **options)


def _host(owner: Any) -> Any:
    if "_tokenrail_host" not in vars(owner):
        from tokenrail.integrations.vllm.host import Host

        owner._tokenrail_host = Host(owner.vllm_config, owner.tokenizer)
    return owner._tokenrail_host


def _check_request(original: Any, front: Any, *rest: Any, **options: Any) -> Any:
    if _settings(front.vllm_config) is None:
        return original(front, *rest, **options)
    # Without this, vLLM refuses what its own back ends lack.
    front.structured_outputs_config = None
    request = original(front, *rest, **options)
    if getattr(request.sampling_params, "structured_outputs", None) is not None:
        try:
            _host(front).check(request)
        except TokenrailError as error:
            from vllm.exceptions import VLLMValidationError

            raise VLLMValidationError(str(error)) from error
    return request


def _start_manager(original: Any, manager: Any, vllm_config: Any) -> None:
    if (settings := _settings(vllm_config)) is None:
        return original(manager, vllm_config)
    _require_fit()
    _tokenizer_mode(settings)
    original(manager, vllm_config)
    # Threads would only take turns with the interpreter.
    manager.fill_bitmask_parallel_threshold = sys.maxsize
    if hasattr(manager, "tokenizer"):
        host = _host(manager)
        # Before 0.35 a manager has one back end, which allocates the masks.
        if hasattr(manager, "backend"):
            manager.backend = host


def _start_grammar(original: Any, manager: Any, request: Any) -> None:
    if _settings(manager.vllm_config) is None:
        return original(manager, request)
    if (wanted := request.structured_output_request) is None:
        return
    # None if the front end does not know.
    has_ended = manager.enable_in_reasoning or wanted.reasoning_ended
    # The grammar then sees the reasoning too, and can close it while the answer still fits.
    wanted.reasoning_ended = True

    def make() -> Any:
        reasoner = None if has_ended else manager._get_reasoner(request)
        prompt = request.prompt_token_ids or []
        if reasoner and has_ended is None and reasoner.is_reasoning_end(prompt):
            reasoner = None
        return _host(manager).grammar_for(request, reasoner)

    wanted.grammar = future = manager.executor.submit(make)
    if not manager._use_async_grammar_compilation:
        # Every rank must have it at the same step.
        future.exception()
