"""Keys, and settings of access that stop the start."""

import re

import pytest
from support.server import Server, refused_start

POSTS = ["/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/messages/count_tokens"]
POSTS += ["/v1/responses", "/tokenize", "/detokenize"]
GETS = ["/v1/models", "/version", "/load", "/tokenizer_info", "/llm/v1/models", "/absent", "/health/../load"]
GETS += ["/v1/models/absent"]


def test_a_key_guards_all_but_the_probes(guarded):
    for response in [*(guarded.post(path, {}) for path in POSTS), *map(guarded.get, GETS)]:
        assert response.status_code == 401, response.url
        assert response.headers["WWW-Authenticate"] == "Bearer" and "Unauthorized" in response.text
    assert [guarded.get(path).status_code for path in ("/health", "/ping", "/metrics")] == [200] * 3


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer sesame"}, 200),
        ({"authorization": "bearer second"}, 200),
        ({"x-api-key": "sesame"}, 200),
        ({"Authorization": "Bearer stale", "X-Api-Key": "second"}, 200),
        ({"Authorization": "Bearer sesam"}, 401),
        ({"Authorization": "Bearer sesame2"}, 401),
        ({"Authorization": "Bearer overruled"}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"Authorization": "sesame"}, 401),
        ({"X-Api-Key": ""}, 401),
    ],
)
def test_only_a_whole_key_passes(guarded, headers, status):
    assert guarded.get("/v1/models", headers=headers).status_code == status


@pytest.mark.parametrize("salt", [None, "1:", "pepper"])
def test_each_key_has_its_own_prefixes(guarded, salt):
    def cached(headers):
        body = {"prompt": secret, "max_tokens": 1, "cache_salt": salt}
        usage = guarded.post("/v1/completions", body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    secret = f"{salt}: a guess at what another has sent. " * 4
    assert cached({"Authorization": "Bearer sesame"}) == 0
    assert cached({"X-Api-Key": "sesame"}) > 0
    assert cached({"X-Api-Key": "second"}) == 0
    assert cached({"Authorization": "Bearer second"}) > 0


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_no_route_tells_one_key_of_anothers_prompt(guarded, path):
    def cached(key):
        messages = [{"role": "user", "content": f"{path} is a secret. " * 8}]
        body = (
            {"input": messages, "max_output_tokens": 1}
            if "responses" in path
            else {"messages": messages, "max_tokens": 1}
        )
        reply = guarded.post(path, body, headers={"X-Api-Key": key})
        return int(re.search(r'"(?:cached_tokens|cache_read_input_tokens)":(\d+)', reply.text)[1])

    cached("sesame")
    assert cached("second") < 64 < cached("sesame")


def test_a_key_may_come_from_the_environment(tiny_model):
    with Server(tiny_model, env={"VLLM_API_KEY": "sesame"}) as server:
        assert server.get("/version").status_code == 401
        assert server.get("/version", headers={"X-Api-Key": "sesame"}).ok


@pytest.mark.parametrize("flags", [[], ["--dry-run", "80G"], ["-tp", 2, "--nnodes", 2, "--node-rank", 1]])
def test_an_empty_key_in_the_environment_stops_the_start(tiny_model, flags):
    assert "VLLM_API_KEY" in refused_start(tiny_model, *flags, env={"VLLM_API_KEY": ""})


@pytest.mark.parametrize(
    "line", ["api-key:", "api_key: ~", 'api-key: ""', "api-key: []", "api-key: [a, null]", "ssl-certfile:"]
)
def test_a_blank_protection_in_a_file_stops_the_start(tiny_model, tmp_path, line):
    (tmp_path / "flags.yaml").write_text(f"{line}\ntokenizer:\n")
    log = refused_start(tiny_model, "--config", tmp_path / "flags.yaml")
    assert line.split(":")[0].replace("_", "-") in log and "tokenizer" not in log


def test_the_command_line_supplies_a_key_that_is_blank_elsewhere(tiny_model, tmp_path):
    (tmp_path / "flags.yaml").write_text("api-key:\n")
    with Server(
        tiny_model, "--config", tmp_path / "flags.yaml", "--api-key", "k", env={"VLLM_API_KEY": ""}
    ) as server:
        assert server.get("/version").status_code == 401


@pytest.mark.parametrize(
    ("flags", "warned"),
    [([], False), (["--host", "0.0.0.0"], True), (["--host", "0.0.0.0", "--api-key", "k"], False)],
)
def test_an_open_door_draws_a_warning(tmp_path, flags, warned):
    """It comes before the model is opened, so the server need never answer."""
    assert ("without --api-key" in refused_start(tmp_path, *flags)) == warned


@pytest.mark.parametrize(
    "flags",
    [
        ["--api-key", ""],
        ["--api-key", "sesame\t"],
        ["--allowed-origins", "[*]"],
        ["--allowed-headers", "[1]"],
        ["--root-path", "llm"],
    ],
)
def test_a_setting_that_cannot_work_stops_the_start(tiny_model, flags):
    log = refused_start(tiny_model, *flags)
    assert flags[0] in log and "sesame" not in log
