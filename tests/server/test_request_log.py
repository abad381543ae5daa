"""The log's line for each request, and the flags that add prompts and replies to the log."""

import json
import re
import signal

import pytest
from support.server import Server, refused_start, until
from support.wire import ENDLESS, connect, post_bytes, read_until, wait_for_load

LINE = re.compile(
    r"POST (?P<path>\S+) 200: (?P<id>\S+), (?P<prompt>\d+) tokens in \((?P<cached>\d+) cached\), "
    r"(?P<output>\d+) out; first token in (?P<first>[\d.]+) s, (?:(?P<speed>[\d.]+) tokens/s, )?"
    r"(?P<seconds>[\d.]+) s in all; (?P<ending>.+)"
)
SECRET = "marmalade"
HOSTILE = 'a"\\\r\nERROR 01-01 00:00:00 forged\x1b[2J\x7f\x85\x9b\u2028\u202e\0é😀'
EVERYTHING = ["--enable-log-requests", "--enable-log-outputs", "--log-level", "DEBUG"]


def last_request(server):
    return [line for line in server.log.splitlines() if " POST " in line][-1]


def logged(server, head):
    """The values on the lines that have `head`, each joined from its parts."""
    values, goes_on = [], False
    for line in server.log.splitlines():
        if head in line:
            part = json.JSONDecoder().raw_decode(line.split(head)[1].replace("\\x7f", "\x7f"))[0]
            values.append(values.pop() + part if goes_on else part)
            goes_on = line.endswith(" ...")
    return values


@pytest.fixture(scope="module")
def talkative(reciter_model):
    with Server(reciter_model, "--max-model-len", 16384, *EVERYTHING) as server:
        yield server
    assert server.process.returncode == 0, server.log


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"max_tokens": 99}, "stop"),
        ({"max_tokens": 1}, "length"),
        ({"max_tokens": 99, "n": 3, "stop": "ok"}, "stop"),
        ({"max_tokens": 4, "prompt": ["\n", "o"]}, "length, stop"),
    ],
)
def test_the_line_agrees_with_the_usage(reciter, stream, streamed, fields, ending):
    body = {"prompt": "a line to find in the cache. " * 9 + "\n", "temperature": 0, **fields}
    reciter.complete(**body)
    if streamed:
        reply = stream(reciter, "/v1/completions", **body, stream_options={"include_usage": True})[-1]
    else:
        reply = reciter.complete(**body)
    line, usage = LINE.search(last_request(reciter)), reply["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert cached > 0 or "prompt" in fields
    counts = [int(line[name]) for name in ("prompt", "cached", "output")]
    assert counts == [usage["prompt_tokens"], cached, usage["completion_tokens"]]
    assert (line["id"], line["ending"]) == (reply["id"], ending)
    assert reciter.log.count(reply["id"]) == 1
    assert float(line["first"]) <= float(line["seconds"])
    assert fields["max_tokens"] > 1 or line["speed"] is None


def test_the_speed_is_that_of_decoding(one_slot):
    one_slot.complete("\n", max_tokens=4000, ignore_eos=True)
    line = LINE.search(last_request(one_slot))
    decoding = 3999 / float(line["speed"])
    assert 0 < decoding <= float(line["seconds"]) - float(line["first"]) + 0.002


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": SECRET}]}),
        ("/v1/messages", {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 99}),
        ("/v1/responses", {"input": SECRET}),
    ],
)
def test_every_api_has_a_line_without_text(reciter, path, body):
    assert reciter.post(path, {**body, "temperature": 0}).text.count("ok!")
    line = LINE.search(last_request(reciter))
    assert (line["path"], line["ending"]) == (path, "stop")
    assert SECRET not in reciter.log and "ok!" not in reciter.log


def test_a_refusal_has_its_reason(reciter):
    for body in {"prompt": "a" * 600}, {"prompt": "a", "top_p": 7}, {"prompt": "a", "model": "other"}:
        reply = reciter.post("/v1/completions", body)
        assert last_request(reciter).endswith(f" {reply.status_code}: {reply.json()['error']['message']}")
    assert reciter.post("/v1/responses", {"input": "a" * 600, "stream": True}).status_code == 200
    assert " 400: This model's maximum context length" in last_request(reciter)


def test_a_reason_that_quotes_a_prompt_is_cut_unless_debugging(tiny_model, talkative):
    broken = f'{{"prompt": {SECRET}}}'
    template = "{{ raise_exception(messages[0].content) if messages[0].content == 'marma' ~ 'lade' }}hi"
    with Server(tiny_model, "--chat-template", template, "--enable-log-requests") as server:
        assert SECRET in server.post("/v1/completions", data=broken).text
        assert "400: The body must be a JSON object" in last_request(server)
        for path in "/v1/chat/completions", "/v1/messages", "/tokenize":
            body = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 1}
            assert SECRET in server.post(path, body).text
            assert last_request(server).endswith("400: messages: the chat template failed")
    assert SECRET not in server.log
    talkative.post("/v1/completions", data=broken)
    assert SECRET in last_request(talkative) and logged(talkative, "JSON body: ")[-1] == broken


def test_requests_that_do_not_finish(one_slot):
    with connect(one_slot) as running:
        running.sendall(post_bytes({**ENDLESS, "stream": True}))
        read_until(running, b"data: ")
        with connect(one_slot) as waiting:
            waiting.sendall(post_bytes(ENDLESS))
            until(lambda: one_slot.get("/stats").json()["waiting"])
        wait_for_load(one_slot, 1)
        left = r"cancelled: cmpl-\w+, 1 tokens in, 0 out; [\d.]+ s in all; the client left$"
        assert re.search(left, last_request(one_slot))
        one_slot.process.send_signal(signal.SIGINT)
        one_slot.process.wait(60)
    assert re.search(r"503: cmpl-.* tokens/s, .*; The server is shutting down.$", last_request(one_slot))


def test_idle_prefixes_do_not_read_as_an_empty_cache(one_slot):
    one_slot.complete("a" * 100, max_tokens=1)
    one_slot.stop()
    assert "cache 0% in use; prefixes: device <1%" in one_slot.log


def test_logged_requests_have_settings_but_no_text(reciter_model):
    with Server(reciter_model, "--enable-log-requests", "--max-model-len", 512) as server:
        reply = server.complete(SECRET + "\n", temperature=0.25, seed=-5, stop=SECRET, max_tokens=20)
    settings = re.search(f"Received request {reply['id']}: params: (.*)", server.log)[1].split(", ")
    assert {"temperature=0.25", "seed=-5", "max_tokens=20", "stop_strings=1"} <= set(settings)
    assert SECRET not in server.log and "Generated" not in server.log and "effect" not in server.log


def test_outputs_need_requests(tiny_model):
    assert "needs --enable-log-requests" in refused_start(tiny_model, "--enable-log-outputs")


def test_prompts_and_outputs_are_logged_whole(talkative):
    prompt = (HOSTILE + "x" * 200) * 30
    fields = {"max_tokens": 3000, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
    reply = talkative.complete([prompt + "\n", "o"], **fields)
    name = reply["id"]
    assert logged(talkative, f"Request {name}-0 details: prompt: ") == [prompt + "\n"]
    assert json.loads(logged(talkative, f"Request {name} JSON body: ")[0])["prompt"][0] == prompt + "\n"
    for i, choice in enumerate(reply["choices"]):
        assert logged(talkative, f"{name}-{i} details: prompt_token_ids: ") == [choice["prompt_token_ids"]]
        assert logged(talkative, f"Generated response {name}-{i}: output: ") == [choice["text"]]
        assert logged(talkative, f"{name}-{i} details: output_token_ids: ") == [choice["token_ids"]]


def test_a_stream_is_logged_by_chunks_and_whole(talkative, stream):
    chunks = stream(talkative, "/v1/completions", prompt="\n", max_tokens=99, temperature=0)
    name = chunks[0]["id"]
    deltas = logged(talkative, f"{name} (streaming delta): output: ")
    assert len(deltas) > 9 and "".join(deltas) == "Why ñ€ok!"
    assert f'{name} (streaming complete): output: "Why ñ€ok!", finish_reason: stop' in talkative.log


def test_the_length_and_the_deltas_can_be_limited(reciter_model, stream):
    flags = [*EVERYTHING, "--max-log-len", 5, "--no-enable-log-deltas", "--max-model-len", 512]
    with Server(reciter_model, *flags) as server:
        stream(server, "/v1/completions", prompt="éééééé\n", max_tokens=99, temperature=0)
    assert logged(server, "prompt: ") == ["ééééé"] and logged(server, "output: ") == ["Why ñ"]
    assert [len(ids) for ids in logged(server, "token_ids: ")] == [5, 5]


def test_text_forges_no_line_and_drives_no_terminal(talkative):
    talkative.complete(HOSTILE, request_id=HOSTILE.replace("\0", "") * 4)
    talkative.post("/v1/completions", {"prompt": "a", "model": HOSTILE.replace("\0", "")})
    with connect(talkative) as client:
        client.sendall(b"GET /version HTTP/1.1\r\nOrigin: http://a\x9b2J\xff\x1b[0m\r\n\r\n")
        read_until(client, b" 403 ")
    log = talkative.log
    assert r"http://a\x9b2J\xff\x1b[0m" in log and r"\u2028\u202e" in log
    for line in log.split("\n")[:-1]:
        assert re.match(r"(DEBUG|INFO|WARNING) \d\d-", line) and line.isprintable()
