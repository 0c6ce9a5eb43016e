import contextlib
import socket
import subprocess
import time

import httpx
import pytest

from tests.support import COMMAND, SMOL


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(
            base_url=self.url, timeout=120, limits=httpx.Limits(max_keepalive_connections=0)
        )

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


@contextlib.contextmanager
def _serving(log, *options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*COMMAND, "serve", "--port", str(port), *map(str, options)]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        server = Server(process, port, log)
        try:
            while True:
                assert process.poll() is None, log.read_text()
                with contextlib.suppress(httpx.TransportError):
                    server.http.get("/health")
                    break
                time.sleep(0.1)
            yield server
        finally:
            process.kill()
            server.http.close()


@pytest.fixture
def serving(tmp_path):
    return lambda *options: _serving(tmp_path / "server.log", *options)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with _serving(tmp_path_factory.mktemp("server") / "log", "--model", SMOL) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_server(tmp_path_factory, tiny_folder):
    options = [
        "--model",
        tiny_folder,
        "--max_body_bytes",
        200_000,
        "--max-queue",
        100,
        "--max-seq-len",
        256,
    ]
    with _serving(tmp_path_factory.mktemp("tiny_server") / "log", *options) as running:
        yield running


@pytest.fixture(scope="module")
def _stand_in():
    from tests.server.stand_in import serving_stand_in

    with serving_stand_in(max_stored_bytes=100_000) as model:
        yield model


@pytest.fixture
def stand_in(_stand_in):
    _stand_in.wish = "Hello."
    return _stand_in
