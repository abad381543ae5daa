"""Models with recurrent state. The CPU goes token by token, and so does a GPU under --batch-invariant, so
all paths must give a cold run's bits."""

import json
import re

import numpy as np
import pytest
from support import families
from support.cases import CASES, RECURRENT
from support.checkpoint import Checkpoint, stack_experts
from support.drafting import AUTO, NO_DRAFTS, RING, Counts, predictable, speculate
from support.logprobs import decoding_distance, distance, generate, sampled_reply
from support.server import Server, refused_start
from support.tiers import metric, tokens

PAGE = 16
COLD = ["--no-enable-prefix-caching", *NO_DRAFTS]


@pytest.mark.parametrize("name", RECURRENT)
def test_it_gives_the_logprobs_of_transformers(recorded, name, device):
    model = recorded(name)
    with Server(model.folder, "--max-num-batched-tokens", 37, device=device) as server:
        assert distance(server.score(model.tokens), model.logprobs) < model.tolerance(device)
        for streams in 1, 3, 5, 11:
            prompts = [model.tokens[i : 2 * i + 1] for i in range(streams)]
            found = decoding_distance(server, prompts, 12)
            assert found < (model.tolerance(device) if device == "cuda" else 1e-4), f"{streams} streams"


@pytest.mark.parametrize("flags", ["-tp 2", "-tp 4", "-tp 4 -ep"])
def test_ranks_give_them_too(recorded, flags):
    model = recorded("qwen3_5_moe-mixed")
    with Server(model.folder, *flags.split(), device="plain") as server:
        assert distance(server.score(model.tokens), model.logprobs) < 0.001


def test_stacked_experts_are_read_and_the_vision_tower_is_not(recorded, tmp_path):
    model, checkpoint = recorded("qwen3_5_moe-mixed"), CASES["qwen3_5_moe-mixed"].build()
    del checkpoint.config["quantization_config"]
    tensors = checkpoint.dequantized()
    for layer in range(3):
        tensors = stack_experts(tensors, f"model.language_model.layers.{layer}.mlp.experts")
    tensors["model.visual.blocks.0.attn.qkv.weight"] = np.ones((8, 8), np.float32)
    with Server(checkpoint.write(tmp_path, tensors=tensors)) as server:
        assert distance(server.score(model.tokens), model.logprobs) < model.tolerance("cpu")


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_one_token_repeated_does_not_drift(recorded, device):
    """Its keys are all parallel, which an unstable form of the rule does not survive."""
    model = recorded("qwen3_5-one-token")
    with Server(model.folder, device=device) as server:
        found = server.score(model.tokens)[-len(model.logprobs) :]
    assert distance(found, model.logprobs) < model.tolerance(device)


def reverse_the_taps(name, values):
    return values[..., ::-1] if "conv1d" in name else values


def forget_faster(name, values):
    return values + 0.5 * name.endswith("A_log")


def offset_the_plain_norm(name, values):
    return values + ("linear_attn.norm" in name)


def swap_queries_and_gates(name, values):
    return values.reshape(4, 2, -1)[:, ::-1].reshape(values.shape) if "q_proj" in name else values


@pytest.mark.parametrize(
    "fault", [reverse_the_taps, forget_faster, offset_the_plain_norm, swap_queries_and_gates]
)
def test_the_wider_tolerance_exposes_a_fault(recorded, fault, tmp_path):
    model, checkpoint = recorded("qwen3_5"), CASES["qwen3_5"].build()
    tensors = {name: fault(name, values).copy() for name, values in checkpoint.dequantized().items()}
    with Server(checkpoint.write(tmp_path, tensors=tensors)) as server:
        assert distance(server.score(model.tokens), model.logprobs) > model.tolerance("cpu")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """It mostly goes round RING, so both its MTP layer and lookup are often right, and often wrong."""
    return predictable(families.qwen3_5).write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=["qwen3_5", "glm5_next"])
def each_family(tmp_path_factory, request):
    return predictable(getattr(families, request.param)).write(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("method", "drafts", "flags"),
    [
        ("mtp", 5, []),
        ("ngram", 15, []),
        ("mtp", 1, ["-tp", 2, "--kv-cache-dtype", "fp8"]),
        ("ngram", 6, ["-tp", 4]),
    ],
)
def test_turns_with_drafts_equal_cold_runs(each_family, method, drafts, flags):
    """Drafts are rejected at every offset in a page and in a block, and each turn starts from a hit."""
    with (
        Server(each_family, "--threads", 1, *flags, *COLD) as cold,
        Server(each_family, "--threads", 1, *flags, *speculate(method, drafts)) as server,
    ):
        history = [token for i, token in enumerate(RING) if i % 7]  # lookup copies these gaps
        for turn in range(3 if flags else PAGE):
            known = len(history)
            history = history + RING[turn : turn + 3]
            found, cached = sampled_reply(server, history, 30, turn)
            assert found == sampled_reply(cold, history, 30, turn)[0]
            # Two steps of deep drafts can pass two pages' ends, and take a snapshot only at the first.
            lag = (known - 1) // PAGE - cached // PAGE if turn else cached
            assert 0 <= lag <= (2 * (drafts + 1) > PAGE)
            history += found[0]
        assert 0.1 < Counts.of(server).acceptance < 0.95


@pytest.mark.parametrize(("host", "ranks"), [(0, 1), (0.05, 1), (0, 2), (0.05, 4)])
def test_preempted_sequences_equal_cold_runs(each_family, host, ranks):
    prompts = [RING[9 * i : 10 * i + 30] for i in range(6)]
    common = ["-tp", ranks, "--threads", 1]
    with Server(each_family, *common, *COLD) as cold:
        expected = generate(cold, prompts, 200, seed=1, temperature=0.3)
    flags = [
        "--kv-cache-memory-bytes",
        f"{400 + 800 // ranks}K",
        "--max-model-len",
        256,
        "--kv-offloading-size",
        host,
    ]
    with Server(each_family, *common, *flags, *speculate("mtp", 3)) as server:
        assert generate(server, prompts, 200, seed=1, temperature=0.3) == expected
        assert metric(server, "num_preemptions_total") > 0


def test_the_third_prompt_with_a_shared_start_hits_it(qwen):
    with Server(qwen) as server:
        prompts = [tokens("system", 10 * PAGE + 5) + tokens(i, 100) for i in range(3)]
        assert [sampled_reply(server, prompt, 1, 0)[1] for prompt in prompts] == [0, 0, 10 * PAGE]


def test_without_a_prefix_cache_no_pages_are_kept_for_snapshots(tmp_path):
    model = Checkpoint(families.qwen3_5()).write(tmp_path)

    def capacity(*flags):
        with Server(model, "--kv-cache-memory-bytes", "16M", *flags) as server:
            return int(re.search(r"capacity (\d+) tokens", server.log)[1])

    assert capacity("--no-enable-prefix-caching") > capacity()


def test_more_rows_verify_than_a_pass_takes(each_family):
    prompts = [RING[i : i + 27 + i % 4] for i in range(200)]
    with Server(each_family, *COLD) as cold:
        expected = generate(cold, prompts, 8, temperature=0)
    with Server(each_family, "--max-num-seqs", 200, *speculate("mtp", 2)) as server:
        assert generate(server, prompts, 8, temperature=0) == expected


def test_a_model_cut_down_to_recurrent_layers_still_hits(qwen):
    with Server(qwen, "--hf-overrides", '{"text_config": {"num_hidden_layers": 1}}') as server:
        first, second = (sampled_reply(server, RING[:100], 5, 0) for _ in range(2))
        assert first[0] == second[0] and second[1] == 5 * PAGE


def test_the_published_tensors_are_the_ones_that_are_read(shared):
    """The generated checkpoints, which nibble reads, take their names and shapes from `model_shapes`."""
    folder = shared / "reference" / "real" / "Qwen3.8-27B"
    stored = json.loads((folder / "config.reconstructed.json").read_text())
    config = stored["text_config"] | {"model_type": stored["model_type"], "num_nextn_predict_layers": 1}
    found = {
        (re.sub(r"model\.layers\.\d+", "model.layers.N", name), shape)
        for name, shape in families.model_shapes(config)
    }
    rows = [line.split("\t") for line in (folder / "tensors.reconstructed.tsv").read_text().splitlines()[2:]]
    assert found == {(name, tuple(json.loads(shape))) for name, _, shape, _ in rows if "visual" not in name}


def test_a_line_written_for_vllm_starts_and_refuses_images(qwen):
    flags = ["--reasoning-parser", "qwen3", "--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder"]
    flags += ["--language-model-only", "--mm-encoder-tp-mode", "data", *speculate("qwen3_next_mtp", 2)]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with Server(qwen, *flags) as server:
        assert "from the MTP layer" in server.log
        refusal = server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": [image]}]})
        assert refusal.status_code == 400 and "image" in refusal.text


on_a_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)
GPU_PAGE = 64


@on_a_gpu
@pytest.mark.parametrize("drafts", [speculate("mtp", 5), AUTO, NO_DRAFTS], ids=["mtp", "auto", "none"])
def test_turns_on_a_gpu_equal_cold_runs(each_family, drafts, device):
    """Every reply passes the end of a page, so each turn starts from a snapshot among drafts."""
    with (
        Server(each_family, "--batch-invariant", *COLD, device=device) as cold,
        Server(each_family, "--batch-invariant", *drafts, device=device) as server,
    ):
        history = [token for i, token in enumerate(RING) if i % 7][:100]
        for turn in range(12):
            known = len(history)
            history = history + RING[turn : turn + 3]
            found, cached = sampled_reply(server, history, 66, turn)
            assert found == sampled_reply(cold, history, 66, turn)[0]
            assert cached == ((known - 1) // GPU_PAGE * GPU_PAGE if turn else 0)
            history += found[0]


@on_a_gpu
def test_preempted_sequences_on_a_gpu_equal_cold_runs(each_family, device):
    """The replies must outgrow the room that admission keeps for snapshots."""
    prompts = [RING[9 * i : 10 * i + 30] for i in range(6)]
    with Server(each_family, "--batch-invariant", *COLD, device=device) as cold:
        expected = generate(cold, prompts, 1900, seed=1, temperature=0.3)
    flags = ["--batch-invariant", "--kv-cache-memory-bytes", "7M", "--max-model-len", 2048]
    with Server(each_family, *flags, *speculate("mtp", 3), device=device) as server:
        assert generate(server, prompts, 1900, seed=1, temperature=0.3) == expected
        assert metric(server, "num_preemptions_total") > 0


@on_a_gpu
@pytest.mark.parametrize("name", ["qwen3_5", "glm5_next"])
def test_hits_and_drafts_on_a_gpu_agree_with_the_cpu(recorded, name, device):
    """Without --batch-invariant, so prompts take the tensor cores and leave their snapshots there."""
    model = recorded(name)
    prompts = [tokens("shared", 150) + tokens(i, 10 * i) for i in range(6)]
    flags = ["--kv-cache-memory-bytes", "8M", "--max-model-len", 512, *speculate("mtp", 3)]
    with Server(model.folder, *flags, device=device) as server, Server(model.folder, *COLD) as cpu:
        assert decoding_distance(server, prompts, 200, scorer=cpu) < model.tolerance(device)
        assert decoding_distance(server, prompts[-1:] * 2, 20, scorer=cpu) < model.tolerance(device)
        assert metric(server, "prefix_cache_hits_total") > 0


def test_larger_heads_than_a_gpu_takes_are_refused_there(qwen):
    flags = [
        "--dry-run",
        "--gpu",
        "H100",
        "--load-format",
        "dummy",
        "--hf-overrides.linear_key_head_dim",
        256,
    ]
    log = refused_start(qwen, *flags, device=None)
    assert "runs only with --device cpu" in log and "keys of 256" in log


@pytest.mark.parametrize(
    ("keys", "flags", "message"),
    [
        ({"linear_num_value_heads": 6}, [], "multiple of the 4 key heads"),
        ({"linear_value_head_dim": 24}, [], "multiple of 16"),
        ({"linear_conv_kernel_dim": 3}, [], r"conv1d.weight.*\[\d+, 1, 3\]"),
        ({"output_gate_type": "sigmoid"}, [], "output_gate_type"),
        ({"attn_output_gate": False}, [], "attn_output_gate"),
        ({"num_hidden_layers": 2}, [], r"does not use tensor model.language_model.layers.2"),
        ({"linear_num_key_heads": 2}, ["-tp", 4, "--load-format", "dummy"], "the 2 key heads"),
        (
            {"linear_num_value_heads": 1024, "linear_key_head_dim": 256, "num_hidden_layers": 16},
            ["--max-num-seqs", 4096, "--load-format", "dummy"],
            "lower --max-num-seqs",
        ),
    ],
)
def test_what_cannot_work_stops_the_start(tmp_path, keys, flags, message):
    checkpoint = Checkpoint(families.qwen3_5())
    checkpoint.config |= keys
    assert re.search(message, refused_start(checkpoint.write(tmp_path), *flags))
