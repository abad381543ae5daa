"""A config must describe the checkpoint's weights, and all its arithmetic must be applied."""

import json

import numpy as np
import pytest
from support import families
from support.checkpoint import Checkpoint, write_config
from support.formats import BF16, Gptq
from support.safetensors_file import narrow
from support.server import Server, refused_start

TOKENS = [(37 * i * i + 11 * i) % 256 for i in range(48)]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def write(folder, config, format=BF16, more_tensors=None, **keys):
    """The weights of `config`, beside that config with `keys` laid over it."""
    checkpoint = Checkpoint(config, format)
    checkpoint.config |= keys
    return checkpoint.write(folder, tensors=checkpoint.tensors() | (more_tensors or {}))


def score(folder, **overrides):
    with Server(folder, *(["--hf-overrides", json.dumps(overrides)] if overrides else [])) as server:
        return server.score(TOKENS)


@pytest.mark.parametrize(
    ("config", "format", "key", "value", "tensor"),
    [
        (families.llama(), BF16, "num_hidden_layers", 1, "model.layers.1."),
        (families.glm4_moe(num_nextn_predict_layers=1), Gptq(), "num_hidden_layers", 1, "model.layers.1."),
        (families.glm4_moe(), BF16, "use_qk_norm", False, "_norm.weight"),
        (families.glm4_moe(), Gptq(), "attention_bias", False, "_proj.bias"),
        (families.glm4_moe(), Gptq(), "n_shared_experts", 0, "shared_experts"),
        (families.llama(mlp_bias=True), BF16, "mlp_bias", False, "_proj.bias"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unread_weights_stop_the_start_unless_an_override_asks(tmp_path, config, format, key, value, tensor):
    folder = write(tmp_path / "wrong", config, format, **{key: value})
    log = refused_start(folder, "--hf-overrides.rope_theta", 500)
    assert key in log and tensor in log
    assert score(folder, **{key: value}) == score(write(tmp_path / "right", config, format), **{key: value})


def test_weights_of_another_architecture_stop_the_start(tmp_path):
    assert "self_attn.k_norm" in refused_start(write(tmp_path / "a", families.qwen3(), model_type="llama"))
    sinks = {"model.layers.0.self_attn.sinks": narrow(np.ones(4), "BF16")}
    assert "self_attn.sinks" in refused_start(write(tmp_path / "b", families.llama(), more_tensors=sinks))


def test_what_tools_leave_beside_the_weights_is_passed_over(tmp_path):
    names = ["rotary_emb.inv_freq", "q_scale", "k_zero_point", "q_proj.input_scale", "k_bmm_quantizer._amax"]
    tensors = {f"model.layers.0.self_attn.{name}": narrow([1], "F32") for name in names}
    tensors |= {name: narrow([1], "F32") for name in ("visual.patch.weight", "score.weight", "mtp.fc.weight")}
    tensors["model.layers.0.mlp.up_proj.bias"] = narrow(np.zeros(256), "F16")
    idle = {"sliding_window": 4096, "final_logit_softcapping": None, "use_qk_norm": False, "own_key": 3}
    idle |= {"partial_rotary_factor": 1.0, "layer_types": ["full_attention"] * 2, "rope_scaling": {}}
    folder = write(tmp_path / "cluttered", families.llama(), Gptq(), tensors, **idle)
    assert score(folder, own_key=4, pad_token_id=1) == score(
        write(tmp_path / "clean", families.llama(), Gptq())
    )


@pytest.mark.parametrize(
    ("family", "keys", "word"),
    [
        (families.llama, {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (families.glm4_moe, {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        (families.llama, {"rope_scaling": {"factor": 4.0}}, "rope_type"),
        (families.llama, {"rope_scaling": {**YARN, "beta_fats": 16}}, "beta_fats"),
        (families.llama, {"sliding_window": 16}, "sliding_window"),
        (families.llama, {"is_causal": False}, "is_causal"),
        (families.llama, {"residual_multiplier": 0.22}, "residual_multiplier"),
        (families.qwen3, {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (families.qwen3_moe, {"scoring_func": "sigmoid"}, "scoring_func"),
        (families.cohere2, {"use_qk_norm": True}, "use_qk_norm"),
        (families.cohere2, {"use_parallel_block": False}, "use_parallel_block"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arithmetic_that_is_not_applied_is_refused(tmp_path, family, keys, word):
    for stored, flags in (keys, []), ({}, ["--hf-overrides", json.dumps(keys)]):
        write_config(tmp_path, family(**stored))
        assert word in refused_start(tmp_path, "--load-format", "dummy", *flags)


@pytest.mark.parametrize("key", ["rope_teta", "num_hiden_layers", "layer_norm_eps", "text_config"])
def test_an_override_that_nothing_reads_is_refused(tiny_model, key):
    assert f'--hf-overrides: "{key}"' in refused_start(tiny_model, f"--hf-overrides.{key}", 1)


NESTED = {"rope_theta": families.ABSENT, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
SLIDING = ["sliding_attention"] * 3 + ["full_attention"]


@pytest.mark.parametrize(
    ("family", "stored", "overrides", "meant"),
    [
        (families.llama, NESTED, {"rope_theta": 90}, {"rope_theta": 90}),
        (families.llama, NESTED, {"rope_parameters": YARN}, {"rope_theta": 500, "rope_scaling": YARN}),
        (families.llama, {"rope_scaling": YARN}, {"rope_parameters": {"rope_type": "default"}}, {}),
        (
            families.cohere2,
            {"layer_types": SLIDING},
            {"sliding_window_pattern": 2},
            {"sliding_window_pattern": 2},
        ),
        (families.cohere2, {}, {"sliding_window": 17}, {"sliding_window": 17}),
    ],
)
def test_an_override_wins_over_every_spelling(tmp_path, family, stored, overrides, meant):
    folder = write(tmp_path / "stored", family(**stored))
    assert score(folder, **overrides) == score(write(tmp_path / "meant", family(**meant))) != score(folder)


def test_every_layer_scales_its_rope_from_the_stated_length(tmp_path):
    """Without an original length, transformers takes max_position_embeddings for it."""
    stored = families.qwen3_5(num_hidden_layers=4, layer_types=["linear_attention", "full_attention"] * 2)
    rope, length = stored["rope_parameters"], stored["max_position_embeddings"]
    yarn = rope | {"rope_type": "yarn", "factor": 4.0}
    folder = write(tmp_path / "stored", stored)
    spelled_out = score(folder, rope_parameters=yarn | {"original_max_position_embeddings": length})
    assert score(folder, rope_parameters=yarn) == spelled_out != score(folder)
    for scaling in yarn, yarn | {"rope_type": "linear"}:
        with Server(folder, "--hf-overrides", json.dumps({"rope_parameters": scaling})) as server:
            assert server.get("/v1/models").json()["data"][0]["max_model_len"] == 4 * length


def test_the_latent_norms_may_take_another_epsilon(tmp_path):
    """RMS norm of x / 4 with an epsilon of e equals that of x with 16 e."""
    checkpoint = Checkpoint(families.glm4_moe_lite(first_k_dense_replace=2))
    for name, weight in checkpoint.weights.items():
        if "_a_proj" in name:
            weight.values[:512] /= 256
    small = checkpoint.write(tmp_path / "small")
    for name, weight in checkpoint.weights.items():
        if "_a_proj" in name:
            weight.values[:512] /= 4
    assert (
        score(small, latent_norm_eps=16e-6) == score(checkpoint.write(tmp_path / "smaller")) != score(small)
    )
