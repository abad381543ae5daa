"""MTP layers that users put back into a checkpoint draft as they did where they came from."""

import pytest
from support import families
from support.drafting import MTP, RING, Counts, predictable, silence, speculate
from support.formats import Floats
from support.safetensors_file import write_safetensors
from support.server import Server, refused_start


def make(experts):
    """The other layers add nothing to the state, so their number of experts cannot move the drafts."""
    checkpoint = silence(predictable(families.glm4_moe, n_routed_experts=experts))
    for name, weight in checkpoint.weights.items():
        if name.startswith(f"{MTP}mlp.experts") and "down_proj" in name:
            checkpoint.weights[name] = Floats(4 * weight.values, "BF16")
    return checkpoint


def split(checkpoint):
    tensors = checkpoint.tensors()
    layer = {name: tensors.pop(name) for name in list(tensors) if name.startswith(MTP)}
    return tensors, layer


def accepted(folder, device, *flags, **keys):
    with Server(folder, *speculate("mtp", 2, **keys), *flags, device=device) as server:
        server.complete(RING[:8], max_tokens=120, temperature=0)
        counts = Counts.of(server)
    return counts.runs, counts.by_position


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make(8).write(tmp_path_factory.mktemp("original"))


@pytest.fixture(scope="module")
def expected(original, device):
    runs, by_position = accepted(original, device)
    assert 0 < by_position[0] < runs
    return runs, by_position


@pytest.mark.parametrize("shards", [1, 2])
def test_a_file_that_the_index_does_not_name(tmp_path, device, expected, shards):
    checkpoint = make(8)
    body, layer = split(checkpoint)
    folder = checkpoint.write(tmp_path, shards, body)
    assert "--speculative-config.model" in refused_start(folder, *speculate("mtp", 1))
    write_safetensors(folder / "mtp.safetensors", layer)
    assert accepted(folder, device) == expected


def test_a_pruned_model_drafts_with_the_whole_layer(tmp_path, device, original, expected):
    pruned = make(4)
    body, _ = split(pruned)
    assert accepted(pruned.write(tmp_path / "own"), device) != expected
    assert accepted(pruned.write(tmp_path / "bare", tensors=body), device, model=str(original)) == expected
    grafted = pruned.write(tmp_path / "grafted", tensors=body | split(make(8))[1])
    assert accepted(grafted, device) == expected


def test_ranks_deal_out_each_layers_own_experts(tmp_path, original):
    pruned = make(4)
    grafted = pruned.write(tmp_path, tensors=split(pruned)[0] | split(make(8))[1])
    assert accepted(grafted, "plain", "-tp", 2, "-ep") == accepted(original, "plain")
