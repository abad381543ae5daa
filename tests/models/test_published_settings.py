"""Ways in which published checkpoints describe weights that the other tests hold against transformers.

Each is a respelling of a plain checkpoint, so it must give that one's logprobs to the bit.
tests/real/test_exports.py has the same from the real tools.
"""

import itertools
import json
import shutil

import numpy as np
import pytest
from support import families
from support.checkpoint import Checkpoint, write_config
from support.formats import BF16, Awq, CompressedTensors, Floats, Gptq
from support.logprobs import distance
from support.minifloats import Fp8
from support.safetensors_file import narrow, write_safetensors
from support.server import Server, refused_start

TOKENS = [(37 * i * i + 11 * i) % 256 for i in range(48)]
INDEX = "model.safetensors.index.json"
ATTENTION = "model.layers.1.self_attn"


@pytest.fixture
def write(tmp_path):
    """Writes a checkpoint to a new folder, with `keys` laid over its config."""
    numbers = itertools.count()

    def written(checkpoint, tensors=None, shards=1, **keys):
        folder = checkpoint.write(tmp_path / str(next(numbers)), shards, tensors)
        return write_config(folder, checkpoint.config | keys)

    return written


def score(folder, *flags, device="cpu"):
    with Server(folder, *flags, device=device) as server:
        return server.score(TOKENS)


def auto_round(packing, **keys):
    usual = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True, "data_type": "int"}
    return {**usual, "packing_format": packing, **keys}


def rotation(*locations):
    uses = [{"targets": ["re:.*_proj$"], "location": location} for location in locations]
    groups = {"R2": {"type": "hadamard", "apply": uses}}
    return {**CompressedTensors().config(), "transform_config": {"config_groups": groups}}


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        (Awq(), {**Awq().config(), "quant_method": "awq_marlin"}),
        (Gptq(), {**Gptq().config(), "quant_method": "gptq_marlin", "rotation": None}),
        (Gptq(has_g_idx=False), auto_round("auto_round:auto_gptq")),
        (Gptq(symmetric=False, has_g_idx=False), auto_round("auto_round:auto_gptq", sym=False)),
        (Gptq(symmetric=False, version=2, has_g_idx=False), auto_round("auto_round", sym=False)),
        (Gptq(bits=8, symmetric=False, version=2), auto_round("auto_round:gptqmodel", bits=8, sym=False)),
        (Awq(), auto_round("auto_round:auto_awq", sym=False)),
        (CompressedTensors(), rotation("weight_output", "weight_input")),
    ],
)
def test_other_settings_over_the_same_tensors(write, format, settings):
    checkpoint = Checkpoint(families.llama(), format)
    assert score(write(checkpoint, quantization_config=settings)) == score(write(checkpoint))


def test_auto_round_gives_modules_their_own_settings(write):
    formats = {
        "q_proj": Gptq(bits=8),
        "o_proj": BF16,
        "up_proj": Gptq(symmetric=False),
        "lm_head": Gptq(group=64),
    }
    checkpoint = Checkpoint(families.glm4_moe(), Gptq(), lambda name: formats.get(name.split(".")[-2]))
    exceptions = {
        r".*\.experts\.\d+\.up_proj": {"sym": False},
        "shared_experts.up": {"sym": False},
        "model.layers.0.mlp.up_proj": {"sym": False},
        "*.invalid(": {"bits": 16},
        "q_proj": {"bits": 8},
        "o_proj": {"bits": 16, "data_type": "fp"},
        "lm_head": {"group_size": 64},
    }
    settings = auto_round("auto_round:auto_gptq", extra_config=exceptions)
    dynamic = {".*up_proj": {"sym": False}}
    expected = score(
        write(checkpoint, quantization_config={**Gptq().config(), "dynamic": dynamic, "lm_head": True})
    )
    assert score(write(checkpoint, quantization_config=settings)) == expected != score(write(checkpoint))


def test_model_optimizers_blocks(write):
    checkpoint = Checkpoint(families.llama(intermediate_size=320), Fp8("block"))
    tensors = {
        name.removesuffix("_inv"): tensor[:, None, :, None] if name.endswith("_inv") else tensor
        for name, tensor in checkpoint.tensors().items()
    }
    settings = {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "ignore": ["lm_head"]}
    assert score(write(checkpoint, tensors, quantization_config=settings)) == score(write(checkpoint))


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        (auto_round("auto_round:llm_compressor"), "auto_round:llm_compressor"),
        (auto_round("auto_round", data_type="mx_fp"), "mx_fp"),
        (auto_round("auto_round", extra_config={"q_proj": {"bits": 2}}), '"bits" is 2'),
        (auto_round("auto_round", rotation_config={"block_size": 32}), "rotation_config"),
        ({**Gptq().config(), "rotation": "hadamard"}, '"rotation"'),
        *(
            (rotation("weight_input", place), f'"{place}"')
            for place in ("input", "output", "k_cache", "q_attn")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_cannot_be_followed_are_named(write, settings, word):
    assert word in refused_start(write(Checkpoint(families.llama(), Gptq()), quantization_config=settings))


def test_a_rotation_in_gptqmodels_own_file_is_refused(write):
    folder = write(Checkpoint(families.llama(), Gptq()))
    (folder / "quantize_config.json").write_text(json.dumps({**Gptq().config(), "rotation": "random"}))
    assert '"rotation"' in refused_start(folder)


@pytest.mark.parametrize("head", ["other", "packed", "last-weight", "copy", "wider-copy"])
def test_a_stored_head_counts_if_it_differs_from_the_embedding(write, head):
    formats = {"lm_head.weight": CompressedTensors()} if head == "packed" else {}
    checkpoint = Checkpoint(families.llama(), BF16, formats.get)
    if head not in ("other", "packed"):
        values = checkpoint.weights["model.embed_tokens.weight"].dequantize()
        values[-1, -1] += head == "last-weight"
        checkpoint.weights["lm_head.weight"] = Floats(values, "F32" if head == "wider-copy" else "BF16")
    with Server(write(checkpoint, tie_word_embeddings=True)) as tied, Server(write(checkpoint)) as untied:
        assert tied.score(TOKENS) == untied.score(TOKENS)
        assert ("tie_word_embeddings" in tied.log) == ("copy" not in head)
        formats = [server.log.split("Formats: ")[1].splitlines()[0] for server in (tied, untied)]
        assert (formats[0] != formats[1]) == ("copy" in head)  # a copy takes no memory


def move_out(folder, tensors, is_moved, file):
    """Leaves an index and shards without some tensors, and those in a file that the index does not name."""
    homes = {
        name: home
        for name, home in json.loads((folder / INDEX).read_text())["weight_map"].items()
        if not is_moved(name)
    }
    for shard in set(homes.values()):
        write_safetensors(folder / shard, {name: tensors[name] for name in homes if homes[name] == shard})
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    write_safetensors(folder / file, {name: tensor for name, tensor in tensors.items() if is_moved(name)})


def test_what_the_index_lacks_is_found_in_other_files(write):
    checkpoint = Checkpoint(families.llama(), CompressedTensors(symmetric=False))
    folder = write(checkpoint, shards=2)
    expected = score(folder)
    move_out(
        folder,
        checkpoint.tensors(),
        lambda name: ATTENTION in name or name.endswith("_scale"),
        "rest.safetensors",
    )
    assert score(folder) == expected
    shutil.copy(folder / "rest.safetensors", folder / "rest-old.safetensors")
    log = refused_start(folder)
    assert "is in both" in log and "rest-old.safetensors" in log


def test_leftover_files_add_nothing_to_a_whole_checkpoint(write):
    folder = write(Checkpoint(families.llama(tie_word_embeddings=True), CompressedTensors()), shards=2)
    expected = score(folder)
    for name, format in {
        "a": CompressedTensors(symmetric=False, reordered=True),
        "b": Gptq(),
        "c": BF16,
    }.items():
        other = Checkpoint(families.llama(num_hidden_layers=3), format)
        write_safetensors(folder / f"{name}.safetensors", other.tensors())
    (folder / "damaged.safetensors").write_bytes(b"half a download")
    assert score(folder) == expected


def magnify(checkpoint, larger, smaller):
    """Powers of two, so that nothing but the size of what is cached changes."""
    for name, weight in checkpoint.weights.items():
        weight.values *= 1024 if larger in name else 1 / 1024 if smaller in name else 1


@pytest.mark.parametrize(
    ("larger", "smaller", "suffix", "scale"),
    [
        ("v_proj", "o_proj", "v_scale", [1024]),
        ("v_proj", "o_proj", "v_proj.v_scale", 1024),
        ("k_proj", "q_proj", "k_scale", [[[512]], [[1024]]]),  # one for each head
    ],
)
def test_an_fp8_cache_holds_values_divided_by_their_scale(write, device, larger, smaller, suffix, scale):
    def with_fp8(tensors=None):
        return score(write(checkpoint, tensors), "--kv-cache-dtype", "fp8", device=device)

    checkpoint = Checkpoint(families.llama())
    expected = with_fp8()
    magnify(checkpoint, larger, smaller)
    scales = {f"model.layers.{layer}.self_attn.{suffix}": narrow(scale, "BF16") for layer in (0, 1)}
    assert distance(with_fp8(checkpoint.tensors() | scales), expected) < 0.01
    assert distance(with_fp8(), expected) > 0.1


@pytest.mark.parametrize("scale", [1024, 1e-6], ids=["of-the-latent", "of-smaller-keys"])
def test_a_latent_is_never_cut_off_by_its_scale(write, device, scale):
    checkpoint = Checkpoint(families.glm4_moe_lite(first_k_dense_replace=2))
    exact, usual = (
        score(write(checkpoint), "--kv-cache-dtype", kind, device=device) for kind in ("auto", "fp8")
    )
    magnify(checkpoint, "kv_a_layernorm", "kv_b_proj")
    for layer in (0, 1):  # and the rotary key, which is cached beside it
        name = f"model.layers.{layer}.self_attn"
        checkpoint.weights[f"{name}.kv_a_proj_with_mqa.weight"].values[512:] *= 1024
        checkpoint.weights[f"{name}.q_b_proj.weight"].values.reshape(2, 256, -1)[:, 192:] /= 1024
    scales = {f"model.layers.{layer}.self_attn.k_scale": narrow([scale], "F32") for layer in (0, 1)}
    folder = write(checkpoint, checkpoint.tensors() | scales)
    assert distance(score(folder, "--kv-cache-dtype", "fp8", device=device), exact) < 2 * distance(
        usual, exact
    )
    assert distance(score(folder, device=device), exact) < 0.01


def test_a_scale_that_was_never_calibrated_is_set_aside(write):
    checkpoint = Checkpoint(families.llama())
    scales = {f"{ATTENTION}.k_scale": narrow([0], "F32"), f"{ATTENTION}.v_scale": narrow([np.nan], "F32")}
    with Server(write(checkpoint, checkpoint.tensors() | scales), "--kv-cache-dtype", "fp8") as server:
        assert "no usable scale" in server.log
        assert server.score(TOKENS) == score(write(checkpoint), "--kv-cache-dtype", "fp8")
