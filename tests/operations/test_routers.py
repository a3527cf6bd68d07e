"""Two replicas behind each cache-aware router, started as docs/deployment.md says."""

import json
import random
import sys
import unittest
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from running import Listener, Russet, free_port, wait_until

CONVERSATIONS = 4
TURNS = 3
# A million tokens, for which no test waits.
ENDLESS = {"prompt": "a", "n": 128, "max_tokens": 8000, "ignore_eos": True}
CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
VLLM_ROUTER = ["vllm-router", "--cb-failure-threshold", "2", "--cb-timeout-duration-secs", "5"]


def opening(seed: int) -> list[dict[str, str]]:
    """A first message of some hundred tokens, unlike any other from its first letter."""
    words = random.Random(seed).choices(["lamp", "door", "tree", "boat", "moss"], k=120)
    return [{"role": "user", "content": " ".join([chr(ord("A") + seed), *words])}]


def request(path: str, messages: list[dict[str, str]]) -> dict[str, Any]:
    text, limit = ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
    return {"model": "served", text: messages, limit: 16, "temperature": 0}


class Routers(unittest.TestCase):
    def start(self, program: str, *flags: str) -> None:
        self.replicas = [
            self.enterContext(Russet("--served-model-name", "served", "--max-num-seqs", "1")) for _ in range(2)
        ]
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

    def seed(self, path: str, conversations: list[list[dict[str, str]]]) -> None:
        """Opens all conversations with requests that overlap: none can run until all have been admitted."""
        with ExitStack() as blockers:
            for replica in self.replicas:
                blockers.enter_context(closing(replica.begin("/v1/completions", ENDLESS)))
            wait_until(lambda: all(replica.metric("vllm:num_requests_running") for replica in self.replicas))
            replies = [self.router.send(path, request(path, each) | {"stream": True}) for each in conversations]
        for reply in replies:
            with reply:
                self.assertEqual(reply.status, 200)
                reply.read()

    def take_turn(self, path: str, messages: list[dict[str, str]]) -> tuple[int, int]:
        """Adds a reply and a question to the conversation. Returns the prompt's cached tokens, and all of them."""
        usage = self.router.post(path, request(path, messages))["usage"]
        messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And then?"}]
        prompt = "input_tokens" if path == RESPONSES else "prompt_tokens"
        return usage[f"{prompt}_details"]["cached_tokens"], usage[prompt]

    def assert_affinity(self, path: str) -> None:
        conversations = [opening(seed) for seed in range(CONVERSATIONS)]
        self.seed(path, conversations)

        homes: dict[int, int] = {}
        lengths = [self.length(messages) for messages in conversations]
        for turn in range(TURNS):
            for index in random.Random(turn).sample(range(CONVERSATIONS), CONVERSATIONS):
                before, known = self.lookups(), lengths[index]
                cached, lengths[index] = self.take_turn(path, conversations[index])
                replica = self.busy_since(before, lengths[index])
                self.assertEqual(replica, homes.setdefault(index, replica), f"turn {turn}")
                # In the first turn, only the replica that was seeded has these.
                self.assertGreaterEqual(cached, known - 1)
        self.assertEqual(set(homes.values()), {0, 1})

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
