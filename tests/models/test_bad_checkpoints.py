"""A checkpoint that cannot work stops start-up, and the message names the file, tensor or key at fault."""

import json

import numpy as np
import pytest
from support import families
from support.checkpoint import Checkpoint
from support.formats import Awq, CompressedTensors, Gptq
from support.server import Server, refused_start

SHARD = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
EXPERT = "model.layers.1.mlp.experts.5.up_proj"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1000000\n"


def assert_refused(folder, *words):
    log = refused_start(folder)
    assert all(word in log for word in words), log


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        pytest.param(SHARD, lambda data: data[:-1], [], id="shard-short-by-a-byte"),
        pytest.param(SHARD, lambda data: data[:100], [], id="shard-cut-in-its-header"),
        pytest.param(SHARD, lambda data: b"", [], id="shard-empty"),
        pytest.param(SHARD, lambda data: b"\xff" * 8 + data[8:], [], id="header-length-huge"),
        pytest.param(SHARD, lambda data: LFS_POINTER, ["LFS"], id="shard-lfs-pointer"),
        pytest.param(SHARD, None, [], id="shard-missing"),
        pytest.param(INDEX, lambda data: data[:-9], [], id="index-truncated"),
        pytest.param("config.json", lambda data: data[:-9], [], id="config-truncated"),
        pytest.param("config.json", None, ["give the folder"], id="config-missing"),
        pytest.param("tokenizer.json", lambda data: LFS_POINTER, ["LFS"], id="tokenizer-lfs-pointer"),
        pytest.param("tokenizer.json", None, [], id="tokenizer-missing"),
    ],
)
def test_damaged_file(tmp_path, file, change, words):
    path = Checkpoint(families.llama()).write(tmp_path, shards=2) / file
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    assert_refused(tmp_path, file, *words)


@pytest.mark.parametrize(
    ("format", "suffix", "change"),
    [
        pytest.param(Gptq(), "qweight", None, id="codes-missing"),
        pytest.param(Gptq(), "scales", None, id="scales-missing"),
        pytest.param(Gptq(), "qweight", lambda t: t[:, :-8], id="codes-short"),
        pytest.param(Gptq(), "qweight", lambda t: t[:12], id="three-bit-codes"),
        pytest.param(Gptq(), "scales", lambda t: t.astype(np.int32), id="integer-scales"),
        pytest.param(Gptq(reordered=True), "g_idx", lambda t: t + 1, id="group-out-of-range"),
        pytest.param(Awq(), "qzeros", lambda t: t[:-1], id="zero-points-short"),
        pytest.param(CompressedTensors(), "weight_scale", lambda t: t.T, id="scales-transposed"),
        pytest.param(
            CompressedTensors(symmetric=False), "weight_zero_point", np.transpose, id="zeros-transposed"
        ),
    ],
)
def test_inconsistent_matrix(tmp_path, format, suffix, change):
    checkpoint = Checkpoint(families.glm4_moe(), format)
    tensors = checkpoint.tensors()
    original = tensors.pop(f"{EXPERT}.{suffix}")
    if change:
        tensors[f"{EXPERT}.{suffix}"] = change(original)
    assert_refused(checkpoint.write(tmp_path, tensors=tensors), EXPERT)


@pytest.mark.parametrize(
    ("keys", "word"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "amba"),
        ({"hidden_size": 256}, "model.embed_tokens"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"rope_type": "longrope", "factor": 2.0}}, "longrope"),
        ({"quantization_config": {**Gptq().config(), "checkpoint_format": "marlin"}}, "marlin"),
        ({"quantization_config": {**Awq().config(), "version": "gemv"}}, "gemv"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        (
            {
                "quantization_config": {
                    **CompressedTensors().config(),
                    "transform_config": {"config_groups": 1},
                }
            },
            "transform_config",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "config",
)
def test_unsupported_or_wrong_config(tmp_path, keys, word):
    checkpoint = Checkpoint(families.glm4_moe(), Gptq())
    checkpoint.config |= keys
    assert_refused(checkpoint.write(tmp_path), word)


def test_a_folder_of_links_and_windows_text_files_gives_the_same_result(recorded, tmp_path):
    model = recorded("qwen3-tied-sharded")
    for file in model.folder.iterdir():
        if file.suffix == ".json":
            text = json.dumps(json.loads(file.read_text()), indent=2)
            (tmp_path / file.name).write_text(text, encoding="utf-8-sig", newline="\r\n")
        else:
            (tmp_path / file.name).symlink_to(file)
    with Server(model.folder) as clean, Server(f"{tmp_path}/") as saved:
        assert saved.score(model.tokens) == clean.score(model.tokens)
