"""As much of vLLM and SGLang as calls a plugin, for where they are not installed.

`make test-engines` runs the same tests on their real classes.
"""

import abc
import concurrent.futures
import contextlib
import dataclasses
import importlib.util
import os
import sys
import types
import unittest.mock

import pytest

if newest := os.environ.get("NEWEST_ENGINES"):
    sys.path.insert(0, os.path.abspath(newest))  # noqa: PTH100


@contextlib.contextmanager
def engine(name):
    """The real package if there is one."""
    with pytest.MonkeyPatch.context() as patch:
        if importlib.util.find_spec(name):
            # SGLang imports it for images, and it has no build for this torch.
            for part in ("", ".io", ".transforms", ".transforms.functional") * (name == "sglang"):
                patch.setitem(sys.modules, f"torchvision{part}", unittest.mock.MagicMock())
            yield
            return
        for path, names in {"vllm": _vllm, "sglang": _sglang}[name]().items():
            parts = f"{name}.{path}".split(".")
            for count in range(1, len(parts) + 1):
                if (module := ".".join(parts[:count])) not in sys.modules:
                    patch.setitem(sys.modules, module, types.ModuleType(module))
            vars(sys.modules[module]).update(names)
        yield


def _vllm():
    class EngineArgs(types.SimpleNamespace):
        tokenizer_mode = "auto"

        def create_engine_config(self):
            return self

    class InputProcessor:
        def __init__(self, vllm_config):
            self.vllm_config, self.structured_outputs_config = vllm_config, "its own"

        def process_inputs(self, request):
            return request

    @dataclasses.dataclass
    class StructuredOutputsParams:
        json: object = None
        regex: object = None
        choice: object = None
        grammar: object = None
        json_object: object = None
        structural_tag: object = None
        whitespace_pattern: object = None
        disable_any_whitespace: bool = False

    class SamplingParams(types.SimpleNamespace):
        structured_outputs = None
        all_stop_token_ids = property(lambda self: set(self.stop_token_ids))

    class StructuredOutputRequest(types.SimpleNamespace):
        reasoning_ended = reasoning_parser_kwargs = None
        grammar = property(
            lambda self: self.future.exception() or self.future.result(),
            lambda self, future: setattr(self, "future", future),
        )

    class StructuredOutputManager:
        reasoner_cls = None

        def __init__(self, vllm_config):
            self.vllm_config, self.backend, self.enable_in_reasoning = vllm_config, None, False
            self.tokenizer = sys.modules["vllm.v1.structured_output"].cached_tokenizer_from_config()
            self.executor = concurrent.futures.ThreadPoolExecutor(1)
            self._use_async_grammar_compilation, self.fill_bitmask_parallel_threshold = True, 128

        def _get_reasoner(self, request):
            return self.reasoner_cls and self.reasoner_cls(tokenizer=self.tokenizer)

        def grammar_init(self, request):
            raise ValueError("vLLM's own back ends were asked")

        def grammar_bitmask(self, requests, ids, drafts):
            (name,) = ids
            grammar, taken = requests[name].structured_output_request.grammar, 0
            bitmask = self.backend.allocate_token_bitmask(len(drafts.get(name, ())) + 1)
            for row, token in enumerate([*drafts.get(name, ()), None]):
                if not grammar.is_terminated():
                    grammar.fill_bitmask(bitmask, row)
                    taken += token is not None and grammar.accept_tokens(name, [token])
            grammar.rollback(taken)
            return bitmask.numpy()

        def accept_tokens(self, request, tokens):
            return request.structured_output_request.grammar.accept_tokens("", tokens)

    class ThinkParser:
        reasoning_end_str = "</think>"

        def __init__(self, tokenizer):
            self._end = tokenizer.convert_tokens_to_ids("</think>")

        def is_reasoning_end(self, ids):
            return self._end in ids

        def is_reasoning_end_streaming(self, ids, delta):
            return self._end in delta

    parsers = types.SimpleNamespace(get_reasoning_parser=lambda name: ThinkParser)
    return {
        "engine.arg_utils": {"EngineArgs": EngineArgs},
        "exceptions": {"VLLMValidationError": type("VLLMValidationError", (Exception,), {})},
        "reasoning": {"ReasoningParserManager": parsers},
        "sampling_params": {
            "SamplingParams": SamplingParams,
            "StructuredOutputsParams": StructuredOutputsParams,
        },
        "v1.engine.input_processor": {"InputProcessor": InputProcessor},
        "v1.structured_output": {
            "StructuredOutputManager": StructuredOutputManager,
            "cached_tokenizer_from_config": None,
        },
        "v1.structured_output.backend_types": {
            "StructuredOutputGrammar": abc.ABCMeta("StructuredOutputGrammar", (), {})
        },
        "v1.structured_output.request": {"StructuredOutputRequest": StructuredOutputRequest},
    }


def _sglang():
    class BaseGrammarObject:
        current_token = None

    class InvalidGrammarObject(BaseGrammarObject):
        def __init__(self, error_message):
            self.error_message = error_message

    class BaseGrammarBackend:
        def _init_value_dispatch(self, key, require_reasoning):
            return getattr(self, f"dispatch_{key[0]}")(key[1])

    class HookRegistry:
        _hooks = {}  # noqa: RUF012

        @classmethod
        def register(cls, target, hook, hook_type):
            cls._hooks.setdefault(target, []).append((hook_type, hook, None))

    registry, choices = {}, ["xgrammar"]
    return {
        "srt.constrained.base_grammar_backend": {
            "BaseGrammarObject": BaseGrammarObject,
            "InvalidGrammarObject": InvalidGrammarObject,
            "BaseGrammarBackend": BaseGrammarBackend,
            "GrammarStats": types.SimpleNamespace,
            "GRAMMAR_BACKEND_REGISTRY": registry,
            "register_grammar_backend": registry.__setitem__,
        },
        "srt.plugins.hook_registry": {
            "HookRegistry": HookRegistry,
            "HookType": types.SimpleNamespace(AFTER="after", BEFORE="before"),
        },
        "srt.runtime_context": {"get_serving": None, "get_spec": None},
        "srt.server_args": {
            "GRAMMAR_BACKEND_CHOICES": choices,
            "add_grammar_backend_choices": choices.extend,
        },
    }
