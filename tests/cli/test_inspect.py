"""nibble inspect, against the tensors' shapes and against what a real start-up then does."""

import json
import math
import re

import pytest
from support import families, full_size
from support.checkpoint import Checkpoint, write_config
from support.command import run_nibble
from support.formats import Gptq
from support.server import DEVICE_FLAGS, Server


@pytest.fixture
def inspect():
    def run(model, *flags, status=0):
        done = run_nibble("inspect", model, "--json", *flags)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)

    return run


def test_exclusions_may_leave_the_language_model_out_of_their_names(inspect, tmp_path):
    settings = {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["model.layers.1.self_attn.kv_b_proj"],
    }
    config = families.as_stored(families.glm5_next(quantization_config=settings))
    write_config(tmp_path, config)
    found = inspect(tmp_path, "--device", "cpu", "--load-format", "dummy")
    formats = {kind["role"]: kind["format"] for kind in found["matrices"]}
    assert formats["kv_b"] == formats["stream mixer"] == "BF16" and "FP8" in formats["q_b"]


def test_one_entry_of_model_optimizer_names_all_of_a_layers_experts(inspect, tmp_path):
    layers = {f"model.language_model.layers.{i}.mlp.experts": {"quant_algo": "NVFP4"} for i in range(3)}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    config = families.as_stored(families.qwen3_5_moe(quantization_config=settings))
    write_config(tmp_path, config)
    found = inspect(tmp_path, "--device", "cpu", "--load-format", "dummy")
    assert [kind["role"] for kind in found["matrices"] if "NVFP4" in kind["format"]] == ["experts"]
    assert found["state_bytes"] > 0


@pytest.fixture(scope="module")
def command_a(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("command-a"), full_size.command_a())


def test_every_matrix_is_listed_once(inspect, tmp_path):
    config = families.glm4_moe(num_hidden_layers=3, num_nextn_predict_layers=0)
    wider = Checkpoint(config, Gptq(), lambda name: Gptq(bits=8) if "v_proj" in name else None)
    found = inspect(wider.write(tmp_path), "--device", "cpu")
    assert found["formats_from"] == "tensors"
    assert {m["role"]: (m["count"], m["format"].split()[0]) for m in found["matrices"]} == {
        "embedding": (1, "BF16"),
        "q+k": (6, "int4"),
        "v": (3, "int8"),
        "o": (3, "int4"),
        "gate+up": (2, "int4"),
        "down": (1, "int4"),
        "router": (2, "BF16"),
        "experts": (2 * 8 * 3, "int4"),
        "shared gate+up": (4, "int4"),
        "shared down": (2, "int4"),
        "head": (1, "BF16"),
    }
    weights = sum(
        m["rows"] * m["columns"] * m["count"] // (m["role"].count("+") + 1) for m in found["matrices"]
    )
    assert weights == sum(math.prod(shape) for _, shape in families.model_shapes(config) if len(shape) == 2)


def test_start_up_does_what_it_says(inspect, tiny_model, device):
    flags = [*DEVICE_FLAGS[device], "--kv-cache-memory-bytes", "1M", "--max-model-len", "auto"]
    found = inspect(tiny_model, *flags)
    with Server(tiny_model, *flags, device=None) as server:
        assert server.get("/v1/models").json()["data"][0]["max_model_len"] == found["longest_context"]
        assert (
            f"{found['cache_bytes_per_token']} bytes per token, capacity {found['cache_tokens']} "
            in server.log
        )
        assert re.findall(r"WARNING .* Slow path for (.*)", server.log) == found["slow_paths"]
    assert bool(found["slow_paths"]) == (device == "plain")
    assert found["ceiling"] > 0 and all(all(m["kernels"].values()) for m in found["matrices"])


def test_the_ceiling_follows_from_the_shapes(inspect, command_a):
    found = inspect(command_a, "-tp", 2, "--gpu-memory", "96G", "--gpu-bandwidth", "1792g")
    shapes = dict(families.model_shapes(full_size.command_a()))
    packed = sum(math.prod(shape) for name, shape in shapes.items() if "_proj" in name) * (4 + 20 / 128) / 8
    weights = (packed + 2 * math.prod(shapes["model.embed_tokens.weight"])) / 2
    cache = (16 * 262144 + 48 * 4096) * 2 * 4 * 128 * 2  # three layers in four have a window
    assert found["formats_from"] == "config" and found["longest_context"] == 262144
    head_in_8_bits = math.prod(shapes["model.embed_tokens.weight"]) * (1 + 2 / 128) / 2
    assert found["weight_bytes"] == pytest.approx(weights + head_in_8_bits, rel=2e-4)  # the norms too
    assert found["ceiling"] == pytest.approx(1792e9 / weights, rel=1e-4)
    assert found["ceiling_at_longest"] == pytest.approx(1792e9 / (weights + cache), rel=1e-4)
    share = (2 * 128 + 4) / (2 * 128 * 2)  # of a head's bytes, with its two scales
    assert found["int8_cache_tokens"] == pytest.approx(found["cache_tokens"] / share, abs=1)
    assert found["int8_ceiling_gain"] == pytest.approx(
        (weights + cache) / (weights + share * cache), rel=1e-4
    )


def test_the_longest_context_is_the_edge(inspect, command_a):
    found = inspect(command_a, "--gpu-memory", "80G", status=1)
    longest = found["longest_context"]
    assert f"--max-model-len {longest}" in found["error"] and found["ceiling"] is None
    dry_run = ["serve", command_a, "--dry-run", "80G"]
    assert run_nibble(*dry_run, "--max-model-len", longest).returncode == 0
    assert run_nibble(*dry_run, "--max-model-len", longest + 4000).returncode == 1


def test_a_model_that_does_not_fit_is_still_described(command_a):
    run = run_nibble("inspect", command_a, "--gpu-memory", "24G")
    assert run.returncode == 1 and "the weights take 58.1 GiB" in run.stderr
    assert "--tensor-parallel-size 4" in run.stderr
    assert re.search(
        r"^gate\+up +128 +73728 x 12288 .* int4 group 128 with zero points", run.stdout, re.MULTILINE
    )
    assert "Context:  0 of" in run.stdout


@pytest.fixture(scope="module")
def flash(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("flash"), full_size.flash())


def test_a_card_can_be_named(inspect, flash):
    found = inspect(flash, "--gpu", "RTX PRO 6000")
    kernels = {m["role"]: m["kernels"] for m in found["matrices"]}
    assert found["bandwidth"] == 1792e9 and found["longest_context"] == 202752
    assert kernels["router"]["1"] == "matvec" and kernels["shared down"]["1"] == "direct"
    assert kernels["o"]["2048"] == "mma"
    assert all(
        m["kernels"]["2048"] in ("wgmma", "lookup")
        for m in inspect(flash, "--gpu", "nvidia h100", "--spec-method", "none")["matrices"]
    )
    assert (
        inspect(flash, "--gpu", "rtx-pro-6000", "--gpu-memory", "48G")["cache_bytes"]
        < found["cache_bytes"] / 2
    )
    run = run_nibble("inspect", flash, "--gpu", "RTX 9090")
    assert run.returncode == 1 and "RTX 5090" in run.stderr
    run = run_nibble("serve", flash, "--gpu", "H100", "--load-format", "dummy")
    assert run.returncode == 1 and "add --dry-run" in run.stderr


def test_what_the_gpu_cannot_run_is_refused_without_one(flash):
    wide = ["--hf-overrides.kv_lora_rank", 1024]
    for words in ["inspect", flash, "--gpu-memory", "80G"], ["serve", flash, "--dry-run", "80G"]:
        run = run_nibble(*words, *wide)
        assert run.returncode == 1 and "runs only with --device cpu" in run.stderr


@pytest.mark.parametrize("card", ["RTX 3090", "RTX 4090"])
def test_defaults_suit_24_gb_and_the_advice_holds(inspect, flash, card):
    found = inspect(flash, "--gpu", card, status=1)
    assert found["longest_context"] >= 64 * 1024
    advice = re.findall(r"Up to (\d+) tokens fit with ([^.]+(?:\.\d[^.]+)?)", found["error"])
    assert len(advice) >= 2 and "--kv-cache-dtype fp8" in advice[-1][1]
    for tokens, flags in advice:
        assert inspect(flash, "--gpu", card, "--max-model-len", tokens, *flags.split())["error"] is None


def test_given_limits_are_kept(flash):
    limits = ["--max-num-seqs", 200, "--max-num-batched-tokens", 8000, "--max-model-len", "auto"]
    run = run_nibble("serve", flash, "--dry-run", "--gpu", "RTX 4090", *limits)
    assert "200 sequences at once, 8000 tokens in a step" in run.stdout + run.stderr


def test_a_spark_keeps_10_gib_for_its_system(inspect, flash):
    def taken(*flags):
        found = inspect(flash, "--gpu", "DGX Spark", *flags)
        return (found["weight_bytes"] + found["scratch_bytes"] + found["cache_bytes"]) / 2**30

    assert 105 < taken() <= 116 - 10
    assert taken("--gpu-memory-utilization", 0.92) > 111


def test_the_state_of_the_mtp_layer(inspect, tiny_model, tmp_path):
    kept = Checkpoint(families.glm4_moe(num_nextn_predict_layers=1)).write(tmp_path / "kept")
    dropped = Checkpoint(families.glm4_moe(num_nextn_predict_layers=0)).write(tmp_path / "dropped")
    for state, model, *flags in [
        ("none", tiny_model),
        ("unused", kept, "--spec-method", "ngram"),
        ("used", kept),
        ("used", kept, "--hf-overrides.num_hidden_layers", 1),
        ("used", kept, "--spec-method", "mtp"),
        ("dropped", dropped),
        ("grafted", dropped, "--spec-model", kept),
        ("unknown", kept, "--load-format", "dummy"),
    ]:
        assert inspect(model, "--gpu-memory", "8G", *flags)["mtp"] == state


@pytest.mark.parametrize("family", [families.qwen3_5, families.glm5_next])
def test_a_copy_without_its_vision_tower_takes_the_mtp_layer_of_the_original(inspect, tmp_path, family):
    original = Checkpoint(family(num_nextn_predict_layers=1)).write(tmp_path / "original")
    text_only = family(num_nextn_predict_layers=0, model_type=family()["model_type"] + "_text")
    copy = Checkpoint(text_only).write(tmp_path / "copy")
    assert inspect(copy, "--gpu-memory", "8G", "--spec-model", original)["mtp"] == "grafted"


@pytest.mark.parametrize(
    ("part", "format", "expected"),
    [
        ("nothing", None, []),
        ("o_proj", Gptq(reordered=True), ["o: the columns are reordered"]),
        ("mlp.up_proj", Gptq(bits=8), ["gate: gate and up differ"]),
        ("experts.3.", Gptq(bits=8), ["experts: 1 of the layers"]),
    ],
)
def test_slow_paths_on_a_gpu(inspect, tmp_path, part, format, expected):
    checkpoint = Checkpoint(families.glm4_moe(), Gptq(), lambda name: format if part in name else None)
    found = inspect(checkpoint.write(tmp_path), "--gpu-memory", "8G")["slow_paths"]
    assert len(found) == len(expected) and all(map(str.startswith, found, expected)), found
