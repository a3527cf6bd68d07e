"""Real servers and a real browser. `cargo xtask ci page` builds the server and runs the tests."""

import os
import re
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, expect, sync_playwright

ROOT = Path(__file__).parents[2]
TIMEOUT_MS = 120_000
DESKTOP: dict[str, Any] = {"viewport": {"width": 1200, "height": 720}}
PHONE: dict[str, Any] = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}

expect.set_options(timeout=TIMEOUT_MS)


@dataclass
class Server:
    url: str
    process: subprocess.Popen[str]


@contextmanager
def serve(model: Path | str, *flags: str) -> Iterator[Server]:
    command = [os.environ["SERVER_BINARY"], "serve", str(model), "--host=127.0.0.1", "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            log = ""
            while not (listening := re.search(r"listening on (http://[\d.:]+)", log)):
                line = process.stderr.readline()
                assert line, f"the server did not start:\n{log}"
                log += line
            # A full pipe would stall the server.
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield Server(listening[1], process)
        finally:
            process.kill()


@contextmanager
def chromium() -> Iterator[Browser]:
    program = shutil.which("chromium")
    assert program, "these tests need `chromium` on the PATH"
    with sync_playwright() as playwright:
        with playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"]) as browser:
            yield browser


def send(page: Page, text: str) -> None:
    page.get_by_role("textbox", name="Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def ask(page: Page, text: str) -> None:
    """Sends `text`, and waits for the whole reply."""
    finished = page.locator(".reply[aria-busy=false]")
    count = finished.count()
    send(page, text)
    expect(finished).to_have_count(count + 1)
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def configure(page: Page, settings: dict[str, str]) -> None:
    page.get_by_role("button", name="Settings").click()
    for label, value in settings.items():
        page.get_by_label(label).fill(value)
    page.keyboard.press("Escape")
