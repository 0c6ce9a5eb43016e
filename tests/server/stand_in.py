"""A real server on loopback, around a stand-in model that reasons and writes what it is told."""

import contextlib
import socket
import threading
import types

import anthropic
import httpx
import openai
import torch
import transformers
import uvicorn

from tests.support import SMOL
from tokenrail.api.service import Service
from tokenrail.server.app import create_app
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.settings import ServerSettings

_OPENING = "<|im_start|>assistant\n"
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}"
    "<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ '\n' if not loop.first }}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def thinking(thought):
    return f"<think>\n{thought}\n</think>\n\n"


def calling(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


class StandIn:
    """`wish` is the reply, or a function of the prompt. `prompt` is the last that was answered."""

    def __init__(self, context):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        self.tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        self.tokenizer.chat_template = _TEMPLATE
        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": context}
        config = transformers.GPT2Config(
            vocab_size=len(self.tokenizer), bos_token_id=1, eos_token_id=2, **sizes
        )
        self.model, self.wish, self.prompt = transformers.GPT2LMHeadModel(config), "Hello.", ""
        self.model.forward = self._forward

    def _forward(self, input_ids, **_):
        self.prompt, _, done = self.tokenizer.decode(input_ids[0]).rpartition(_OPENING)
        wish = self.wish(self.prompt) if callable(self.wish) else self.wish
        ids, count = self.tokenizer.encode(wish), len(self.tokenizer.encode(self.prompt + _OPENING))
        written, logits = input_ids[0, count:].tolist(), torch.zeros(1, 1, len(self.tokenizer))
        # A mask may have led it to spell the same text otherwise.
        is_on_course = ids[: len(written)] == written
        rest = (
            ids[len(written) :] if is_on_course else self.tokenizer.encode(wish.removeprefix(done))
        )
        logits[0, 0, [*rest, 2][0]] = 40
        return types.SimpleNamespace(logits=logits.expand(1, input_ids.shape[1], -1))


@contextlib.contextmanager
def serving_stand_in(context=2048, **settings):
    """Yield the stand-in, with its server's `url`, and clients as `http`, `client` and `claude`."""
    model = StandIn(context)
    service = Service(
        model=model.model, tokenizer=model.tokenizer, backend="pytorch", jump_forward=False
    )
    app = create_app(Dispatcher(service, ServerSettings(served_model_name="m", **settings)))
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with contextlib.closing(service), socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        model.url = url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
        try:
            with (
                httpx.Client(base_url=url, timeout=60) as model.http,
                openai.OpenAI(base_url=f"{url}/v1", **options) as model.client,
                anthropic.Anthropic(base_url=url, **options) as model.claude,
            ):
                yield model
        finally:
            server.should_exit = True
            thread.join()
