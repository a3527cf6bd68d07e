"""Keys, other origins, and proxies."""

import re
import tempfile
import threading
import urllib.request
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from case import CHAT, TINY, PageTest, saying
from playwright.sync_api import expect
from rig import Server, ask, configure

#: Posts a chat as a script may, and as a form may: without asking first, and without seeing the answer.
DRIVE = """(url) => Promise.all([
    {headers: {"Content-Type": "application/json"}}, {mode: "no-cors"},
].map((options) => {
    const body = JSON.stringify({messages: [{role: "user", content: "one"}], max_tokens: 1});
    return fetch(url, {method: "POST", body, ...options}).then((it) => it.status, () => "blocked");
}))"""
FRAME = """(src) => new Promise((loaded) => {
    document.body.append(Object.assign(document.createElement("iframe"), {src, onload: () => loaded()}));
})"""


def generated_tokens(server: Server) -> float:
    with urllib.request.urlopen(f"{server.url}/metrics") as response:
        (count,) = re.findall(r"^vllm:generation_tokens_total.* (\S+)$", response.read().decode(), re.MULTILINE)
    return float(count)


class Access(PageTest):
    def other_site(self) -> str:
        """The address of an empty page on another port."""
        files = partial(SimpleHTTPRequestHandler, directory=self.enterContext(tempfile.TemporaryDirectory()))
        site = self.enterContext(ThreadingHTTPServer(("127.0.0.1", 0), files))
        threading.Thread(target=site.serve_forever).start()
        self.addCleanup(site.shutdown)
        return f"http://127.0.0.1:{site.server_port}"

    def test_asks_for_the_key_until_it_is_right(self) -> None:
        page = self.open(self.serve(TINY, "--api-key=sesame"), failures=("the server responded with a status of 401",))
        key, refusal = page.get_by_label("API key"), page.get_by_text("The server refused that key")
        expect(key).to_be_focused()
        expect(refusal).to_be_hidden()
        key.fill("barley")
        key.press("Enter")
        expect(refusal).to_be_visible()
        key.fill("sesame")
        key.press("Enter")
        expect(page.get_by_role("dialog")).to_be_hidden()
        page.reload()
        self.extra = saying("open")
        ask(page, "one")
        expect(page.locator(".answer")).to_have_text("open")

    def test_another_origin_can_neither_drive_the_server_nor_frame_its_page(self) -> None:
        server, page = self.serve(), self.blank()
        page.goto(self.other_site())
        self.assertEqual(page.evaluate(DRIVE, server.url + CHAT), ["blocked", 0])
        self.assertEqual(generated_tokens(server), 0)
        page.evaluate(FRAME, server.url)
        self.assertEqual(page.frames[1].url, "chrome-error://chromewebdata/")

        page.goto(server.url)
        self.assertEqual(page.evaluate(DRIVE, server.url + CHAT), [200, 200])
        self.assertEqual(generated_tokens(server), 2)

    def test_works_under_a_proxys_prefix(self) -> None:
        server, page = self.serve(), self.blank()
        base = f"{server.url}/behind/proxy"
        page.route("**", lambda route: route.abort())
        page.route(f"{base}/**", lambda route: route.continue_(url=route.request.url.replace(base, server.url)))
        page.goto(f"{base}/")
        configure(page, {"Token limit": "3"})
        ask(page, "one")
        expect(page.locator(".facts")).to_contain_text("first after")
        expect(page.get_by_role("status")).to_have_text("Live")
