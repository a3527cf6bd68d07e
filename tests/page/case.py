"""What every test of the page checks, and the tiny models that they talk to."""

import json
import shutil
import tempfile
import unittest
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, Route
from rig import DESKTOP, ROOT, TIMEOUT_MS, Server, chromium, serve

FIXTURES = ROOT / "tests/fixtures"
TINY = FIXTURES / "tiny"
CHAT = "/v1/chat/completions"


def saying(text: str) -> dict[str, Any]:
    """Request fields that make a model with random weights write `text`."""
    return {"structured_outputs": {"choice": [text]}, "seed": 1}


def post(server: Server, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(server.url + CHAT, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=TIMEOUT_MS / 1000) as response:
        return json.load(response)


@contextmanager
def reasoning_model() -> Iterator[Path]:
    """The tiny model with a template that opens reasoning, and with `</think>` in place of its last token."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(TINY, Path(scratch) / "model")
        shutil.copy(FIXTURES / "chat/templates/reasoning.jinja", folder / "chat_template.jinja")
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        _, last = tokenizer["model"]["vocab"].popitem()
        tokenizer["model"]["merges"].pop()
        marker = {"id": last, "content": "</think>", "special": False}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | marker)
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        yield folder


class PageTest(unittest.TestCase):
    """Fails if the page logs an error that the test does not expect, or sends a request to another origin."""

    browser: Browser

    @classmethod
    def setUpClass(cls) -> None:
        cls.browser = cls.enterClassContext(chromium())

    def serve(self, model: Path = TINY, *flags: str) -> Server:
        return self.enterContext(serve(model, "--threads=1", *flags))

    def blank(self, look: dict[str, Any] = DESKTOP) -> Page:
        context = self.enterContext(self.browser.new_context(**look))
        context.set_default_timeout(TIMEOUT_MS)
        return context.new_page()

    def open(self, server: Server, look: dict[str, Any] = DESKTOP, failures: tuple[str, ...] = ()) -> Page:
        """The page of `server`. `failures` are the starts of the reasons for which its requests may fail."""
        page = self.blank(look)
        #: Fields that are added to the page's chat requests on their way.
        self.extra: dict[str, Any] = {}
        #: Those requests, as the server got them.
        self.sent: list[Any] = []
        page.route("**" + CHAT, self.forward)

        expected = tuple(f"Failed to load resource: {failure}" for failure in failures)
        errors: list[str] = []
        urls: list[str] = []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda it: errors.extend([it.text] if it.type == "error" else []))
        page.on("request", lambda request: urls.append(request.url))

        def check() -> None:
            self.assertEqual([error for error in errors if not error.startswith(expected)], [])
            self.assertEqual([url for url in urls if not url.startswith((f"{server.url}/", "data:"))], [])

        self.addCleanup(check)
        page.goto(server.url)
        return page

    def forward(self, route: Route) -> None:
        self.sent.append(json.loads(route.request.post_data or "") | self.extra)
        route.continue_(post_data=json.dumps(self.sent[-1]))
