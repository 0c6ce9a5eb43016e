"""The plugin for SGLang, which offers `--grammar-backend tokenrail`."""

import importlib
import sys
from typing import Any

_MANAGER = "sglang.srt.constrained.grammar_manager.GrammarManager"
_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"


def register() -> None:
    """Offer the back end, which is imported only if it is chosen. Each process calls this."""
    from sglang.srt.constrained.base_grammar_backend import register_grammar_backend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import GRAMMAR_BACKEND_CHOICES, add_grammar_backend_choices

    if "tokenrail" in GRAMMAR_BACKEND_CHOICES:
        return
    add_grammar_backend_choices(["tokenrail"])
    register_grammar_backend("tokenrail", _create)
    # A back end is never shown a request, and so its budget. A grammar is ready after one of these.
    HookRegistry.register(f"{_MANAGER}.process_req_with_grammar", _after_one, HookType.AFTER)
    HookRegistry.register(f"{_MANAGER}.get_ready_grammar_requests", _after_many, HookType.AFTER)
    # A prefill server overwrites the budget with 1 here.
    HookRegistry.register(f"{_SCHEDULER}.init_req_max_new_tokens", _before_clamp, HookType.BEFORE)


def _create(*arguments: Any) -> Any:
    return importlib.import_module(f"{__name__}.backend").create(*arguments)


def _before_clamp(scheduler: Any, req: Any) -> None:
    if backend := sys.modules.get(f"{__name__}.backend"):
        backend.keep_budget(req, scheduler)


def _after_one(is_queued: bool, manager: Any, req: Any) -> None:
    _after_many([req], manager)


def _after_many(requests: list[Any], manager: Any) -> None:
    if backend := sys.modules.get(f"{__name__}.backend"):
        for request in requests:
            backend.give_budget(request, manager.scheduler)
