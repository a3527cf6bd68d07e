"""Servers and routers as processes on loopback ports. `cargo xtask ci operations` runs the tests that use them."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any, Self

from prometheus_client.openmetrics.parser import text_string_to_metric_families

FIXTURES = Path(__file__).parents[1] / "fixtures"
PATIENCE_SECONDS = 120


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


class Listener:
    """A command that takes `--host` and `--port`, from the time that it is healthy until the end of a `with` block."""

    def __init__(self, *command: str | Path) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.output = tempfile.NamedTemporaryFile()
        place = ["--host", "127.0.0.1", "--port", str(self.port)]
        self.process = subprocess.Popen([*command, *place], stdout=self.output, stderr=self.output)

    def __enter__(self) -> Self:
        try:
            wait_until(self.is_healthy)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.output.close()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def log(self) -> str:
        return Path(self.output.name).read_text()

    def is_healthy(self) -> bool:
        assert self.process.poll() is None, self.log()
        with suppress(ConnectionError), self.send("/health") as reply:
            return reply.status == 200
        return False

    def send(self, path: str, body: object = None, headers: dict[str, str] | None = None) -> HTTPResponse:
        """The reply to a GET, or with a body to a POST. Closing it closes the connection."""
        return self.begin(path, body, headers).getresponse()

    def begin(self, path: str, body: object, headers: dict[str, str] | None = None) -> HTTPConnection:
        """The same without waiting for the reply."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        headers = {"Content-Type": "application/json", "Connection": "close"} | (headers or {})
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, data, headers)
        return connection

    def post(self, path: str, body: object) -> Any:
        with self.send(path, body) as reply:
            assert reply.status == 200, (reply.status, reply.read())
            return json.load(reply)


class Russet(Listener):
    """By default serves a tiny checkpoint, which has one token for " lamp" and whose greedy replies never end."""

    def __init__(self, *flags: str, model: str | Path = FIXTURES / "tiny") -> None:
        small = ["--backend", "cpu", "--threads", "1", "--cache-memory-mb", "128"]
        super().__init__(os.environ["SERVER_BINARY"], "serve", model, *small, *flags)

    def metrics_text(self) -> str:
        with self.send("/metrics") as reply:
            return reply.read().decode()

    def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families(self.metrics_text())
        samples = (sample for family in families for sample in family.samples)
        [value] = (
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )
        return value
