"""The workloads of agents, against nibble and against a scripted server."""

import csv
import json
import threading
import time

import pytest
from support.command import run_nibble
from support.server import Server
from support.stub_server import StubHandler, stub_server


@pytest.fixture
def suite(tmp_path):
    """Gives the finished process, with the figures of its JSON file as `values`."""

    def run(url, line):
        path = tmp_path / "out.json"
        path.unlink(missing_ok=True)
        done = run_nibble(
            "bench", "suite", "--base-url", url, "--json", path, *line.split(), env={"no_proxy": "*"}
        )
        cases = json.loads(path.read_text())["cases"] if path.exists() else []
        done.values = {case["work"]: case["value"] for case in cases}
        return done

    return run


class Scripted(StubHandler):
    """Answers as vLLM does. Every fourth token of a prompt's reply counts as a step with drafts."""

    def do_GET(self):
        if self.path == "/v1/models":
            self.reply(json.dumps({"data": [{"id": "m", "max_model_len": self.server.length}]}))
        elif self.server.drafts is None:
            self.send_error(404)
        else:
            name, half = "vllm:spec_decode_num_drafts", self.server.drafts / 2
            lines = [f'{name}_total{{engine="{engine}",model_name="a b"}} {half}' for engine in (0, 1)]
            self.reply("\n".join([f"# TYPE {name}_total counter", *lines, f"{name}_created 1.7e9"]))

    def do_POST(self):
        body = self.read_json()
        self.server.requests.append((body["prompt"], body["max_tokens"]))
        if self.server.drafts is not None:
            self.server.drafts += len(body["prompt"]) * (body["max_tokens"] // 4)
        self.server.work(body["max_tokens"])
        usage = {"completion_tokens": len(body["prompt"]) * body["max_tokens"]}
        self.reply(json.dumps({"usage": usage | self.server.usage}))


@pytest.fixture
def scripted():
    with stub_server(
        Scripted, requests=[], usage={}, length=9000, drafts=None, work=lambda tokens: None
    ) as server:
        yield server


def table(run):
    assert run.returncode == 0, run.stderr
    return dict(line.rsplit(maxsplit=1) for line in run.stdout.splitlines()[1:])


def test_against_nibble(suite, tiny_model, tmp_path):
    line = "--decode 1,2x100 --prefill 64,4K --turn 20x1K --agents 2x2x50 --output-len 400 --vocab-size 200"
    with Server(tiny_model) as server:
        assert "the server drafts" in suite(server.url, "--decode 1x8 --vocab-size 200 --rounds 1").stderr
        assert "no drafts of a fixed depth" in suite(server.url, "--step 1x100 --vocab-size 200").stderr
    with Server(tiny_model, "--spec-method", "none") as server:
        run = suite(server.url, f"{line} --csv {tmp_path}/out.csv")
        assert "no drafts" in suite(server.url, "--step 1x100 --vocab-size 200").stderr
        assert "HTTP status 400" in suite(server.url, "--prefill 8").stderr
    assert list(table(run)) == [
        "decode 1 x 100, tokens/s",
        "decode 2 x 100, tokens/s",
        "prefill 64, ms",
        "20 new after 1K cached, ms",
        "2 agents x 2 turns from 50, s",
    ]
    (warning,) = run.stderr.splitlines()
    assert "Leaving out prefill 4096, ms" in warning and "2048" in warning
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert {row["work"]: float(row["value"]) for row in rows} == pytest.approx(run.values, rel=1e-5)
    for work, value in run.values.items():
        assert float(table(run)[work]) == pytest.approx(value, rel=0.01, abs=0.01)


def test_the_default_list_fits_the_server(suite, scripted):
    decoding = [f"decode {streams} x 1K, tokens/s" for streams in (1, 8, 32, 128)]
    others = ["prefill 512, ms", "prefill 8192, ms", "200 new after 1K cached, ms"]
    assert list(table(suite(scripted.url, "--rounds 1"))) == decoding + others
    assert list(table(suite(scripted.url, "--only ^prefill --max-model-len 8192"))) == others[:1]
    scripted.drafts = 0
    assert list(table(suite(scripted.url, "--rounds 1"))) == ["step 1 x 1K, ms", "step 8 x 1K, ms", *others]
    assert "the server drafts" in suite(scripted.url, "--decode 1x8").stderr
    scripted.length = None
    assert "give --max-model-len" in suite(scripted.url, "").stderr
    assert list(table(suite(scripted.url, "--prefill 9001"))) == ["prefill 9001, ms"]


def test_only_the_context_is_sent_twice(suite, scripted):
    def requests(line):
        scripted.requests.clear()
        assert suite(scripted.url, f"{line} --rounds 2").returncode == 0
        return zip(*scripted.requests[1:], strict=True)

    prompts, tokens = requests("--decode 3x40 --output-len 7")
    assert tokens == (1, 8, 1, 8, 1) and all(batch == prompts[0] for batch in prompts)
    assert len({tuple(prompt[:4]) for prompt in prompts[0]}) == 3 and {*map(len, prompts[0])} == {40}

    ([context], [first], [second]), tokens = requests("--turn 5x40")
    assert tokens == (1, 1, 1) and first[:40] == second[:40] == context and context not in prompts[0]
    assert len(first) == len(second) == 45 and first[40:] != second[40:]

    ([first], [second]), _ = requests("--prefill 30")
    assert len(first) == 30 and first[:4] != second[:4]


def test_agents_take_their_turns_at_once(suite, scripted):
    together = threading.Barrier(3, timeout=20)
    scripted.work = lambda tokens: tokens == 200 and together.wait()
    assert suite(scripted.url, "--agents 3x2x40").returncode == 0
    histories = [prompt for (prompt,), _ in scripted.requests[1:]]
    assert [*map(len, histories)] == [40] * 3 + [1040] * 3
    assert sorted(history[:40] for history in histories[3:]) == sorted(histories[:3])
    assert len({*map(tuple, histories)}) == 6


def test_decoding_leaves_out_what_a_one_token_reply_takes(suite, scripted):
    """Counting it would halve one figure and double the other. These times dwarf a busy machine's delays."""
    scripted.drafts = 0
    scripted.work = lambda tokens: time.sleep({1: 0.8, 41: 1.6}.get(tokens, 0))
    values = suite(scripted.url, "--decode 2x8 --step 2x8 --output-len 40 --rounds 1").values
    assert values == pytest.approx({"decode 2 x 8, tokens/s": 100, "step 2 x 8, ms": 80}, rel=0.4)


def test_a_lost_cache_or_a_short_reply_is_reported(suite, scripted):
    scripted.usage = {"prompt_tokens_details": {"cached_tokens": 0}}
    assert "did not keep the context" in suite(scripted.url, "--turn 5x1K").stderr
    assert not suite(scripted.url, "--prefill 1K").stderr
    scripted.usage = {"completion_tokens": 8}
    for line in "--prefill 8", "--agents 2x2x8":
        run = suite(scripted.url, line)
        assert run.returncode == 1 and "ignore_eos" in run.stderr and not run.values


def test_a_baseline_knows_rates_from_times(suite, scripted, tmp_path):
    scripted.work = lambda tokens: time.sleep(0.1 if tokens == 129 else 0)
    works = ["decode 1 x 8, tokens/s", "prefill 8, ms"]
    for value, slower in zip((1e12, 1e-12), works, strict=True):
        cases = [{"work": work, "value": value} for work in works]
        (tmp_path / "old.json").write_text(json.dumps({"command": "bench suite", "cases": cases}))
        run = suite(scripted.url, f"--decode 1x8 --prefill 8 --rounds 1 --baseline {tmp_path}/old.json")
        assert run.returncode == 1 and [work for work in works if work in run.stderr] == [slower]
    assert (
        "no case of 'prefill 9, ms'"
        in suite(scripted.url, f"--prefill 9 --baseline {tmp_path}/old.json").stderr
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--decode 8", "STREAMSxCONTEXT"),
        ("--prefill 8x8", "--prefill takes TOKENS"),
        ("--turn 0x1K", "not '0'"),
        ("--agents 1x2,x3", "not ''"),
        ("--only (", "no regular expression"),
        ("--only nothing", "no workload"),
        ("--csv /", "cannot write"),
    ],
)
def test_wrong_work_is_refused(suite, scripted, line, words):
    run = suite(scripted.url, line)
    assert run.returncode == 1 and words in run.stderr and not run.stdout, run.stderr
