"""GLM-5.3-Flash: sparse attention, a decay for each key channel, four streams and clamped MLPs.

test_recurrent_state.py has its hits, drafts and preemption.
"""

import json
import re

import pytest
from support import families
from support.cases import CASES, GLM5_NEXT
from support.checkpoint import Checkpoint, stack_experts, write_config
from support.drafting import RING
from support.logprobs import decoding_distance, distance
from support.server import Server, refused_start


@pytest.mark.parametrize("name", GLM5_NEXT)
def test_it_gives_the_logprobs_of_transformers(recorded, name, device):
    """Chunks of 37 end at every offset in a block."""
    model = recorded(name)
    with Server(model.folder, "--max-num-batched-tokens", 37, device=device) as server:
        assert distance(server.score(model.tokens), model.logprobs) < model.tolerance(device)
        for first in 4, 0:
            found = decoding_distance(server, [model.tokens[i : 14 * i + 1] for i in range(first, 5)], 12)
            assert found < (model.tolerance(device) if device == "cuda" else 1e-4)


def test_rows_have_the_same_bits_however_the_work_is_divided(recorded):
    model = recorded("glm5_next-long")
    with Server(model.folder, "--threads", 1) as server:
        whole = server.score(model.tokens)
    with Server(model.folder, "--threads", 3, "--max-num-batched-tokens", 3) as server:
        assert server.score(model.tokens) == whole


@pytest.mark.parametrize(
    ("name", "flags"),
    [("glm5_next-fp8", "-tp 2"), ("glm5_next-nvfp4", "-tp 4 -ep"), ("glm5_next-other-sizes", "-tp 4")],
)
def test_ranks_give_them_too(recorded, name, flags):
    model = recorded(name)
    with Server(model.folder, *flags.split(), device="plain") as server:
        assert distance(server.score(model.tokens), model.logprobs) < 0.001


@pytest.mark.parametrize("kind", ["fp8", "int8_per_token_head"])
def test_an_8_bit_cache_stays_near(recorded, kind, fast_device):
    model = recorded("glm5_next")
    with Server(model.folder, "--kv-cache-dtype", kind, device=fast_device) as server:
        assert distance(server.score(model.tokens), model.logprobs) < model.tolerance(fast_device)


def test_one_token_repeated_does_not_drift(recorded, fast_device):
    model = recorded("glm5_next-one-token")
    with Server(model.folder, device=fast_device) as server:
        found = server.score(model.tokens)[-len(model.logprobs) :]
        assert distance(found, model.logprobs) < model.tolerance(fast_device)


def test_it_is_dense_up_to_the_budget_and_its_unfinished_block(recorded, fast_device):
    model, last_dense = recorded("glm5_next"), families.glm5_next()["index_topk"] + 3
    with Server(model.folder, device=fast_device) as server:
        sparse = server.score(model.tokens)
    with Server(model.folder, "--hf-overrides", '{"index_topk": 2048}', device=fast_device) as server:
        dense = server.score(model.tokens)
    assert sparse[:last_dense] == dense[:last_dense] and sparse[last_dense] != dense[last_dense]
    assert distance(dense, model.logprobs) > model.tolerance("cpu")


def test_the_lower_block_wins_a_tie(tmp_path, fast_device):
    """In one layer whose scores are all 0, only the first blocks and the unfinished one can matter."""
    checkpoint = Checkpoint(families.glm5_next(num_hidden_layers=1, layer_types=["full_attention"]))
    checkpoint.weights["model.language_model.layers.0.self_attn.indexer.weights_proj.weight"].values[:] = 0
    with Server(checkpoint.write(tmp_path), "--batch-invariant", device=fast_device) as server:
        assert server.score(RING[:103])[-2:] == server.score(RING[:24] + RING[100:103])[-2:]


@pytest.mark.parametrize(
    "keys",
    [{"swiglu_limit": 10}, {"hc_sinkhorn_iters": 1}, {"index_topk": 28}],
    ids=lambda keys: next(iter(keys)),
)
def test_the_recording_depends_on(recorded, keys):
    model = recorded("glm5_next")
    with Server(model.folder, "--hf-overrides", json.dumps(keys), device="plain") as server:
        assert distance(server.score(model.tokens), model.logprobs) > 10 * model.tolerance("plain")


def test_a_text_model_alone_with_stacked_experts_and_flat_keys(recorded, tmp_path):
    model, checkpoint = recorded("glm5_next"), CASES["glm5_next"].build()
    del checkpoint.config["linear_attn_config"]
    checkpoint.config |= {
        "model_type": "glm5_next_text",
        "linear_num_heads": 4,
        "linear_head_dim": 48,
        "linear_lower_bound": -4,
    }
    apart = {name.replace("language_model.", ""): values for name, values in checkpoint.dequantized().items()}
    tensors = stack_experts(apart, "model.layers.1.mlp.experts")
    with Server(checkpoint.write(tmp_path, tensors=tensors), device="plain") as server:
        assert distance(server.score(model.tokens), model.logprobs) < 0.001


def test_the_published_tensors_are_the_ones_that_are_read(shared):
    """The generated checkpoints, which nibble reads, take their names and shapes from `model_shapes`."""
    folder = shared / "reference" / "real" / "GLM-5.3-Flash"
    stored = json.loads((folder / "config.reconstructed.json").read_text())
    config = stored["text_config"] | {"model_type": stored["model_type"]}
    rows = [line.split("\t") for line in (folder / "tensors.reconstructed.tsv").read_text().splitlines()[2:]]
    published = [
        (name, json.loads(shape)) for name, _, shape, _ in rows if not re.search("visual|scale_inv", name)
    ]
    found, expected = (
        {(re.sub(r"\.\d+\.", ".N.", name), tuple(shape)) for name, shape in shapes}
        for shapes in (families.model_shapes(config), published)
    )
    assert found == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hc_mult": 5}, "5 residual streams"),
        ({"index_head_dim": 256}, "16 heads of 256"),
        ({"linear_attn_config": {"gate_lower_bound": -6}}, "bounded by -6"),
    ],
)
def test_what_only_the_cpu_can_run_is_refused_on_a_gpu(tmp_path, keys, message):
    write_config(tmp_path, families.glm5_next(**keys))
    log = refused_start(tmp_path, "--dry-run", "--gpu", "H100", "--load-format", "dummy", device=None)
    assert "runs only with --device cpu" in log and message in log


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"index_kpool": 3}, '"index_kpool" is 3, expected a divisor of 16'),
        ({"index_topk": 26}, '"index_topk"'),
        ({"index_kpool": 8}, r"index_kpool_compress_ape.*\[8, 32\]"),
        ({"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail"),
        ({"indexer_types": ["full", "shared", "full"]}, '"shared" for layer 1'),
        ({"layer_types": ["linear_attention", "sliding_attention"]}, "sliding_attention for layer 1"),
        ({"qk_rope_head_dim": 64}, "qk_rope_head_dim"),
        ({"hc_mult": 2}, r"hc_attn_fn.*\[8, 256\]"),
        ({"linear_attn_config": {"head_dim": 24}}, "multiple of 16"),
        ({"linear_attn_config": {"safe_gate": False}}, "safe_gate"),
        ({"linear_attn_config": None, "linear_lower_bound": None}, "linear_lower_bound"),
    ],
)
def test_what_cannot_work_stops_the_start(recorded, tmp_path, keys, message):
    for file in recorded("glm5_next").folder.iterdir():
        if file.name != "config.json":
            (tmp_path / file.name).symlink_to(file)
    write_config(tmp_path, families.as_stored(families.glm5_next(**keys)))
    assert re.search(message, refused_start(tmp_path))
