"""Conversations: turns, progress, stopping, reasoning, images and errors."""

import base64

from case import CHAT, FIXTURES, TINY, PageTest, post, reasoning_model, saying
from playwright.sync_api import Page, expect
from rig import PHONE, ask, configure, send

REFUSED = "the server responded with a status of 400"
#: Presses Stop as soon as a token shows, before the next part of the stream can be read.
STOP_AT_FIRST_TOKEN = """() => new MutationObserver((_, observer) => {
    if (!document.querySelector(".token")) return;
    observer.disconnect();
    document.querySelector("#stop").click();
}).observe(document.body, {subtree: true, childList: true})"""


class Chat(PageTest):
    def test_turns_build_on_each_other_until_a_new_chat(self) -> None:
        server = self.serve()
        page = self.open(server)
        configure(page, {"System message": "Be brief.", "Temperature": "0", "Token limit": "12"})
        ask(page, "one")
        ask(page, "two")

        messages = [{"role": "system", "content": "Be brief."}]
        for turn, question in enumerate(["one", "two"]):
            messages.append({"role": "user", "content": question})
            self.assertEqual([{key: it[key] for key in messages[0]} for it in self.sent[turn]["messages"]], messages)
            reply = post(server, {"messages": messages, "temperature": 0, "max_tokens": 12})["choices"][0]["message"]
            self.assertEqual(page.locator(".answer").nth(turn).text_content(), reply["content"])
            messages.append({"role": "assistant", "content": reply["content"]})
        expect(page.locator(".facts").last).to_contain_text("prompt tokens cached")
        expect(page.locator(".facts").last).to_contain_text("Reached the token limit")

        page.get_by_role("button", name="New chat").click()
        expect(page.get_by_role("article")).to_have_count(0)
        page.get_by_role("button", name="Why do apples").click()
        expect(page.locator(".facts")).to_contain_text("12 tokens")
        self.assertEqual([it["content"][:6] for it in self.sent[2]["messages"]], ["Be bri", "Why do"])

    def test_the_bar_follows_the_prefill(self) -> None:
        page = self.open(self.serve(TINY, "--prefill-step-size=64"))
        self.extra = saying("done")
        # The setter sees every value, however many chunks arrive together.
        page.evaluate("""() => {
            const {get, set} = Object.getOwnPropertyDescriptor(HTMLProgressElement.prototype, "value");
            window.shown = [];
            Object.defineProperty(HTMLProgressElement.prototype, "value", {get, set(value) {
                set.call(this, value);
                shown.push(this.checkVisibility() && this.position);
            }});
        }""")
        ask(page, "lamp " * 1000)
        shown = page.evaluate("shown")
        self.assertEqual(shown, sorted(shown))
        self.assertGreater(len({position for position in shown if 0 < position < 1}), 10)
        expect(page.get_by_role("progressbar")).to_have_count(0)

    def test_stop_closes_the_stream_and_keeps_what_came(self) -> None:
        page = self.open(self.serve())
        self.extra = {"ignore_eos": True}
        page.evaluate(STOP_AT_FIRST_TOKEN)
        with page.expect_event("requestfailed", lambda request: request.url.endswith(CHAT)):
            send(page, "one")
        expect(page.locator(".facts")).to_have_text("Stopped")
        partial = page.locator(".answer").text_content()
        self.assertTrue(partial)
        self.extra = saying("next")
        ask(page, "two")
        self.assertEqual([it["content"] for it in self.sent[1]["messages"]], ["one", partial, "two"])

    def test_reasoning_is_apart_from_the_answer(self) -> None:
        server = self.serve(self.enterContext(reasoning_model()))
        page = self.open(server)
        self.extra = saying("thinking") | {"thinking_token_budget": 20}
        ask(page, "one")
        reply = post(server, self.sent[0] | {"stream": False})["choices"][0]["message"]
        self.assertTrue(reply["reasoning"])
        expect(page.locator("details .reasoning")).to_be_visible()
        self.assertEqual(page.locator(".reasoning").text_content(), reply["reasoning"])
        self.assertEqual("".join(page.locator(".answer .token").all_text_contents()), "thinking")
        ask(page, "two")
        self.assertEqual(self.sent[1]["messages"][1]["reasoning"], reply["reasoning"])

    def test_images_are_picked_pasted_and_dropped(self) -> None:
        page = self.open(self.serve(FIXTURES / "idefics3"))
        self.extra = saying("three")
        picked, removed, pasted, dropped = (
            FIXTURES / "images" / name for name in ["alpha.png", "grey.png", "grey.jpg", "lossy.webp"]
        )
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Attach images").click()
        chooser.value.set_files([picked, removed, TINY / "config.json"])
        expect(page.get_by_role("alert")).to_contain_text("config.json cannot be read as an image")
        page.get_by_role("button", name="Remove grey.png").click()
        for count, (kind, file) in enumerate([("paste", pasted), ("drop", dropped)], 2):
            hand_over(page, kind, file.read_bytes())
            expect(page.locator("#attachments img")).to_have_count(count)
        ask(page, "How many?")

        *images, text = self.sent[0]["messages"][0]["content"]
        contents = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in images]
        self.assertEqual(contents, [file.read_bytes() for file in (picked, pasted, dropped)])
        self.assertEqual(text, {"type": "text", "text": "How many?"})
        expect(page.locator(".question img")).to_have_count(3)
        expect(page.locator(".answer")).to_have_text("three")

    def test_a_text_model_is_offered_no_images(self) -> None:
        page = self.open(self.serve())
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        expect(page.get_by_role("button", name="Attach images")).to_have_count(0)
        hand_over(page, "drop", (FIXTURES / "images/grey.png").read_bytes())
        expect(page.get_by_role("alert")).to_have_text("This model does not take images.")

    def test_a_refused_message_goes_back_to_the_composer(self) -> None:
        page = self.open(self.serve(), failures=(REFUSED,))
        send(page, "lamp " * 9000)
        expect(page.get_by_role("alert")).to_contain_text("8192")
        expect(page.locator("#draft")).to_have_value("lamp " * 9000)
        self.extra = saying("fine")
        ask(page, "shorter")
        self.assertEqual(self.sent[1]["messages"], [{"role": "user", "content": "shorter"}])
        expect(page.locator("#error")).to_be_empty()

    def test_a_lost_server_is_reported(self) -> None:
        server = self.serve()
        page = self.open(server, failures=("net::ERR_",))
        expect(page.get_by_role("status")).to_have_text("Live")
        server.process.kill()
        expect(page.get_by_role("status")).to_have_text("No answer")
        send(page, "anyone?")
        expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")

    def test_a_broken_stream_keeps_its_text_and_says_why(self) -> None:
        page = self.open(self.serve())
        start = 'data: {"choices": [{"delta": {"content": "so far"}}]}\n\n'
        bodies = iter([start, start + 'data: {"error": {"message": "a step failed"}}\n\ndata: [DONE]\n\n'])
        page.route("**" + CHAT, lambda route: route.fulfill(body=next(bodies)))
        for reason in ["The connection closed before the reply was complete.", "a step failed"]:
            ask(page, "one")
            expect(page.get_by_role("alert")).to_have_text(reason)
            expect(page.locator(".reply").last).to_have_text("so far Failed", use_inner_text=True)

    def test_markup_stays_text_and_nothing_overflows_a_phone(self) -> None:
        markup = '<img src="//127.0.0.1:9/x" onerror="alert(1)"><script>alert(2)</script>&amp;' + "w" * 80
        page = self.open(self.serve(TINY, "--served-model-name", markup), PHONE, failures=(REFUSED,))
        self.extra = saying(markup)
        ask(page, markup)
        for selector in ["#model", ".question p", ".answer"]:
            self.assertEqual(page.locator(selector).text_content(), markup)
        self.extra = {"messages": [{"role": "<img src=x>", "content": ""}]}
        send(page, "again")
        expect(page.get_by_role("alert")).to_contain_text("<img src=x>")
        expect(page.locator("body script, img:not([src='page/apple.svg'])")).to_have_count(0)

        expect(page.get_by_role("status", include_hidden=True)).to_have_text("Live")
        page.locator(".token").last.tap()
        expect(page.get_by_role("tooltip")).to_be_in_viewport(ratio=1)
        sticking_out = """width => [...document.querySelectorAll("body *")]
            .filter((it) => it.getBoundingClientRect().right > width && !it.closest("svg")).map((it) => it.outerHTML)"""
        self.assertEqual(page.evaluate(sticking_out, PHONE["viewport"]["width"]), [])
        self.assertEqual(page.evaluate("document.documentElement.scrollWidth"), PHONE["viewport"]["width"])


def hand_over(page: Page, kind: str, content: bytes) -> None:
    """Pastes or drops a file."""
    dispatch = """(target, [kind, bytes]) => {
        const data = new DataTransfer();
        data.items.add(new File([Uint8Array.from(bytes)], kind));
        const Kind = kind === "paste" ? ClipboardEvent : DragEvent;
        target.dispatchEvent(new Kind(kind, {clipboardData: data, dataTransfer: data, bubbles: true}));
    }"""
    page.locator("#draft").evaluate(dispatch, [kind, list(content)])
