"""Two replicas behind each cache-aware router, started as docs/deployment.md says."""

import json
import random
import sys
import unittest
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from running import Listener, Russet, free_port, wait_until

CONVERSATIONS = 4
TURNS = 3
# Enough for a request to outlast the seeding.
LONG_REPLY = 7500
CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
VLLM_ROUTER = ["vllm-router", "--cb-failure-threshold", "2", "--cb-timeout-duration-secs", "5"]


def opening(seed: int) -> list[dict[str, str]]:
    """A first message of some hundred tokens, unlike any other from its first letter."""
    words = random.Random(seed).choices(["lamp", "door", "tree", "boat", "moss"], k=120)
    return [{"role": "user", "content": " ".join([chr(ord("A") + seed), *words])}]


def request(path: str, messages: list[dict[str, str]], max_tokens: int = 16) -> dict[str, Any]:
    text, limit = ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
    return {"model": "served", text: messages, limit: max_tokens, "temperature": 0}


class Routers(unittest.TestCase):
    def start(self, program: str, *flags: str) -> None:
        self.replicas = [self.enterContext(Russet("--served-model-name", "served")) for _ in range(2)]
        command: list[str | Path] = [Path(sys.executable).with_name(program), *flags, "--policy", "cache_aware"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        command += ["--worker-startup-check-interval", "1", "--health-check-interval-secs", "2"]
        self.router = self.enterContext(Listener(*command, "--worker-urls", *(each.url for each in self.replicas)))
        wait_until(lambda: self.healthy_workers() == 2)

    def healthy_workers(self) -> int:
        with self.router.send("/workers") as reply:
            return sum(worker["is_healthy"] for worker in json.load(reply)["workers"])

    def length(self, messages: list[dict[str, str]]) -> int:
        return self.replicas[0].post("/tokenize", {"messages": messages})["count"]

    def lookups(self) -> list[float]:
        return [replica.metric("vllm:prefix_cache_queries_total") for replica in self.replicas]

    def busy_since(self, before: list[float], tokens: int) -> int:
        """The one replica that has looked up `tokens` since `before`."""
        wait_until(lambda: sum(self.lookups()) == sum(before) + tokens)
        [index] = (index for index, now in enumerate(self.lookups()) if now > before[index])
        return index

    def seed(self, path: str, conversations: list[list[dict[str, str]]]) -> list[int]:
        """Opens all conversations with overlapping requests, and returns the replica that each went to."""
        homes = []
        with ExitStack() as streams:
            for messages in conversations:
                before = self.lookups()
                endless = request(path, messages, LONG_REPLY) | {"stream": True}
                reply = streams.enter_context(self.router.send(path, endless))
                self.assertEqual(reply.status, 200)
                homes.append(self.busy_since(before, self.length(messages)))
        wait_until(lambda: all(replica.metric("vllm:num_requests_running") == 0 for replica in self.replicas))
        return homes

    def take_turn(self, path: str, messages: list[dict[str, str]]) -> tuple[int, int]:
        """Adds a reply and a question to the conversation. Returns the prompt's cached tokens, and all of them."""
        usage = self.router.post(path, request(path, messages))["usage"]
        messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And then?"}]
        prompt = "input_tokens" if path == RESPONSES else "prompt_tokens"
        return usage[f"{prompt}_details"]["cached_tokens"], usage[prompt]

    def assert_affinity(self, path: str) -> None:
        conversations = [opening(seed) for seed in range(CONVERSATIONS)]
        homes = self.seed(path, conversations)
        self.assertEqual(set(homes), {0, 1})

        lengths = [self.length(messages) for messages in conversations]
        for turn in range(TURNS):
            for index in random.Random(turn).sample(range(CONVERSATIONS), CONVERSATIONS):
                before, known = self.lookups(), lengths[index]
                cached, lengths[index] = self.take_turn(path, conversations[index])
                self.assertEqual(self.busy_since(before, lengths[index]), homes[index], f"turn {turn}")
                self.assertGreaterEqual(cached, known - 1)

    def assert_failover(self) -> None:
        dead, survivor = self.replicas
        dead.kill()
        finished = survivor.metric("vllm:request_success_total", finished_reason="length")
        # Some of these conversations were at home on the dead replica, and the last is new.
        for seed in range(CONVERSATIONS + 1):
            self.take_turn(CHAT, opening(seed))
        served = survivor.metric("vllm:request_success_total", finished_reason="length") - finished
        self.assertEqual(served, CONVERSATIONS + 1)

    def test_smg(self) -> None:
        self.start("smg", "launch", "--disable-tokenizer-autoload")
        self.assert_affinity(CHAT)
        self.assert_failover()

    def test_vllm_router(self) -> None:
        self.start(*VLLM_ROUTER)
        self.assert_affinity(CHAT)
        self.assert_failover()

    def test_vllm_router_with_responses(self) -> None:
        self.start(*VLLM_ROUTER)
        self.assert_affinity(RESPONSES)
