"""nibble perplexity, on models of its own and against other makers' servers."""

import contextlib
import json
import math
import subprocess

import numpy as np
import pytest
from support.command import run_nibble
from support.server import BINARY, Server
from support.stub_server import StubHandler, stub_server

TEXT = "".join(f"Line {i} says Grüße.\n" for i in range(30))
BOS, EOS = 300, 301


class Scorer(StubHandler):
    """Answers as vLLM does. A token is a byte, and `server.score` gives its logprob and the top token."""

    def do_GET(self):
        self.reply_json({"data": [{"id": "scorer", "max_model_len": self.server.length}]})

    def do_POST(self):
        body = self.read_json()
        self.server.keys.add(self.headers["Authorization"])
        if self.path == "/tokenize":
            tokens = [byte + self.server.shift for byte in body["prompt"].encode()]
            self.reply_json({"tokens": [BOS, *tokens, EOS] if body["add_special_tokens"] else tokens})
            return
        assert self.path == "/v1/completions" and len(body["prompt"]) < self.server.length
        self.server.prompts.append(body["prompt"])
        places = [None]
        for token in body["prompt"][1:]:
            logprob, top = self.server.score(token)
            places.append({top: {"logprob": -0.01, "rank": 1}} | {token: {"logprob": logprob, "rank": 2}})
        self.reply_json({"choices": [{"prompt_logprobs": places if self.server.supports else None}]})

    def reply_json(self, body):
        self.reply(json.dumps(body))


@pytest.fixture
def scorer():
    def start(**settings):
        usual = {"score": lambda token: (-token / 50, 999), "length": 101, "shift": 0, "supports": True}
        return stack.enter_context(stub_server(Scorer, prompts=[], keys=set(), **usual | settings))

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


def figures(run):
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def test_the_figures_follow_their_definitions(scorer, text):
    ours, theirs = scorer(), scorer(score=lambda token: (-token / 40, 999 if token % 4 else 998))
    line = [ours.url, "--text", text, "--reference", theirs.url.removeprefix("http://"), "--max-tokens", 640]
    found = figures(run_nibble("perplexity", *line, "--json"))

    tokens = np.array(list(TEXT.encode())[:640])
    assert ours.prompts == theirs.prompts == [[BOS, *tokens[i : i + 99]] for i in range(0, 640, 99)]
    losses = {"perplexity": tokens / 50, "reference_perplexity": tokens / 40, "ratio": -tokens / 200}
    for name, loss in losses.items():
        error = loss.reshape(10, 64).mean(axis=1).std(ddof=1) / math.sqrt(10)
        value = math.exp(loss.mean())
        assert found.pop(name) == pytest.approx({"value": value, "error": value * error})
    assert found == pytest.approx(
        {
            "tokens": 640,
            "context_len": 100,
            "mean_distance": np.minimum(tokens / 200, 1).mean(),
            "distance_p99": np.percentile(tokens / 200, 99, method="inverted_cdf"),
            "same_top_share": (tokens % 4 > 0).mean(),
        }
    )
    table = run_nibble("perplexity", *line).stdout
    assert f" {math.exp(tokens.mean() / 50):.3f} +/- " in table and f"{found['same_top_share']:.2%}" in table


def test_only_the_model_is_rounded(tiny_model, text, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")
    flags = ["--quantize-on-load", 8, "--kv-cache-dtype", "fp8"]
    line = [tiny_model, "--text", text, "--device", "cpu", "--context-len", 200]
    line += ["--reference", tiny_model, "--json"]
    found = figures(run_nibble("perplexity", *line, *flags, env={"TMPDIR": str(temporary)}))
    for name, own_flags in [("perplexity", flags), ("reference_perplexity", [])]:
        with Server(tiny_model, *own_flags) as server:
            tokens = server.call("/tokenize", prompt=TEXT)["tokens"]
            scores = np.concatenate([server.score(tokens[i : i + 200]) for i in range(0, len(tokens), 200)])
        assert found["tokens"] == len(scores)
        assert found[name]["value"] == pytest.approx(math.exp(-scores.mean()), rel=1e-6)
    assert found["mean_distance"] > 1e-4 and list(temporary.iterdir()) == []


def test_a_model_equals_a_server_of_itself(tiny_model, text):
    with Server(tiny_model, "--api-key", "sesame") as server:
        line = ["perplexity", tiny_model, "--device", "cpu", "--text", text]
        line += ["--reference", server.url, "--json"]
        assert "needs the right --reference-api-key" in run_nibble(*line).stderr
        found = figures(run_nibble(*line, "--reference-api-key", "sesame"))
    assert (found["mean_distance"], found["same_top_share"], found["ratio"]["value"]) == (0, 1, 1)


def test_the_reference_never_gets_the_other_key(scorer, text):
    ours, theirs = scorer(), scorer()
    line = [ours.url, "--text", text, "--reference", theirs.url, "--json"]
    figures(run_nibble("perplexity", *line, env={"OPENAI_API_KEY": "k"}))
    assert (ours.keys, theirs.keys) == ({"Bearer k"}, {None})


def test_text_from_windows_and_from_a_pipe(scorer, text):
    server = scorer()
    clean = figures(run_nibble("perplexity", server.url, "--text", text, "--json"))
    text.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert figures(run_nibble("perplexity", server.url, "--text", text, "--json")) == clean
    command = [BINARY, "perplexity", server.url, "--text", "-", "--json"]
    assert figures(subprocess.run(command, input=text.read_bytes(), capture_output=True, timeout=60)) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("utf-16"), "save it as UTF-8"),
        ("plain".encode("utf-16-le"), "save it as UTF-8"),
        (TEXT.encode("cp1252"), "not UTF-8 text (line 1)"),
        (b"", "too few tokens"),
        (b"a" * (17 << 20), "more than 16 MiB"),
    ],
    ids=["utf-16", "utf-16-unmarked", "cp1252", "empty", "large"],
)
def test_bad_text(scorer, text, content, message):
    text.write_bytes(content)
    run = run_nibble("perplexity", scorer().url, "--text", text)
    assert run.returncode == 1 and message in run.stderr and run.stdout == ""


@pytest.mark.parametrize(
    ("settings", "message", "scores_first"),
    [
        ({"shift": 1}, "same tokenizer", False),
        ({"length": 51}, "give --context-len 50", False),
        ({"supports": False}, "must support that field", True),
        ({"score": lambda _: (math.nan, 999)}, "no finite logprob", True),
    ],
)
def test_a_reference_that_cannot_be_compared(scorer, text, settings, message, scores_first):
    ours = scorer()
    run = run_nibble("perplexity", ours.url, "--text", text, "--reference", scorer(**settings).url)
    assert run.returncode == 1 and "--reference: " in run.stderr and message in run.stderr
    assert run.stdout == "" and bool(ours.prompts) == scores_first


def test_the_text_is_required(tiny_model):
    run = run_nibble("perplexity", tiny_model)
    assert run.returncode == 2 and "--text" in run.stderr
