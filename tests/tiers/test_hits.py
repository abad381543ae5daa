"""A hit from host memory or from the disk gives the very bits of a hit on the device."""

import contextlib

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.drafting import speculate
from support.machines import Node, ranks_on_one_gpu
from support.server import DEVICE_FLAGS, Server, free_port
from support.tiers import PROMPT_TOKENS, SMALL_CACHE, ask, by_tier, flood, wait_for_copies

FP8 = ["--kv-cache-dtype", "fp8"]
CASES = {
    "latent-mtp": (families.glm4_moe_lite(num_nextn_predict_layers=1), speculate("mtp", 3)),
    "latent-fp8": (families.glm4_moe_lite(), FP8),
    "lookup-fp8": (families.glm4_moe(), [*speculate("ngram", 2), *FP8]),
    "windows": (families.cohere2(sliding_window=100), []),
    "recurrent": (
        families.qwen3_5(num_nextn_predict_layers=1, linear_num_key_heads=1, linear_num_value_heads=2),
        speculate("mtp", 3),
    ),
    # Nine windowed layers and one other leave a group that fills only part of a page.
    "ragged-groups": (families.cohere2(num_hidden_layers=10, sliding_window_pattern=10), FP8),
}


def check_both_tiers(start, page_tokens=64):
    """`start` takes more flags, and gives a server with the same disk tier each time."""
    with start("--kv-offloading-size", 0.05) as server:
        assert not ask(server, "a")[1]
        expected, found = ask(server, "a")
        cached = found["device"]
        assert found == {"device": cached} and cached >= PROMPT_TOKENS - page_tokens
        flood(server)
        assert ask(server, "a") == (expected, {"host": cached})
        wait_for_copies(server)
    with start("--kv-offloading-size", 0) as server:
        assert ask(server, "a") == (expected, {"disk": cached})
        flood(server)
        assert ask(server, "a") == (expected, {"disk": cached})
        assert not by_tier(server, "kv_cache_failed_loads_total").total()


@pytest.mark.parametrize("case", CASES)
def test_hits_are_exact(tmp_path, folder, fast_device, case):
    config, flags = CASES[case]
    model = Checkpoint(config).write(tmp_path / "model")
    flags = [*SMALL_CACHE, "--kv-cache-dir", folder, *flags]
    check_both_tiers(lambda *more: Server(model, *flags, *more, device=fast_device))


@pytest.mark.parametrize(
    ("ranks", "flags"), [(1, []), (2, [*FP8, *speculate("mtp", 3)])], ids=["alone", "with-all"]
)
@pytest.mark.parametrize("family", ["qwen3_5", "glm5_next"])
def test_snapshots_of_recurrent_state_and_pooled_keys_come_back_too(
    tmp_path, folder, family, ranks, flags, fast_device
):
    # A GPU has one rank, and needs more room for snapshots, whose heads it pads.
    own = ["--kv-cache-memory-bytes", "6M"] if fast_device == "cuda" else ["-tp", ranks]
    flags = [*SMALL_CACHE, *own, *flags]
    model = Checkpoint(getattr(families, family)(num_nextn_predict_layers=1)).write(tmp_path / "model")
    check_both_tiers(lambda *more: Server(model, "--kv-cache-dir", folder, *flags, *more, device=fast_device))


def test_hits_are_exact_on_two_ranks(tmp_path, folder, fast_device):
    model = Checkpoint(families.glm4_moe(num_key_value_heads=2)).write(tmp_path / "model")
    flags = [*SMALL_CACHE, "--kv-cache-dir", folder]
    if fast_device == "cuda":
        check_both_tiers(lambda *more: ranks_on_one_gpu(model, 2, *flags, *more))
    else:
        check_both_tiers(lambda *more: Server(model, *flags, "-tp", 2, *more))


def test_hits_are_exact_in_a_split_cache(tmp_path, folder, fast_device):
    model = Checkpoint(families.glm4_moe_lite(num_nextn_predict_layers=1)).write(tmp_path / "model")
    flags = [*SMALL_CACHE, "--kv-cache-dir", folder, "-dcp", 2, *speculate("mtp", 2)]
    if fast_device == "cuda":
        check_both_tiers(lambda *more: ranks_on_one_gpu(model, 2, *flags, *more), page_tokens=128)
    else:
        check_both_tiers(lambda *more: Server(model, *flags, "-tp", 2, *more))


def test_a_page_counts_only_if_every_machine_has_it(tmp_path, tiny_model):
    @contextlib.contextmanager
    def two_machines(second_folder):
        flags = [*DEVICE_FLAGS["plain"], *SMALL_CACHE, "-tp", 2, "--nnodes", 2, "--master-port", free_port()]
        with (
            Node(tiny_model, *flags, "--node-rank", 1, "--kv-cache-dir", tmp_path / second_folder),
            Server(tiny_model, *flags, "--kv-cache-dir", tmp_path / "first") as server,
        ):
            yield server
            wait_for_copies(server)

    with two_machines("second") as server:
        expected, _ = ask(server, "a")
    with two_machines("empty") as server:
        assert ask(server, "a") == (expected, {})
        assert by_tier(server, "kv_cache_failed_loads_total")["disk"]
    with two_machines("empty") as server:
        assert ask(server, "a") == (expected, {"disk": 288})


def test_only_a_discrete_gpu_has_host_memory_by_default(tiny_model, fast_device):
    with Server(tiny_model, device=fast_device) as server:
        sizes = by_tier(server, "kv_cache_capacity_bytes")
        assert bool(sizes["host"]) == (fast_device == "cuda" and "GB10" not in server.log)
        assert ("Cache in host memory" in server.log) == bool(sizes["host"]) and not sizes["disk"]
