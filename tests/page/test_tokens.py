"""Shading and alternatives, against the logprobs of the same request unstreamed."""

import math
import re
from itertools import accumulate
from typing import Any

from case import PageTest, post, saying
from playwright.sync_api import Page, expect
from rig import ask

#: The tiny model has no token for any of the characters beyond ASCII.
TEXT = "a lamp é€🍎\nend"


class Tokens(PageTest):
    def setUp(self) -> None:
        server = self.serve()
        self.page: Page = self.open(server)
        self.extra = saying(TEXT)
        ask(self.page, "one")
        self.tokens = post(server, self.sent[0] | {"stream": False})["choices"][0]["logprobs"]["content"]

    def behind(self, start: int, end: int) -> list[Any]:
        """The tokens that hold any of these bytes of the text."""
        ends = accumulate(len(token["bytes"]) for token in self.tokens)
        return [
            it for it, stop in zip(self.tokens, ends, strict=True) if stop > start and stop - len(it["bytes"]) < end
        ]

    def test_each_run_has_the_probability_and_alternatives_of_its_tokens(self) -> None:
        runs, end = [], 0
        for span in self.page.locator(".token").all():
            text = span.text_content() or ""
            start = TEXT.encode().index(text.encode(), end)
            end = start + len(text.encode())
            tokens = self.behind(start, end)
            runs.append((text, len(tokens)))
            probability = float(span.evaluate("it => it.style.getPropertyValue('--probability')"))
            self.assertAlmostEqual(math.log(probability), sum(token["logprob"] for token in tokens), places=4)

            span.focus()
            lists = self.page.get_by_role("tooltip").locator("ol").all()
            for shown, token in zip(lists, tokens, strict=True):
                shares = [math.exp(other["logprob"]) for other in token["top_logprobs"]]
                self.assertEqual(shown.locator("span").all_text_contents()[:5], [f"{it:.1%}" for it in shares])
                self.assertEqual(shown.locator("[aria-current]").count(), 1)
        self.assertEqual(self.page.locator(".answer").text_content(), TEXT)
        self.assertEqual("".join(text for text, _ in runs).replace(" ", ""), TEXT.replace(" ", ""))
        self.assertLessEqual({("é", 2), ("€", 3), ("🍎", 4)}, set(runs))

    def test_alternatives_follow_the_pointer_and_the_keys(self) -> None:
        page, chosen = self.page, self.page.get_by_role("tooltip").locator("[aria-current] code")
        page.locator(".token", has_text="€").hover()
        expect(chosen).to_have_text([r"\xe2", r"\x82", r"\xac"])
        page.get_by_role("heading", name="Russet").hover()
        expect(page.get_by_role("tooltip")).to_be_hidden()

        for key, place in [("Shift+Tab", 0), ("ArrowRight", 1), ("End", -1), ("ArrowLeft", -2), ("Home", 0)]:
            page.keyboard.press(key)
            expect(page.locator(".token").nth(place)).to_be_focused()
            expect(page.locator(".token").nth(place)).to_have_attribute("aria-describedby", "alternatives")
        page.keyboard.press("Escape")
        expect(page.get_by_role("tooltip")).to_be_hidden()

    def test_shading_can_be_turned_off(self) -> None:
        # Next to impossible, so it has the full shade.
        expect(self.page.locator(".token", has_text="🍎")).to_have_css("background-color", re.compile(r"/ 0\.8\)"))
        self.page.get_by_role("button", name="Settings").click()
        self.page.get_by_label("Shade tokens").uncheck()
        self.page.keyboard.press("Escape")
        ask(self.page, "two")
        self.assertNotIn("logprobs", self.sent[1])
        self.assertEqual(self.page.locator(".answer").last.inner_html(), TEXT)
