"""The load generator, against nibble and against a scripted server."""

import json
import threading
import time

import pytest
from support.command import run_nibble
from support.server import Server, free_port
from support.stub_server import StubHandler, stub_server

DIRECT = {"no_proxy": "*", "OPENAI_API_KEY": "unused"}
TOKEN = b'data: {"choices": [{"text": "a"}], "usage": null}\n\n'


def usage(tokens):
    return b'data: {"choices": [], "usage": {"completion_tokens": %d}}\n\ndata: [DONE]\n\n' % tokens


@pytest.fixture
def bench(tmp_path):
    """Gives the finished process, with the rows of its JSON file as `cases`."""

    def run(url, *flags):
        path = tmp_path / "out.json"
        done = run_nibble("bench", "serve", "--base-url", url, "--json", path, *flags, env=DIRECT)
        done.cases = json.loads(path.read_text())["cases"] if path.exists() else None
        return done

    return run


class Scripted(StubHandler):
    """Writes the pieces that the server's `script` yields for a body, and keeps the `bodies`."""

    def do_POST(self):
        body = self.read_json()
        self.server.bodies.append(body)
        self.begin_reply()
        for piece in self.server.script(body):
            self.wfile.write(piece)


def whole_reply(body):
    return [TOKEN * body["max_tokens"], usage(body["max_tokens"])]


@pytest.fixture
def scripted():
    with stub_server(Scripted, bodies=[], script=whole_reply) as server:
        yield server


def test_against_nibble(bench, tiny_model):
    cases = ["--input-len", 20, "--output-len", "1,12", "--streams", "1,3", "--vocab-size", 200]
    with Server(tiny_model, "--api-key", "secret") as server:
        assert "needs the right --api-key" in bench(server.url, *cases).stderr
        refused = bench(server.url, *cases, "--api-key", "secret", "--input-len", 5000)
        assert refused.returncode == 1 and "400" in refused.stderr and "2048" in refused.stderr
        run = bench(server.url + "/v1/", *cases, "--api-key", "secret")
    assert run.returncode == 0, run.stderr
    assert [(case["output"], case["streams"]) for case in run.cases] == [(1, 1), (1, 3), (12, 1), (12, 3)]
    for case, line in zip(run.cases, run.stdout.splitlines()[2:], strict=True):
        assert float(line.split()[3]) == pytest.approx(case["output_tokens_per_second"], abs=0.06)
        assert 0 < case["first_token_ms_p50"] <= case["first_token_ms_p90"] <= case["first_token_ms_p100"]
        assert ("gap_ms_p99" in case) == (case["output"] > 1)


def test_prompts_share_only_the_prefix_even_between_runs(bench, scripted):
    flags = ["--model", "m", "--prefix-len", 30, "--input-len", 10, "--streams", 4, "--rounds", 2]
    assert bench(scripted.url, *flags).returncode == 0
    warm_up, *prompts = (tuple(body["prompt"]) for body in scripted.bodies)
    assert len(set(prompts)) == 8 and {(len(prompt), prompt[:30]) for prompt in prompts} == {
        (40, warm_up[:30])
    }
    assert bench(scripted.url, *flags).returncode == 0
    assert scripted.bodies[-1]["prompt"][:30] != list(warm_up[:30])


def test_a_seed_keeps_the_prefix_between_runs(bench, scripted):
    prompts = []
    for seed, length in [(5, 30), (5, 40), (6, 30)]:
        flags = ["--prefix-seed", seed, "--prefix-len", length, "--input-len", 10]
        assert bench(scripted.url, "--model", "m", *flags).returncode == 0
        prompts.append(scripted.bodies[-1]["prompt"])
    assert prompts[0][:30] == prompts[1][:30] != prompts[2][:30] and prompts[0][30:] != prompts[1][30:40]


def test_streams_run_at_once(bench, scripted):
    together = threading.Barrier(5, timeout=20)

    def script(body):
        if body["max_tokens"] == 2:
            together.wait()
        return whole_reply(body)

    scripted.script = script
    assert bench(scripted.url, "--model", "m", "--streams", 5, "--output-len", 2).returncode == 0


def test_a_chunk_counts_when_it_is_whole_and_comments_do_not(bench, scripted):
    def script(body):
        yield b": waiting\r\n\r\n" + TOKEN[:9]
        time.sleep(0.1)
        yield TOKEN[9:].replace(b"\n", b"\r\n") + usage(body["max_tokens"])

    scripted.script = script
    (case,) = bench(scripted.url, "--model", "m", "--rounds", 1).cases
    assert case["first_token_ms_p50"] >= 100 and case["output_tokens_per_second"] <= 1280


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (TOKEN + usage(1), "ignore_eos"),
        (TOKEN * 8, "include_usage"),
        (b'{"choices": []}', "0 chunks"),
        (TOKEN + b'data: {"error": {"message": "out of memory"}}\n\n', "out of memory"),
        (b"data: <html>\n\n", "not JSON"),
    ],
)
def test_a_wrong_reply_gives_no_figure(bench, scripted, reply, words):
    scripted.script = lambda _: [reply]
    run = bench(scripted.url, "--model", "m")
    assert run.returncode == 1 and words in run.stderr and run.cases is None, run.stderr


def test_an_address_without_a_server_is_named(bench):
    url = f"http://127.0.0.1:{free_port()}"
    assert f"{url}/v1/models" in bench(url).stderr
    assert "must start with http://" in bench(url.removeprefix("http://")).stderr


@pytest.mark.parametrize(("milliseconds", "status"), [(1e-6, 1), (1e9, 0)])
def test_a_baseline_holds_medians_but_not_tails(bench, scripted, tmp_path, milliseconds, status):
    case = {"input": 512, "output": 128, "streams": 1}
    case |= {"first_token_ms_p50": milliseconds, "first_token_ms_p99": 1e-6}
    (tmp_path / "old.json").write_text(json.dumps({"command": "bench serve", "cases": [case]}))
    run = bench(scripted.url, "--model", "m", "--baseline", tmp_path / "old.json")
    assert run.returncode == status and ("first_token_ms_p50" in run.stderr) == bool(status)
