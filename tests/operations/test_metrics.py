"""/metrics, read by Prometheus's own parsers, against requests whose sizes are known."""

import os
import unittest
from concurrent.futures import ThreadPoolExecutor

from prometheus_client import parser
from prometheus_client.openmetrics import parser as strict_parser
from running import Russet, wait_until

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": " lamp", "max_tokens": 1000, "n": 16, "ignore_eos": True, "stream": True}

# Each histogram's number of bounds, its first and its last, in vLLM 0.33 with a context of 8,192.
BUCKETS = {
    "time_to_first_token_seconds": (22, "0.001", "2560.0"),
    "inter_token_latency_seconds": (19, "0.01", "80.0"),
    "request_time_per_output_token_seconds": (19, "0.01", "80.0"),
    "e2e_request_latency_seconds": (21, "0.3", "7680.0"),
    **{f"request_{part}_time_seconds": (21, "0.3", "7680.0") for part in ["queue", "prefill", "decode", "inference"]},
    **{f"request_{part}_tokens": (12, "1.0", "5000.0") for part in ["prompt", "generation", "max_num_generation"]},
}


class Metrics(unittest.TestCase):
    def assert_values(self, server: Russet, **expected: float) -> None:
        self.assertEqual({name: server.metric(f"vllm:{name}") for name in expected}, expected)

    def endings(self, server: Russet) -> list[float]:
        reasons = ["stop", "length", "abort", "error"]
        return [server.metric("vllm:request_success_total", finished_reason=reason) for reason in reasons]

    def test_both_parsers_find_vllms_labels_and_buckets_under_any_model_name(self) -> None:
        name = 'a "b"\\n\n# EOF\n{é}'
        server = self.enterContext(Russet("--served-model-name", name))
        with server.send("/metrics") as reply:
            self.assertTrue(reply.headers["Content-Type"].startswith("application/openmetrics-text"))
        for module in [parser, strict_parser]:
            families = module.text_string_to_metric_families(server.metrics_text())
            samples = [sample for family in families for sample in family.samples]
            self.assertEqual({(each.labels["model_name"], each.labels["engine"]) for each in samples}, {(name, "0")})
            for histogram, expected in BUCKETS.items():
                *bounds, last = (each.labels["le"] for each in samples if each.name == f"vllm:{histogram}_bucket")
                self.assertEqual(((len(bounds), bounds[0], bounds[-1]), last), (expected, "+Inf"), histogram)

    def test_counts_equal_what_was_asked_for(self) -> None:
        server = self.enterContext(Russet("--speculation", "off"))
        for max_tokens in [5, 8]:
            server.post(COMPLETIONS, {"prompt": " lamp" * 100, "max_tokens": max_tokens, "ignore_eos": True})
        stopping = {"max_new_tokens": 9, "stop_token_ids": [7], "logit_bias": {"7": 100}}
        server.post("/generate", {"input_ids": [20] * 30, "sampling_params": stopping})
        server.post("/v1/score", {"query": [21] * 9, "items": [[22]], "label_token_ids": [5]})

        self.assertEqual(self.endings(server), [1, 3, 0, 0])
        self.assert_values(server, prompt_tokens_total=240, prefix_cache_queries_total=240)
        self.assert_values(server, prompt_tokens_cached_total=99, prefix_cache_hits_total=99)
        self.assert_values(server, generation_tokens_total=14, request_generation_tokens_sum=14)
        self.assert_values(server, request_prompt_tokens_sum=240, inter_token_latency_seconds_count=4 + 7)
        self.assert_values(server, **{f"{name}_count": 4 for name in BUCKETS if name != "inter_token_latency_seconds"})
        self.assertEqual(server.metric("vllm:request_prompt_tokens_bucket", le="50.0"), 2)

        parts = ["queue", "prefill", "decode", "inference"]
        queue, prefill, decode, inference = (server.metric(f"vllm:request_{part}_time_seconds_sum") for part in parts)
        self.assertAlmostEqual(prefill + decode, inference)
        self.assertAlmostEqual(server.metric("vllm:inter_token_latency_seconds_sum"), decode)
        self.assertLess(queue + prefill, server.metric("vllm:time_to_first_token_seconds_sum"))
        self.assertLess(queue + inference, server.metric("vllm:e2e_request_latency_seconds_sum"))

    def test_the_load_rises_and_falls_with_a_request_that_is_abandoned(self) -> None:
        # A real model, so that no choice comes near its end.
        server = self.enterContext(Russet("--max-num-seqs", "3", "--max-queued-seqs", "13", model=os.environ["MODEL"]))
        with server.send(COMPLETIONS, ENDLESS):
            wait_until(lambda: server.metric("vllm:generation_tokens_total") > 5)
            self.assert_values(server, num_requests_running=3, num_requests_waiting=13)
            self.assertTrue(0 < server.metric("vllm:kv_cache_usage_perc") < 1)
            with server.send(COMPLETIONS, ENDLESS) as refused:
                self.assertEqual(refused.status, 429)
        wait_until(lambda: server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting") == 0)
        wait_until(lambda: self.endings(server) == [0, 0, 16, 0])
        self.assertEqual(server.metric("russet:overload_refusals_total"), 1)
        # What is only cached is free to a router.
        self.assertGreater(server.metric("russet:cache_used_bytes"), 0)
        self.assert_values(server, kv_cache_usage_perc=0, e2e_request_latency_seconds_count=0)

    def test_drafts_add_up_to_those_in_the_replies(self) -> None:
        server = self.enterContext(Russet())
        body = {"prompt": " lamp" * 50, "max_tokens": 200, "logit_bias": {"7": 100}}
        with ThreadPoolExecutor() as pool:
            timings = [reply["timings"] for reply in pool.map(lambda _: server.post(COMPLETIONS, body), range(2))]
        drafted, accepted = (sum(each[key] for each in timings) for key in ["draft_n", "draft_n_accepted"])
        self.assert_values(server, spec_decode_num_draft_tokens_total=drafted, generation_tokens_total=400)
        self.assert_values(server, spec_decode_num_accepted_tokens_total=accepted)
        self.assertTrue(0 < server.metric("vllm:spec_decode_num_drafts_total") <= accepted)
        # The tokens of one step come together.
        self.assertLessEqual(server.metric("vllm:inter_token_latency_seconds_count"), 400 - accepted)
