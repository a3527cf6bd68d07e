"""Russet's own load generator, whose workloads must have their stated sizes under SmolLM2's real tokenizer."""

import json
import os
import subprocess
import unittest
from typing import Any

from common import TIMEOUT_SECONDS, URL

# Requests, prompt tokens and output tokens, for two clients.
SIZES = {"warmup": (2, 64, 8), "prompt-logprobs": (4, 2048, 4), "score": (2, 2 * 64 * 520, 0)}


class LoadGenerator(unittest.TestCase):
    def reports(self, *flags: str) -> list[dict[str, Any]]:
        command = [os.environ["SERVER_BINARY"], "bench", "--url", URL, *flags]
        output = subprocess.check_output(command, text=True, timeout=TIMEOUT_SECONDS)
        return [json.loads(line) for line in output.splitlines()]

    def assert_sizes(self, *flags: str) -> None:
        reports = self.reports("--clients", "2", "--workload", ",".join(SIZES), *flags)
        sizes = {row["workload"]: (row["requests"], row["prompt_tokens"], row["output_tokens"]) for row in reports}
        self.assertEqual(sizes, SIZES)

    def test_over_http(self) -> None:
        self.assert_sizes()

    def test_over_grpc(self) -> None:
        self.assert_sizes("--grpc")

    def test_both_protocols_send_the_same_chats(self) -> None:
        [http], [grpc] = (self.reports("--workload", "edit", "--seed", "1", *flags) for flags in ([], ["--grpc"]))
        self.assertEqual(http["output_tokens"], 2 * 256)
        self.assertAlmostEqual(http["prompt_tokens"], 2 * 410, delta=60)
        for field in ("prompt_tokens", "output_tokens", "copied_share"):
            self.assertEqual(http[field], grpc[field], field)

    def test_every_interface_sends_a_feature_with_the_plain_requests_tokens(self) -> None:
        # The command fails if the server's counts differ between the two.
        for arguments, new_and_output in [
            ("chat-logprobs", (0, 32)),
            ("chat --api responses", (0, 32)),
            ("chat --api messages", (0, 32)),
            ("schema --grpc", (0, 32)),
            ("prompt-logprobs --api sglang", (256, 2)),
        ]:
            with self.subTest(arguments):
                [report] = self.reports("--clients", "2", "--rounds", "1", "--feature", *arguments.split())
                self.assertEqual((report["new_tokens"], report["output_tokens"]), new_and_output)
                self.assertAlmostEqual(report["ratios"][0] * report["plain_seconds"][0], report["seconds"][0], places=2)
