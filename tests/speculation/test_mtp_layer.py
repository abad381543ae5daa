"""Verification hides any fault in the MTP layer, so its drafts are held against tools/record_drafts.py's."""

import functools
import json
import re

import numpy as np
import pytest
from support import families
from support.cases import fingerprint
from support.command import helper_program, run_nibble
from support.drafting import (
    DRAFT_CASES,
    MTP,
    PROMPT,
    RECORDED_DEPTH,
    RECORDED_DRAFTS,
    TEXT,
    WATCHED_TOKENS,
    Counts,
    predictable,
    speculate,
)
from support.formats import Gptq
from support.logprobs import distance
from support.safetensors_file import write_safetensors
from support.server import DEVICE_FLAGS, Server, refused_start

GRAFTED = "gptq-bf16"
END = len(TEXT) - 2 * (RECORDED_DEPTH + 1)  # leaves room for the steps that run past a reply


@functools.cache
def recording(name):
    stored = json.loads((RECORDED_DRAFTS / f"{name}.json").read_text())
    assert stored["fingerprint"] == fingerprint(DRAFT_CASES[name](), TEXT), "run tools/record_drafts.py"
    return stored


def write_packed(folder):
    """The grafted case before the graft. Its packed MTP layer has other weights."""
    checkpoint = predictable(families.glm4_moe, Gptq())
    return checkpoint.write(folder, shards=2), checkpoint


def write_grafted(folder, checkpoint):
    """As users do it: the 16-bit layer gets a file, and only the index forgets the packed one."""
    write_packed(folder)
    layer = {name: tensor for name, tensor in checkpoint.tensors().items() if name.startswith(MTP)}
    write_safetensors(folder / "mtp.safetensors", layer)
    path = folder / "model.safetensors.index.json"
    homes = json.loads(path.read_text())["weight_map"]
    homes = {name: file for name, file in homes.items() if not name.startswith(MTP)}
    path.write_text(json.dumps({"weight_map": homes | dict.fromkeys(layer, "mtp.safetensors")}))
    return folder


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(name):
        folder, checkpoint = tmp_path_factory.mktemp("mtp"), DRAFT_CASES[name]()
        return write_grafted(folder, checkpoint) if name == GRAFTED else checkpoint.write(folder)

    return write


def logit_distance(name, folder, device, *flags, **keys):
    """Over one reply, whose prompt runs in chunks. A draft counts if the earlier ones are the reference's."""
    flags = [*speculate("mtp", RECORDED_DEPTH, draft_head_bits=16, **keys), *DEVICE_FLAGS[device], *flags]
    numbers = " ".join(map(str, [END - len(PROMPT), *PROMPT]))
    probe = helper_program("draft_probe")
    run = run_nibble(folder, *flags, "--max-num-batched-tokens", 9, input=numbers, binary=probe)
    assert run.returncode == 0, run.stderr
    lines = np.array([line.split() for line in run.stdout.splitlines()], float)
    found, expected, length, stored = [], [], len(PROMPT) + 1, recording(name)
    for step in lines.reshape(-1, RECORDED_DEPTH, lines.shape[1]):
        if length >= END:
            break
        assert step[:, 0].tolist() == list(range(RECORDED_DEPTH))
        drafts, at = step[:, 1:].argmax(1).tolist(), length - len(PROMPT) - 1
        for depth in range(RECORDED_DEPTH):
            if drafts[:depth] == stored["drafts"][at][:depth]:
                found += step[depth, 1:][WATCHED_TOKENS].tolist()
                expected += stored["logits"][at][depth]
        length += 1 + sum(drafts[:count] == TEXT[length : length + count] for count in (1, 2, 3))
    assert length >= END
    return distance(found, expected)


def tolerance(name, device):
    return 0.001 if device == "plain" else 3 * recording(name)["bf16_distance"]


def rates(name, folder, device, drafts, *flags, **keys):
    """Acceptance by position, and the reference's. Replies start at several places of the text."""
    starts, count = range(len(PROMPT), len(PROMPT) + 64, 9), 100
    with Server(folder, *speculate("mtp", drafts, **keys), *flags, device=device) as server:
        reply = server.complete(
            [TEXT[:n] for n in starts], max_tokens=count, temperature=0, return_token_ids=True
        )
        assert [choice["token_ids"] for choice in reply["choices"]] == [TEXT[n : n + count] for n in starts]
        found = Counts.of(server)
    table = recording(name)["drafts"]
    replies = [(TEXT, n, count) for n in starts]
    return found.rates, Counts.replayed(
        replies, drafts, lambda text: table[len(text) - len(PROMPT) - 1]
    ).rates


@pytest.mark.parametrize("name", DRAFT_CASES)
def test_draft_logits_are_the_references(written, name, device):
    assert logit_distance(name, written(name), device) < tolerance(name, device)


@pytest.mark.parametrize("drafts", [1, 2, 3])
def test_acceptance_by_position_is_the_references(written, device, drafts):
    found, expected = rates(GRAFTED, written(GRAFTED), device, drafts, draft_head_bits=16)
    assert 0.4 < expected[0] < 0.9
    assert found == (expected if device == "plain" else pytest.approx(expected, abs=0.05))


@pytest.mark.parametrize(
    ("name", "flags"),
    [*((name, "-tp 2") for name in DRAFT_CASES), (GRAFTED, "-tp 4"), (GRAFTED, "-tp 4 -ep")],
)
def test_several_ranks_accept_as_the_reference_does(written, name, flags):
    found, expected = rates(name, written(name), "plain", 3, *flags.split(), draft_head_bits=16)
    assert found == expected


@pytest.mark.parametrize("bits", [4, 8])
def test_a_rounded_head_moves_only_acceptance_and_little(written, bits):
    found, expected = rates(GRAFTED, written(GRAFTED), "cpu", 3, draft_head_bits=bits)
    assert found == pytest.approx(expected, abs=0.05)


def test_further_drafts_take_the_state_after_the_heads_norm(tmp_path, device):
    """These signs flip the layer's residual stream, which that norm flips back."""
    checkpoint = DRAFT_CASES[GRAFTED]()
    flipped = re.compile(
        r"(eh_proj|o_proj|down_proj|input_layernorm|attention_layernorm|shared_head\.norm)\.weight"
    )
    for name, weight in checkpoint.weights.items():
        if name.startswith(MTP) and flipped.search(name):
            weight.values[:] *= -1
    assert logit_distance(GRAFTED, write_grafted(tmp_path, checkpoint), device) < tolerance(GRAFTED, device)


def swap_the_inputs(weights):
    join = weights[MTP + "eh_proj.weight"].values
    join[:] = np.roll(join, len(join), axis=1)


def swap_the_norms(weights):
    weights[MTP + "enorm.weight"], weights[MTP + "hnorm.weight"] = (
        weights[f"{MTP}{c}norm.weight"] for c in "he"
    )


def lose_the_history(weights):
    weights[MTP + "self_attn.o_proj.weight"].values[:] = 0


@pytest.mark.parametrize("fault", [swap_the_inputs, swap_the_norms, lose_the_history])
def test_a_broken_layer_is_noticed(tmp_path, fault):
    checkpoint = DRAFT_CASES[GRAFTED]()
    fault(checkpoint.weights)
    folder = write_grafted(tmp_path, checkpoint)
    assert logit_distance(GRAFTED, folder, "cpu") > 2 * tolerance(GRAFTED, "cpu")
    if fault is swap_the_inputs:
        found, expected = rates(GRAFTED, folder, "cpu", 1)
        assert found[0] < expected[0] - 0.3


def test_the_layer_may_come_from_another_checkpoint(tmp_path):
    folder, _ = write_packed(tmp_path / "packed")
    assert logit_distance(GRAFTED, folder, "plain") > 0.1
    original = DRAFT_CASES[GRAFTED]()
    del original.config["quantization_config"]
    layer = {name: tensor for name, tensor in original.tensors().items() if name.startswith(MTP)}
    other = original.write(tmp_path / "original", tensors=layer)
    assert logit_distance(GRAFTED, folder, "plain", model=str(other)) < 0.001


def test_rounding_on_load_leaves_the_layer_alone(tmp_path):
    folder = predictable(families.glm4_moe_lite).write(tmp_path)
    with Server(folder, "--quantize-on-load", 4, *speculate("mtp", 1)) as server:
        (formats,) = (line for line in server.log.splitlines() if "MTP formats" in line)
    assert "BF16" in formats and "int4" not in formats and "rounded on load" in server.log


def test_a_missing_or_foreign_layer_is_named(tmp_path, written, tiny_model):
    checkpoint = DRAFT_CASES[GRAFTED]()
    body = {name: tensor for name, tensor in checkpoint.tensors().items() if not name.startswith(MTP)}
    folder = checkpoint.write(tmp_path, tensors=body)
    log = refused_start(folder, *speculate("mtp", 1))
    assert f"no tensor {MTP}enorm.weight" in log and "--speculative-config.model" in log
    log = refused_start(folder, *speculate("mtp", 1, model=str(written("lite-packed"))))
    assert "the MTP layer" in log and "glm4_moe_lite" in log
    assert "use the method ngram" in refused_start(tiny_model, *speculate("mtp", 1))
