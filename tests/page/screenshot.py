"""Holds a conversation with a real model, and saves the page as docs/page.png. Run as `cargo xtask screenshot`."""

import io
import time
from concurrent.futures import ThreadPoolExecutor

from case import post
from PIL import Image, ImageDraw
from playwright.sync_api import Page, expect
from rig import DESKTOP, ROOT, TIMEOUT_MS, Server, ask, chromium, configure, serve

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = ["Describe the scene briefly.", "Which fruit is it?"]
CLIENTS = 9
LOAD_SECONDS = 48


def orchard() -> bytes:
    """An apple tree on a hill, as a PNG."""
    image = Image.new("RGB", (1536, 1024), "#bfe0f2")
    draw = ImageDraw.Draw(image)
    draw.circle((1270, 210), 115, "#f9cf4a")
    draw.ellipse((-400, 760, 1936, 1500), "#8cba55")
    draw.polygon([(570, 870), (600, 520), (680, 520), (710, 870)], "#76492a")
    for centre in [(450, 450), (640, 290), (830, 450), (640, 450)]:
        draw.circle(centre, 190, "#3f8341")
    for x, y in [(400, 440), (540, 300), (720, 240), (680, 430), (870, 420), (530, 540), (790, 550), (930, 850)]:
        draw.line((x, y, x + 8, y - 54), "#54321b", 9)
        draw.circle((x, y), 38, "#d6372b")
    file = io.BytesIO()
    image.reduce(2).save(file, "PNG")
    return file.getvalue()


def converse(page: Page) -> None:
    page.set_default_timeout(TIMEOUT_MS)
    expect(page.locator("#link")).to_have_text("Live")
    configure(page, {"Temperature": "0", "Token limit": "54"})
    page.locator("#picker").set_input_files({"name": "orchard.png", "mimeType": "image/png", "buffer": orchard()})
    expect(page.locator("#attachments img")).to_be_visible()
    for question in QUESTIONS:
        ask(page, question)


def other_client(server: Server, number: int, end: float) -> None:
    """Keeps asking for text, from a start of its own until `end`."""
    time.sleep(number * LOAD_SECONDS / CLIENTS * 0.7)
    messages = [{"role": "user", "content": "Describe an orchard in autumn."}]
    while time.monotonic() < end:
        post(server, {"messages": messages, "min_tokens": 60, "max_tokens": 60, "temperature": 0.3})


if __name__ == "__main__":
    with serve(MODEL, "--max-num-seqs=6") as server, chromium() as browser:
        page = browser.new_page(**DESKTOP, device_scale_factor=1.25)
        page.goto(server.url)
        converse(page)
        end = time.monotonic() + LOAD_SECONDS
        with ThreadPoolExecutor(CLIENTS) as clients:
            for number in range(CLIENTS):
                clients.submit(other_client, server, number, end)
            page.locator(".answer").first.locator(".token", has_text="depicts").first.hover()
            page.wait_for_timeout(LOAD_SECONDS * 1000 - 2000)
            shot = Image.open(io.BytesIO(page.screenshot()))
        shot.save(ROOT / "docs/page.png", optimize=True)
