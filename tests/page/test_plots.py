"""The plots, against what the server told its clients."""

import http.client
import json
import re
from contextlib import closing

from case import CHAT, TINY, PageTest, post
from playwright.sync_api import expect

BARS = re.compile("M")
#: Headless tabs are always visible, so this stands in for the browser. It counts polls as they start, and returns once
#: the page waits to be shown.
HIDE = """() => {
    Object.defineProperty(document, "hidden", {value: true, configurable: true});
    const fetch = window.fetch;
    window.polls = 0;
    window.fetch = (...parts) => (polls++, fetch(...parts));
    const listen = document.addEventListener;
    return new Promise((waits) => document.addEventListener = (...parts) => waits(listen.apply(document, parts)));
}"""


class Plots(PageTest):
    def test_cache_hits_and_drafts_match_the_replies(self) -> None:
        server = self.serve(TINY, "--served-model-name", 'a "name"} 7')
        page = self.open(server)
        expect(page.get_by_role("status")).to_have_text("Live")
        messages = [{"role": "user", "content": " lamp" * 100}]
        # A reply of one token, repeated, is one that prompt lookup guesses.
        request = {"messages": messages, "max_tokens": 200, "allowed_token_ids": [70]}
        usages = [post(server, request)["usage"] for _ in range(2)]

        read = sum(usage["prompt_tokens"] for usage in usages)
        cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
        accepted, rejected = (
            sum(usage["completion_tokens_details"][f"{kind}_prediction_tokens"] for usage in usages)
            for kind in ["accepted", "rejected"]
        )
        drafted = accepted + rejected
        expect(page.locator("#hits p")).to_have_text(f"{cached / read:.0%} of {read} prompt tokens")
        expect(page.locator("#acceptance p")).to_have_text(f"{accepted / drafted:.0%} of {drafted} drafted tokens")
        for plot in ["throughput", "hits", "acceptance"]:
            expect(page.locator(f"#{plot} .front")).to_have_attribute("d", BARS)

    def test_the_queue_and_throughput_are_live(self) -> None:
        server = self.serve(TINY, "--max-num-seqs=1")
        page = self.open(server)
        request = {"messages": [{"role": "user", "content": "one"}], "ignore_eos": True, "n": 100}
        with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
            connection.request("POST", CHAT, json.dumps(request), {"Content-Type": "application/json"})
            expect(page.locator("#queue p")).to_have_text(re.compile(r"^[1-9]\d waiting, 1 running"))
            expect(page.locator("#queue .behind")).to_have_attribute("d", BARS)
            expect(page.locator("#throughput b")).to_have_text(re.compile("^[1-9]"))
        expect(page.locator("#queue p")).to_have_text("0 waiting, 0 running")
        expect(page.locator("#throughput b")).to_have_text("0")

    def test_a_hidden_page_does_not_poll(self) -> None:
        page = self.open(self.serve())
        expect(page.get_by_role("status")).to_have_text("Live")
        page.clock.install()
        page.evaluate(HIDE)
        page.clock.run_for("01:00")
        self.assertEqual(page.evaluate("polls"), 0)
        with page.expect_request("**/metrics"):
            page.evaluate("delete document.hidden; document.dispatchEvent(new Event('visibilitychange'))")
