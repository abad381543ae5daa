"""Keys, CORS, a path prefix and /tokenizer_info."""

import re

import anthropic
import openai
import pytest
from support.server import Server, refused_start
from support.tokenizer import CHAT_TEMPLATE

SITE = "https://chat.example"
STRICT = {"_strict_response_validation": True}
POSTS = ["/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/messages/count_tokens"]
POSTS += ["/v1/responses", "/tokenize", "/detokenize"]
GETS = ["/v1/models", "/version", "/load", "/tokenizer_info", "/llm/v1/models", "/absent", "/health/../load"]
GETS += ["/v1/models/absent"]


@pytest.fixture(scope="module")
def guarded(tiny_model):
    flags = ["--api-key", "sesame", "second", "--root-path", "/llm/", "--enable-tokenizer-info-endpoint"]
    flags += ["--allowed-origins", f'["{SITE}"]', "--allowed-methods", "GET", "POST"]
    flags += ["--allowed-headers", '["Authorization"]', "--allow-credentials"]
    with Server(tiny_model, *flags, env={"VLLM_API_KEY": "overruled"}) as server:
        yield server
    assert server.process.returncode == 0 and "sesame" not in server.log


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


def test_paths_work_with_and_without_the_prefix(guarded):
    statuses = [guarded.get(path).status_code for path in ("/llm/health", "/health", "/llmhealth")]
    assert statuses == [200, 200, 401]


def preflight(server, origin=SITE, method="POST", headers="content-type, authorization"):
    asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": headers}
    return server.session.options(f"{server.url}/v1/messages", headers={"Origin": origin, **asked})


def test_a_preflight_needs_no_key_and_keeps_to_the_lists(guarded):
    allowed = preflight(guarded)
    assert allowed.status_code == 200
    assert {k[21:]: v for k, v in allowed.headers.items() if k.startswith("Access-Control-Allow-")} == {
        "Origin": SITE,
        "Credentials": "true",
        "Methods": "POST",
        "Headers": "content-type, authorization",
    }
    assert "--allowed-origins" in preflight(guarded, origin=f"{SITE}.other").text
    assert "--allowed-methods" in preflight(guarded, method="PUT").text
    assert "--allowed-headers" in preflight(guarded, headers="authorization,x-other").text


def test_replies_name_only_an_allowed_origin(guarded):
    ours, theirs = (guarded.get("/version", headers={"Origin": o}).headers for o in (SITE, "null"))
    assert (ours["Access-Control-Allow-Origin"], ours["Vary"]) == (SITE, "Origin")
    assert "Access-Control-Allow-Origin" not in theirs


def from_page(server, origin, **headers):
    """A preflight and a streamed request."""
    asked = {"Origin": origin, "Access-Control-Request-Method": "POST", **headers}
    return [
        server.session.options(f"{server.url}/v1/messages", headers=asked),
        server.post(
            "/v1/completions", {"prompt": "\n", "stream": True}, headers={"Origin": origin, **headers}
        ),
    ]


@pytest.mark.parametrize(
    "origin",
    [SITE, "null", "", "http://localhost.example", "http://127.0.0.1.example", "http://localhost@example"],
)
def test_without_a_key_other_sites_are_refused(reciter, origin):
    plain = reciter.post("/tokenize", data="{}", headers={"Origin": origin, "Content-Type": "text/plain"})
    for response in (*from_page(reciter, origin), plain, reciter.get("/metrics", headers={"Origin": origin})):
        assert response.status_code == 403 and "--allowed-origins" in response.text
        assert "Access-Control-Allow-Origin" not in response.headers


def test_a_site_that_points_its_name_at_loopback_is_refused(reciter):
    host = f"chat.example:{reciter.port}"
    assert [response.status_code for response in from_page(reciter, f"http://{host}", Host=host)] == [
        403,
        403,
    ]


@pytest.mark.parametrize(
    ("origin", "headers"),
    [
        ("http://localhost:3000", {}),
        ("https://app.localhost", {}),
        ("http://127.0.0.2:5173", {}),
        ("http://[::1]:8080", {}),
        (SITE, {"Host": "chat.example"}),  # the server's own address, behind a proxy
        ("http://192.0.2.7:8000", {"Host": "192.0.2.7:8000"}),
    ],
)
def test_local_and_own_pages_need_no_listing(reciter, origin, headers):
    for response in from_page(reciter, origin, **headers):
        assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (200, "*")


@pytest.mark.parametrize(
    ("flags", "allowed", "other_status"),
    [
        (["--allowed-origins", SITE], SITE, 403),
        (["--allowed-origins", "*"], "*", 200),
        (["--api-key", "k"], "*", 200),
    ],
)
def test_a_listing_or_a_key_lets_a_site_in(tiny_model, flags, allowed, other_status):
    with Server(tiny_model, *flags) as server:
        for response in from_page(server, SITE, Authorization="Bearer k"):
            assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (200, allowed)
        assert (
            from_page(server, "https://other.example", Authorization="Bearer k")[1].status_code
            == other_status
        )


def test_one_model_by_its_name(guarded, tiny_model):
    """The name is a path here, so it has slashes, as a Hugging Face id does."""
    with (
        openai.OpenAI(base_url=f"{guarded.url}/llm/v1", api_key="sesame", **STRICT) as first,
        anthropic.Anthropic(base_url=guarded.url, api_key="sesame", **STRICT) as second,
    ):
        for client in (first, second):
            assert [model.id for model in client.models.list()] == [str(tiny_model)]
            assert client.models.retrieve(str(tiny_model)).id == str(tiny_model)
    key = {"X-Api-Key": "sesame"}
    assert guarded.get(f"/v1/models/{tiny_model}", headers=key).json()["max_model_len"] == 2048
    assert guarded.get("/v1/models/", headers=key).json()["object"] == "list"
    absent = guarded.get("/v1/models/absent%FF", headers=key)
    assert absent.status_code == 404 and "does not exist" in absent.json()["error"]["message"]


def test_a_models_name_may_be_encoded_or_not(tiny_model):
    names = ["org/model-4bit", "org/a+b c:é", "100%/sure?", "org"]
    with (
        Server(tiny_model, "--served-model-name", *names) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", **STRICT) as client,
    ):
        assert [client.models.retrieve(name).id for name in names] == names
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("org/model")
        for sent in "org/model-4bit", "org%2Fmodel-4bit", "org%2fmodel-4bit":
            assert server.get(f"/v1/models/{sent}").json()["id"] == names[0]
        assert server.get("/v1/models/org%00/absent").status_code == 404


def test_tokenizer_info_needs_its_flag(guarded, reciter):
    info = guarded.get("/tokenizer_info", headers={"X-Api-Key": "sesame"}).json()
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", CHAT_TEMPLATE)
    assert info["tokenizer_class"] == "PreTrainedTokenizerFast"
    absent = reciter.get("/tokenizer_info")
    assert absent.status_code == 404 and "--enable-tokenizer-info-endpoint" in absent.text
