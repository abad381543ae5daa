"""The page at `/`, in a real browser."""

import json
from http.client import HTTPConnection
from itertools import pairwise

import pytest
from support.actor import chain_checkpoint
from support.browser import CHROMIUM, Browser, Tab
from support.server import Server
from support.stub_server import StubHandler, stub_server
from support.tokenizer import TOKEN_COUNT, TURN_END, add_words

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>&amp;'
KEY = "sésame"
TEMPLATE = """{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}
{%- if enable_thinking is false %}[terse]</think>
{%- elif messages[-1].content == 'ponder' %}[ponder]<think>
{%- else %}[answer]<think>{% endif %}"""
SCRIPTS = [
    ["[answer]<think>", "<b>Think</b>", " first.</think>", MARKUP, "\n  Köln 😀", None],
    ["[terse]</think>", "No thoughts.\n```html\n  <i>\n", "```\nDone.", None],
    ["[ponder]<think>", "On ", "and on. ", "On "],  # without end
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    words = dict.fromkeys(word for script in SCRIPTS for word in script if word)
    ids = {word: i for i, word in enumerate(words, TOKEN_COUNT)}
    successors = {ids[a]: ids.get(b, TURN_END) for script in SCRIPTS for a, b in pairwise(script)}
    checkpoint = chain_checkpoint(successors, vocab_size=TOKEN_COUNT + len(ids))
    return add_words(checkpoint.write(tmp_path_factory.mktemp("page"), chat_template=TEMPLATE), ids)


def serve(model, *flags):
    flags = ["--max-model-len", 1 << 18, "--kv-cache-memory-bytes", "100M", "--threads", 1, *flags]
    return Server(model, "--reasoning-parser", "glm45", "--served-model-name", MARKUP * 3, *flags)


@pytest.fixture(scope="module")
def server(model):
    drafts = '{"method": "ngram", "num_speculative_tokens": 3}'
    with serve(model, "--speculative-config", drafts, "--kv-offloading-size", 0.01) as server:
        yield server
    assert server.process.returncode == 0, server.log


@pytest.fixture(scope="module")
def browser():
    with Browser() as browser:
        yield browser


@pytest.fixture
def tab(browser, server):
    with Tab(browser, server.url) as tab:
        tab.wait_for("#model-name", "<img")
        yield tab
        assert all(request["url"].startswith(server.url + "/") for request in tab.requests())


def sent_messages(tab):
    bodies = [request["postData"] for request in tab.requests() if request["method"] == "POST"]
    return [(message["role"], message["content"]) for message in json.loads(bodies[-1])["messages"]]


def test_the_dashboard_follows_the_server(tab, server):
    assert tab.texts("#tiers .row > :first-child") == ["Device", "Host"]
    prompt = "marmalade " * 123 + "[ponder]<think>"
    usage = [server.complete(prompt, max_tokens=77, temperature=0) for _ in range(2)][1]["usage"]
    server.post("/v1/responses", {"model": "marmalade"})
    tab.wait_for("#requests", "error 404")
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    row = tab.texts("#requests tr:nth-child(2) td")
    assert row[1:5] + row[-1:] == ["/v1/completions", "1,231", f"{cached:,}", "77", "length"]

    drafts = server.get("/stats").json()["drafts"]
    assert f"Tokens a step\n{1 + drafts['accepted'] / drafts['entries']:.3g}" in tab.text("#drafts")
    assert f"gain\n{drafts['plain_seconds'] / drafts['seconds']:.2f}×" in tab.text("#drafts")
    assert len(tab.texts(".columns > div")) == 3
    tab.wait("document.querySelector('#first-token-chart circle')")
    for chart in "#output-chart", "#prefill-chart":
        tab.wait(f"document.querySelector('{chart} polyline').getBBox().height > 40")
    assert not any(word in tab.text("body") for word in ("marmalade", "On and on", "NaN", "undefined"))
    assert tab.problems() == []


def test_a_chat_shows_thinking_and_keeps_text_as_text(tab):
    tab.enter("#message", MARKUP)
    tab.wait_for(".assistant .note", "5 tokens")
    answer = MARKUP + "\n  Köln 😀"
    assert tab.texts("#turns .text") == [MARKUP, answer]
    tab.click("summary")
    assert tab.text("details .text") == "<b>Think</b> first."
    assert tab.text("#model-name") == MARKUP * 3 and tab.evaluate("window.ran") is None

    tab.click("#think")
    tab.enter("#message", "Again")
    tab.wait_for("#turns", "Done.")
    assert tab.texts("#turns pre") == ["  <i>"] and "`" not in tab.text("#turns")
    assert sent_messages(tab) == [("user", MARKUP), ("assistant", answer), ("user", "Again")]
    assert len(tab.texts("details")) == 1

    tab.click("#clear")
    tab.enter("#message", "Anew")
    tab.wait_for(".assistant .note", "tokens")
    assert sent_messages(tab) == [("user", "Anew")] and tab.problems() == []


def test_thinking_streams_until_it_is_stopped(tab):
    tab.enter("#message", "ponder")
    tab.wait_for("details .text", "On and on. On and on.")
    tab.click("#stop")
    tab.wait_for(".assistant .note", "Stopped.")
    tab.wait_for("#requests tr:first-child", "cancelled")
    assert tab.texts("#composer button") == ["Send"] and tab.problems() == []


def test_the_policy_forbids_markup_and_inline_scripts(tab):
    attempt = "try { document.body.innerHTML = '<b>'; } catch (error) { error.message }"
    assert "TrustedHTML" in tab.evaluate(attempt)
    attempt = "try { document.createElement('script').text = '1'; } catch (error) { error.message }"
    assert "TrustedScript" in tab.evaluate(attempt)


def test_it_fits_any_screen_and_follows_the_colour_scheme(tab):
    tab.enter("#message", "x" * 300)
    tab.wait_for("#requests", "stop")
    for width in 320, 730, 1110, 2560:
        tab.resize(width, 800)
        cards = "[...document.querySelectorAll('html, .card, #turns, #figures b')]"
        tab.wait(f"{cards}.every(e => e.scrollWidth <= e.clientWidth)")
    for scheme in "light", "dark":
        tab.prefer(scheme)
        colours = [
            f"getComputedStyle(document.body).{name}.match(/\\d+/)[0]" for name in ("color", "background")
        ]
        assert tab.evaluate(f"+{colours[0]} > +{colours[1]}") == (scheme == "dark")


def test_the_key_a_refusal_and_a_server_that_ends(browser, model):
    flags = ["--api-key", KEY, "--root-path", "/llm", "--max-model-len", 100]
    with serve(model, *flags) as server, Tab(browser, server.url + "/llm") as tab:
        tab.enter("#key", "wrong")
        tab.wait_for("#login-note", "refused")
        assert tab.texts("main") == [] and "<img" not in tab.text("body")
        tab.enter("#key", KEY)
        tab.wait_for("#model", "llama")
        tab.evaluate("window.old = true")
        tab.call("Page.reload")
        tab.wait("!window.old")

        tab.enter("#message", "x" * 200)
        tab.wait_for(".assistant .failed", "maximum context length")
        assert tab.evaluate("document.getElementById('message').value") == "x" * 200
        urls = [request["url"] for request in tab.requests()]
        assert all(url.startswith(server.url + "/llm") for url in urls)
        server.stop()
        tab.wait_for("#connection", "No connection")


def test_it_works_behind_a_proxy_that_strips_a_prefix(browser, server):
    class Proxy(StubHandler):
        def do_GET(self):
            if not self.path.startswith("/behind/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            upstream = HTTPConnection("127.0.0.1", server.port)
            upstream.request(self.command, self.path.removeprefix("/behind"), body, dict(self.headers))
            reply = upstream.getresponse()
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(reply.read())
            upstream.close()

        do_POST = do_GET

    with stub_server(Proxy) as proxy, Tab(browser, f"{proxy.url}/behind/") as tab:
        tab.enter("#message", "Hello")
        tab.wait_for("#turns", "Köln")
        assert tab.problems() == []
