"""An OpenAI-compatible server on loopback that answers as a test's script says."""

import contextlib
import http.server
import json
import re
import select
import threading
from typing import Any, NamedTuple

# It never answers; and it closes the connection without a word.
HANG, CLOSE = object(), object()


class Raw(NamedTuple):
    status: int
    body: Any
    headers: tuple = ()


def error(status, message, retry_after="0", **details):
    return Raw(status, {"error": {"message": message, **details}}, (("Retry-After", retry_after),))


def completion(text, tokens=None, finish_reason="stop", **message):
    """`tokens` are pairs of a text and a logprob, each perhaps with more such pairs as its top."""

    def entry(token, logprob, *top):
        return {"token": token, "logprob": logprob, "top_logprobs": [entry(*each) for each in top]}

    logprobs = tokens and {"content": [entry(*token) for token in tokens]}
    choice = {"message": {"role": "assistant", "content": text, **message}, "logprobs": logprobs}
    return Raw(200, {"choices": [choice | {"finish_reason": finish_reason}]})


def calls(*pairs):
    functions = [{"name": name, "arguments": arguments} for name, arguments in pairs]
    made = [{"id": "c1", "type": "function", "function": each} for each in functions]
    return completion(None, finish_reason="tool_calls", tool_calls=made)


def events(*texts, is_whole=True):
    deltas = [{"delta": {"content": text}} for text in texts]
    ending = [{"delta": {}, "finish_reason": "stop"}] if is_whole else []
    lines = [f"data: {json.dumps({'choices': [each]})}\n\n" for each in deltas + ending]
    return Raw(200, "".join(lines), (("Content-Type", "text/event-stream"),))


def text_asked_about(body):
    """The text in the prompt of `extract`."""
    return re.findall(r"Text: (.*)\n", body["messages"][0]["content"])[-1]


class MockServer(http.server.ThreadingHTTPServer):
    """`script` is a function of a request's body, or a list of replies whose last one repeats."""

    request_queue_size = 128

    def __init__(self, script, owner="someone", listing=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.url = script, f"http://127.0.0.1:{self.server_port}/v1"
        self.listing = listing or Raw(200, {"data": [{"id": "m", "owned_by": owner}]})
        self.bodies, self.headers, self.paths = [], [], []
        self.lock, self.is_over = threading.Lock(), False
        # Released when a request begins to hang, and when the client drops one.
        self.hanging, self.dropped = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.is_over = True
        self.shutdown()
        self.server_close()

    def reply_to(self, body):
        with self.lock:
            self.bodies.append(body)
            count = len(self.bodies)
        if callable(self.script):
            return self.script(body)
        return self.script[min(count, len(self.script)) - 1]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(self.server.listing)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._send(self.server.reply_to(body))

    def _send(self, reply):
        self.server.headers.append(self.headers)
        self.server.paths.append(self.path)
        if reply is HANG:
            return self._hang()
        if reply is CLOSE:
            return None
        status, body, headers = completion(reply) if isinstance(reply, str) else reply
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in ({"Content-Type": "application/json"} | dict(headers)).items():
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def _hang(self):
        self.server.hanging.release()
        while not self.server.is_over:
            if select.select([self.connection], [], [], 0.01)[0]:
                return self.server.dropped.release()

    def log_message(self, *_):
        pass
