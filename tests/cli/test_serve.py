"""Flags reach the server, and those that cannot be met stop its start."""

import json
import re
import shlex
import shutil
import subprocess

import pytest
from support import families
from support.checkpoint import write_config
from support.command import run_nibble
from support.server import Server, has_gpu, refused_start

HELLO = [{"role": "user", "content": "Hello"}]


def listed(server):
    return [(model["id"], model["max_model_len"]) for model in server.get("/v1/models").json()["data"]]


@pytest.fixture
def bare_config(tmp_path):
    return write_config(tmp_path, families.glm4_moe_lite())


def test_a_vllm_line_in_all_its_spellings(tiny_model):
    line = """--served-model-name one two --max_model_len=1K --gpu-memory-util 0.7 --trust-remote-code
        -O3 -tp 1 --kv-cache-dtype auto --dtype bfloat16 -cc.mode 3 --max-num-seqs 2 --max-num-seqs 3"""
    with Server(tiny_model, *line.split()) as server:
        assert listed(server) == [("one", 1024), ("two", 1024)]
        assert "3 sequences at once" in server.log
        assert re.search("without effect.*--trust-remote-code", server.log)
        assert server.stop() == 0


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file_yields_to_the_command_line(tiny_model, tmp_path, encoding, newline):
    text = """# for the café
served-model-name: [4.10, other]
max_model_len: 100
trust-remote-code: true
override-generation-config:
  max_new_tokens: 3
"""
    (tmp_path / "flags.yaml").write_text(text, encoding=encoding, newline=newline)
    with Server(tiny_model, "--max-model-len", 200, "--config", tmp_path / "flags.yaml") as server:
        assert listed(server) == [("4.10", 200), ("other", 200)]
        assert server.chat(HELLO, ignore_eos=True)["usage"]["completion_tokens"] == 3


def test_the_printed_curl_line_works(tiny_model, bare_config):
    for model, flags in ((tiny_model, []), (bare_config, ["--load-format", "dummy"])):
        with Server(model, *flags) as server:
            command = shlex.split(re.search("Try: (curl .*)", server.log)[1])
            reply = subprocess.run([*command, "--noproxy", "*"], capture_output=True, check=True, timeout=60)
            assert json.loads(reply.stdout)["usage"]["completion_tokens"] > 0


def test_dummy_weights_follow_the_seed(bare_config):
    def score(seed):
        with Server(bare_config, "--load-format", "dummy", "--seed", seed) as server:
            return server.score(list(range(20)))

    assert score(1) == score(1) != score(2)


def test_a_tokenizer_from_another_folder(bare_config, tiny_model):
    with Server(bare_config, "--load-format", "dummy", "--tokenizer", tiny_model) as server:
        assert server.call("/tokenize", prompt="AB")["tokens"] == [65, 66]
        assert server.chat(HELLO, max_tokens=2)["usage"]["prompt_tokens"] > 5


def test_a_chat_template_and_its_default_arguments(tiny_model):
    flags = [
        "--chat-template",
        "{{ mark }}{{ messages[0].content }}",
        "--default-chat-template-kwargs.mark=A",
    ]
    with Server(tiny_model, *flags) as server:
        assert bytes(server.call("/tokenize", messages=HELLO)["tokens"]) == b"AHello"
        own = server.call("/tokenize", messages=HELLO, chat_template_kwargs={"mark": "B"})
        assert bytes(own["tokens"]) == b"BHello"


@pytest.mark.parametrize(
    ("flags", "greedy"),
    [
        ([], True),
        (["--generation-config", "vllm"], False),
        (["--override-generation-config", '{"top_k": -1}'], False),
    ],
)
def test_sampling_defaults(tiny_model, tmp_path, flags, greedy):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"top_k": 1}')
    with Server(folder, *flags) as server:
        choices = server.complete("Once", n=4, seed=1, ignore_eos=True, return_token_ids=True)["choices"]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == (1 if greedy else 4)


def test_a_length_that_does_not_fit_the_cache(tiny_model):
    small = ["--kv-cache-memory-bytes", "512K"]  # a token takes 1 KiB
    assert "--max-model-len" in refused_start(tiny_model, *small)
    with Server(tiny_model, *small, "--max-model-len", "auto") as server:
        ((_, length),) = listed(server)
        assert 448 <= length <= 513
        assert server.complete([7] * (length - 1), max_tokens=1)["usage"]["total_tokens"] == length


def test_a_length_past_the_models_own(tiny_model):
    assert "2048" in refused_start(tiny_model, "--max-model-len", 3000)
    for flags, env in (
        (["--hf-overrides.max_position_embeddings", "4k"], {}),
        ([], {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}),
    ):
        with Server(tiny_model, "--max-model-len", 3000, *flags, env=env) as server:
            assert listed(server)[0][1] == 3000


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["--served-model-name", ""], "--served-model-name"),
        (["--override-generation-config.top_p", 2], "top_p"),
        (["--generation-config", "absent"], "--generation-config"),
        (["--chat-template", "{% if %}"], "template"),
        (["--skip-tokenizer-init", "--chat-template", "{{ 1 }}"], "needs a tokenizer"),
    ],
)
def test_a_value_that_cannot_work(tiny_model, flags, word):
    assert word in refused_start(tiny_model, *flags)


def test_a_busy_port(tiny_model):
    with Server(tiny_model) as server:
        second = run_nibble("serve", tiny_model, "--device", "cpu", "--port", server.port)
    assert second.returncode == 1 and str(server.port) in second.stderr


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_without_a_gpu(tiny_model):
    assert "--device cpu" in refused_start(tiny_model, "--device", "cuda", device=None)
    with Server(tiny_model, device=None, env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        assert server.complete("Once", max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("name", ["{}/model-Q4_K_M.gguf", "{}", "someone/Model-GGUF:Q4_K_M"])
def test_gguf_is_named_as_unsupported(tmp_path, name):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    run = run_nibble("serve", name.format(tmp_path), "--device", "cpu", "--port", 0)
    assert run.returncode == 1 and "GGUF is not supported" in run.stderr
