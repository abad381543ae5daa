"""Two and four ranks give transformers' logprobs and one rank's tokens, for every family and every format."""

import functools
import json
import re

import pytest
from support import families
from support.cases import CASES, FAMILIES, FORMATS
from support.checkpoint import Checkpoint, write_config
from support.formats import Awq, CompressedTensors, Gptq
from support.logprobs import distance, generate
from support.machines import ranks_on_one_gpu
from support.server import Server


def replies(server, tokens):
    """Scores, and seeded draws both from whole rows of logits and from the ranks' own parts of them."""
    prompts = [tokens[:1], tokens[:7], tokens[:20]]
    reply = server.complete(prompts, max_tokens=6, seed=1, ignore_eos=True, return_token_ids=True)
    drawn = [ids for ids, _ in generate(server, prompts, 6, seed=2, top_p=0.9)]
    return server.score(tokens), drawn + [choice["token_ids"] for choice in reply["choices"]]


@pytest.fixture(scope="module")
def alone():
    @functools.cache
    def run(folder, tokens, *flags):
        with Server(folder, *flags, device="plain") as server:
            return replies(server, list(tokens))

    return lambda folder, tokens, *flags: run(folder, tuple(tokens), *flags)


def assert_as_alone(alone, folder, tokens, ranks, *flags):
    with Server(folder, "-tp", ranks, *flags, device="plain") as server:
        scores, drawn = replies(server, tokens)
    own_scores, own_drawn = alone(folder, tokens, *(flag for flag in flags if flag != "-ep"))
    assert distance(scores, own_scores) < 1e-4 and drawn == own_drawn
    return scores


@pytest.mark.parametrize("name", [*FAMILIES, *FORMATS])
def test_every_family_and_format(recorded, alone, name):
    model = recorded(name)
    heads = json.loads((model.folder / "config.json").read_text())["num_attention_heads"]
    for ranks in (2, 4) if heads > 2 else (2,):
        assert distance(assert_as_alone(alone, model.folder, model.tokens, ranks), model.logprobs) < 0.001


@pytest.mark.parametrize("name", ["mixed-glm4_moe", "qwen3_moe-respelled", "glm4_moe_lite-as-flash"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_whole_experts(recorded, alone, name, ranks):
    model = recorded(name)
    assert distance(assert_as_alone(alone, model.folder, model.tokens, ranks, "-ep"), model.logprobs) < 0.001


@pytest.mark.parametrize("name", ["mixed-glm4_moe", "mixed-fp8-nvfp4", "gptq4-ragged-desc_act", "awq-ragged"])
def test_the_fast_path(recorded, name):
    model = recorded(name)
    with Server(model.folder, "-tp", 4) as server:
        assert distance(server.score(model.tokens), model.logprobs) < model.tolerance("cpu")


def test_shortlists_draw_what_whole_rows_do(tmp_path, device):
    """Logprobs make the ranks gather whole rows. Each rank has more tokens than a GPU's block takes."""
    folder = Checkpoint(families.llama(vocab_size=20010, num_hidden_layers=1)).write(tmp_path)
    settings = [
        {"top_p": 0.7},
        {"top_k": 5},
        {"min_p": 0.3},
        {"top_k": 64, "top_p": 0.5, "min_p": 0.01, "presence_penalty": 1, "repetition_penalty": 1.2},
        {"top_k": 1, "logit_bias": {"3": 100, "20000": 100}},
        {"top_k": 20, "top_p": 0.9, "allowed_token_ids": [5, 6, 7]},
    ]
    prompts = [list(range(length)) for length in range(1, 17)]
    flags = ["--batch-invariant", "--no-enable-prefix-caching"]
    with (
        ranks_on_one_gpu(folder, 2, *flags)
        if device == "cuda"
        else Server(folder, "-tp", 2, *flags, device=device)
    ) as server:
        for seed, fields in enumerate(settings):
            reply = server.complete(
                prompts, max_tokens=6, seed=seed, ignore_eos=True, return_token_ids=True, **fields
            )
            drawn = [
                choice["token_ids"] for choice in sorted(reply["choices"], key=lambda choice: choice["index"])
            ]
            assert drawn == [ids for ids, _ in generate(server, prompts, 6, seed=seed, **fields)], fields


def test_rounding_on_load_and_an_fp8_cache(recorded, alone):
    model = recorded("llama3-respelled-tied-f16")
    assert_as_alone(alone, model.folder, model.tokens, 4, "--quantize-on-load", 4)
    model = recorded("glm4_moe")
    with Server(model.folder, "-tp", 3, "--kv-cache-dtype", "fp8", device="plain") as server:
        own_scores, _ = alone(model.folder, model.tokens, "--kv-cache-dtype", "fp8")
        assert distance(server.score(model.tokens), own_scores) < 0.01


@pytest.mark.parametrize(
    "format", [Gptq(group=128), Awq(group=128), CompressedTensors(group=128, symmetric=False, reordered=True)]
)
def test_a_cut_through_a_group(alone, tmp_path, format):
    """Each of two ranks gets one and a half groups of an expert, and heads of 80 end within a group of 32."""
    folder = Checkpoint(families.glm4_moe(moe_intermediate_size=384, head_dim=80), format).write(tmp_path)
    for ranks in (2, 4):
        assert_as_alone(alone, folder, CASES["glm4_moe"].tokens[:40], ranks)


@pytest.mark.parametrize("flags", [[], ["-ep"]])
def test_a_rank_holds_only_its_share(tmp_path, flags):
    """Only the routers are held whole."""
    config = families.glm4_moe(
        hidden_size=512, vocab_size=8192, moe_intermediate_size=512, num_key_value_heads=4
    )
    write_config(tmp_path, config)

    def sizes(*flags):
        with Server(tmp_path, "--load-format", "dummy", *flags) as server:
            return [
                float(size)
                for size in re.search(r"weights (\S+) MiB.*?(\d+) bytes per", server.log, re.S).groups()
            ]

    assert [4 * size for size in sizes("-tp", 4, *flags)] == pytest.approx(sizes(), rel=0.01)
