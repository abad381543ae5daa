"""The trained models under NIBBLE_SHARED give the results that come with them."""

import json

import pytest
from support.logprobs import distance
from support.server import Server

MODELS = ["glm4-moe-lite", "glm4-moe-lite-w4g32", "cohere2", "cohere2-w4g128-asym"]


@pytest.fixture(scope="module", params=MODELS)
def folder(request, shared):
    return shared / "models" / request.param


@pytest.fixture(scope="module")
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture(scope="module")
def server(folder, device):
    with Server(folder, device=device) as server:
        yield server


@pytest.fixture
def tolerance(device):
    return 0.001 if device == "plain" else 0.045


def test_tokenized(server, expected):
    for entry in expected["tokenized"]:
        assert server.call("/tokenize", prompt=entry["text"])["tokens"] == entry["tokens"]
        assert server.call("/detokenize", tokens=entry["tokens"])["prompt"] == entry["decoded"]


def test_scored(server, expected, tolerance):
    found = [logprob for entry in expected["scored"] for logprob in server.score(entry["tokens"])]
    assert (
        distance(found, [logprob for entry in expected["scored"] for logprob in entry["logprobs"]])
        < tolerance
    )


@pytest.mark.parametrize("batch", [1, 8])
def test_greedy(server, expected, tolerance, batch):
    for start in range(0, len(expected["greedy"]), batch):
        entries = expected["greedy"][start : start + batch]
        prompts = [entry["prompt"] for entry in entries]
        reply = server.complete(prompts, max_tokens=72, temperature=0, logprobs=0, return_token_ids=True)
        for choice, entry in zip(reply["choices"], entries, strict=True):
            assert choice["token_ids"] == entry["tokens"]
            assert choice["text"] == entry["text"]
            assert distance(choice["logprobs"]["token_logprobs"], entry["logprobs"]) < tolerance


@pytest.mark.parametrize("folder", MODELS[:2], indirect=True)
def test_chats(server, expected):
    for entry in expected["chats"]:
        request = entry["request"]
        assert server.call("/tokenize", **request)["tokens"] == entry["prompt"], entry["name"]
        # The tools stay in the prompt, and the reply is not parsed.
        choice = {"tool_choice": "none"} if "tools" in request else {}
        reply = server.chat(**request, **choice, temperature=0, max_tokens=300, return_token_ids=True)
        assert reply["prompt_token_ids"] == entry["prompt"], entry["name"]
        assert reply["choices"][0]["token_ids"] == entry["tokens"], entry["name"]
        assert reply["choices"][0]["finish_reason"] == "stop"
