"""Who may join rank 0, and what the others are told. The machines here are processes on loopback."""

import contextlib
import random
import re
import socket

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.formats import Gptq
from support.machines import Node, Relay
from support.server import PATIENCE, free_port, refused_start

KEY = "a-key-that-is-easy-to-spot"


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def start(tiny_model, port):
    """Starts one of two machines."""
    with contextlib.ExitStack() as stack:

        def start(node, *flags, model=tiny_model, ranks=2, port=port, **options):
            own = ["-tp", ranks, "--nnodes", 2, "--node-rank", node, "--master-port", port]
            return stack.enter_context(Node(model, *own, *flags, **options))

        yield start


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-tp 3", "does not divide the 4 attention heads; the sizes that work for this model are 1, 2, 4\n"),
        ("-tp 3 --nnodes 2", "expected a multiple of --nnodes 2"),
        ("-tp 2 --nnodes 2 --node-rank 2", "--node-rank is 2, expected 0 to 1"),
        ("-tp 2 --nnodes 2 --headless", "--headless is given with --node-rank 0"),
        ("-tp 2 --nnodes 2 --master-addr 0.0.0.0", "give the address at which the others reach"),
        ("-tp 4 --nnodes 2 --batch-invariant", "only with two ranks"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(tiny_model, flags, words):
    assert words in refused_start(tiny_model, *flags.split())


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        (
            families.llama(num_attention_heads=12, num_key_value_heads=4),
            "-tp 6",
            "4 key-value heads; .* 1, 2, 4",
        ),
        (families.qwen3_moe(moe_intermediate_size=64), "-tp 4", "MLP of width 64; .* 1, 2"),
        (families.qwen3_moe(num_experts=3, num_experts_per_tok=2), "-tp 4 -ep", "the 3 experts; .* 1, 2"),
    ],
)
def test_a_refused_size_comes_with_those_that_work(tmp_path, config, flags, words):
    assert re.search(words + "\n", refused_start(Checkpoint(config, Gptq()).write(tmp_path), *flags.split()))


def test_a_busy_port_is_named(start, port):
    with socket.create_server(("127.0.0.1", port)):
        assert f"cannot listen on 127.0.0.1 port {port}" in start(0).failure()


def test_a_rank_that_never_joins_is_named_to_all(tiny_model, port):
    flags = ["-tp", 4, "--nnodes", 4, "--master-port", port, "--distributed-timeout-seconds", 3]
    with Node(tiny_model, *flags) as first, Node(tiny_model, *flags, "--node-rank", 2) as third:
        for node in (first, third):
            assert "rank 1 (--node-rank 1), rank 3 (--node-rank 3) did not join" in node.failure()


def test_an_absent_rank_0_is_named(start, port):
    log = start(1, "--distributed-timeout-seconds", 1).failure()
    assert f"rank 0 was not at 127.0.0.1 port {port} within 1 s (Connection refused)" in log


def test_another_program_on_the_port_is_told_from_rank_0(start, port):
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.settimeout(PATIENCE)
        node = start(1)
        with listener.accept()[0] as caller:
            caller.sendall(b"220 a mail server, with a greeting that is long enough to be read\r\n")
            assert "another program, or another version" in node.failure()


def test_only_a_rank_with_the_key_joins_and_the_key_is_never_sent(start, port):
    first = start(0, "--api-key", "another", KEY)
    with Relay(port) as relay:
        assert "the keys differ" in start(1, port=relay.port).failure()
        assert "the keys differ" in start(1, "--api-key", KEY + "2", port=relay.port).failure()
        second = start(1, port=relay.port, env={"VLLM_API_KEY": KEY})
        first.wait_for("Listening on")
        assert b"nibble ranks" in relay.seen and KEY.encode() not in relay.seen
        assert first.log.count("Refused a rank from 127.0.0.1") == 2 and KEY not in first.log + second.log


def test_a_rank_with_a_key_does_not_join_a_rank_0_without(start):
    first = start(0)
    assert "the keys differ" in start(1, "--api-key", KEY).failure()
    assert "Without --api-key" in first.log


def test_stray_bytes_and_wrong_ranks_do_not_disturb_joining(start, port):
    first = start(0)
    first.wait_for("Waiting at")
    noise = random.Random(1).randbytes
    strays = [b"GET / HTTP/1.1\r\n\r\n", noise(1), noise(92), noise(5000), b"nibble ranks 1\0\0" + noise(76)]
    with contextlib.ExitStack() as stack:
        for stray in [*strays, *[b""] * 200]:
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(stray)
        socket.create_connection(("127.0.0.1", port)).close()
        assert "rank 0 has --tensor-parallel-size 2 and --nnodes 2" in start(1, ranks=4).failure()
        second = start(1)
        first.wait_for("Listening on")
    first.process.terminate()
    assert first.process.wait(PATIENCE) == 0 and second.process.wait(PATIENCE) == 0


def test_a_node_rank_is_given_out_once(tiny_model, port):
    flags = ["-tp", 4, "--nnodes", 4, "--master-port", port]
    with Node(tiny_model, *flags) as first, Node(tiny_model, *flags, "-r", 1):
        first.wait_for("Rank 1 has joined")
        with Node(tiny_model, *flags, "-r", 1) as twin:
            assert "rank 1 is taken" in twin.failure()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--max-model-len 100", "--max-model-len 100, not unset"),
        ("-ep", "--enable-expert-parallel true, not unset"),
        ("--spec-method ngram --spec-tokens 2", "--speculative-config ngram with 2 tokens"),
        ('--hf-overrides {"rope_theta":5}', "checkpoint llama"),
        ("--cpu-isa auto", "device "),
    ],
)
def test_other_settings_are_named_to_both_sides(start, flags, words):
    for node in (start(0), start(1, *flags.split())):
        assert f"rank 1 differs from rank 0: it has {words}" in node.failure()


def test_a_checkpoint_counts_by_its_weights_and_not_by_its_path(start, tmp_path):
    checkpoint = Checkpoint(families.llama())
    first, _ = start(0), start(1, model=checkpoint.write(tmp_path / "copy"))
    first.wait_for("Listening on")
    checkpoint.weights["model.layers.1.mlp.up_proj.weight"].values[:] *= 2
    port = free_port()
    first, _ = start(0, port=port), start(1, port=port, model=checkpoint.write(tmp_path / "tuned"))
    assert "it has checkpoint llama" in first.failure()
