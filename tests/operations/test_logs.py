"""The log: one line for each request, under the id in its reply, with nothing of what it said."""

import json
import unittest
from typing import Any

from running import FIXTURES, Russet, wait_until

SECRET = "hush"
CHAT = {"model": "any", "messages": [{"role": "user", "content": SECRET}], "max_tokens": 3}
ENDLESS = {"prompt": SECRET, "max_tokens": 8000, "n": 16, "ignore_eos": True}
COMPLETIONS = "/v1/completions"


class Logs(unittest.TestCase):
    def serve(self, *flags: str, model: str = "tiny") -> None:
        self.server = self.enterContext(Russet("--log-format", "json", *flags, model=FIXTURES / model))

    def lines(self) -> list[dict[str, Any]]:
        whole = self.server.log().split("\n")[:-1]
        return [line for line in map(json.loads, whole) if line["message"] == "request"]

    def ask(self, path: str, body: object, headers: dict[str, str] | None = None) -> tuple[str, dict[str, Any]]:
        """A request's reply, and its line."""
        with self.server.send(path, body, headers) as reply:
            return reply.read().decode(), self.line(reply.headers["x-request-id"])

    def line(self, request_id: str) -> dict[str, Any]:
        wait_until(lambda: any(line["id"] == request_id for line in self.lines()))
        [line] = (line for line in self.lines() if line["id"] == request_id)
        return line

    def assert_holds(self, line: dict[str, Any], **expected: object) -> None:
        self.assertEqual({key: line.get(key) for key in expected}, expected)

    def test_each_api_has_the_lines_id_in_its_reply(self) -> None:
        self.serve()
        requests: dict[str, dict[str, Any]] = {
            "/v1/chat/completions": CHAT,
            "/v1/messages": CHAT,
            "/v1/responses": {"input": SECRET, "max_output_tokens": 3},
            COMPLETIONS: {"prompt": SECRET, "max_tokens": 3},
            "/generate": {"text": SECRET, "sampling_params": {"max_new_tokens": 3, "temperature": 0}},
        }
        for path, body in requests.items():
            for stream in [False, True]:
                reply, line = self.ask(path, body | {"stream": stream, "temperature": 0})
                self.assertRegex(reply, f'"id":"[a-z]*[-_]?{line["id"]}"')
                self.assert_holds(line, route=path, status=200, outcome="finished", completion_tokens=3)
        self.server.metrics_text()
        self.assertEqual(len(self.lines()), 2 * len(requests))

    def test_a_line_has_the_counts_and_times(self) -> None:
        self.serve()
        for cached in [0, 39]:
            _, line = self.ask(COMPLETIONS, {"prompt": " lamp" * 40, "max_tokens": 4, "n": 2, "ignore_eos": True})
            self.assert_holds(line, prompt_tokens=40, cached_tokens=cached, completion_tokens=8, choices=2)
            self.assertTrue(line["queue_ms"] <= line["first_token_ms"] <= line["total_ms"], line)

    def test_cancelled_and_failed_requests_have_a_line(self) -> None:
        self.serve()
        with self.server.send(COMPLETIONS, ENDLESS | {"stream": True}) as reply:
            reply.readline()
        self.assert_holds(self.line(reply.headers["x-request-id"]), outcome="cancelled", choices=16)
        self.serve("--timeout", "0.05")
        self.assert_holds(
            self.ask(COMPLETIONS, ENDLESS)[1], outcome="failed", error="timeout", status=504, level="WARN"
        )

    def test_nothing_that_a_client_sent_is_logged_at_any_level(self) -> None:
        self.serve("--log-level", "trace", "--api-key", f"{SECRET}-key", model="qwen3_vl")
        key = {"Authorization": f"Bearer {SECRET}-key"}
        image = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{self.server.port}/{SECRET}.png"}}
        refusals: list[tuple[dict[str, Any], str | None]] = [
            ({"temperature": SECRET}, None),
            ({"messages": [{"role": "user", "content": [image]}]}, "messages"),
            ({"structured_outputs": {"regex": f"({SECRET}"}}, "response_format"),
            ({"tool_choice": {"type": "function", "function": {"name": SECRET}}}, "tool_choice"),
            ({"cache_salt": SECRET * 300}, "cache_salt"),
        ]
        for fields, field in refusals:
            _, line = self.ask(f"/v1/chat/completions?key={SECRET}", CHAT | fields, key)
            self.assert_holds(line, outcome="refused", status=400, field=field)
        self.assert_holds(self.ask(COMPLETIONS, ENDLESS, {"x-api-key": SECRET})[1], outcome="refused", status=401)
        forced = {"max_tokens": 20, "cache_salt": SECRET, "structured_outputs": {"choice": [SECRET]}}
        self.assertIn(SECRET, self.ask("/v1/chat/completions", CHAT | forced, key)[0])
        self.ask("/v1/responses", {"input": SECRET, "max_output_tokens": 1, "tools": [{"type": SECRET}]}, key)
        self.assertNotIn(SECRET, self.server.log())

    def test_a_clients_id_stays_bounded_text_on_one_line(self) -> None:
        server = self.enterContext(Russet())
        short = {"prompt": SECRET, "max_tokens": 1}
        for body, header, expected in [
            (short, "from-header", "from-header"),
            (short, "x" * 5000, "x" * 256),
            (short | {"request_id": 'a\n\x1b[2J" status=1'}, "unused", 'a??[2J" status=1'),
        ]:
            with server.send(COMPLETIONS, body, {"X-Request-Id": header}) as reply:
                self.assertEqual(reply.headers["x-request-id"], expected)
            self.wait_for_last_line(server, f" request id={json.dumps(expected)} ")

    def wait_for_last_line(self, server: Russet, text: str) -> None:
        wait_until(lambda: text in server.log().splitlines()[-1])
