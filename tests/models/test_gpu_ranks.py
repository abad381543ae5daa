"""Ranks that share one GPU give transformers' logprobs and one rank's replies."""

import os
import re
import signal
import subprocess

import pytest
from support.drafting import AUTO, DRAFT_CASES, PROMPT, Counts, speculate
from support.gpu import needs_gpu
from support.logprobs import decoding_distance, distance
from support.machines import ranks_on_one_gpu, sharing_one_gpu
from support.server import BINARY, PATIENCE, Server

pytestmark = needs_gpu


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("kv_b-gptq", 2, []),
        ("cohere2-four-heads", 4, []),
        ("mixed-glm4_moe", 2, []),
        ("mixed-latent-four-heads", 4, []),
        ("glm4_moe_lite-as-flash", 2, ["-ep"]),
        ("qwen3_moe-respelled", 4, ["-ep"]),
        ("qwen3_5_moe-mixed", 2, []),
        ("glm5_next-fp8", 2, []),
        ("glm5_next-nvfp4", 4, ["-ep"]),
    ],
)
def test_cuda_ranks_match_transformers(recorded, name, ranks, flags):
    model = recorded(name)
    with ranks_on_one_gpu(model.folder, ranks, *flags) as server:
        assert distance(server.score(model.tokens), model.logprobs) < model.tolerance("cuda")
        with Server(model.folder, device="plain") as reference:
            for prompts in [model.tokens[:9]], [model.tokens[:length] for length in range(1, 7)]:
                assert decoding_distance(server, prompts, 12, reference) < 2 * model.tolerance("cuda")
        assert re.search(r"Link: NCCL 2\.\d+ over sockets on lo; a reduction takes \d+ us", server.log)
        assert server.stop() == 0 and all(other.process.wait(PATIENCE) == 0 for other in server.others)


def replies(server):
    """The first two compare the ranks' winners only; the last their shortlists."""
    fields = {"max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
    draws = [
        {"temperature": 0},
        {"seed": 1, "temperature": 1.5},
        {"seed": 2, "temperature": 1.5, "top_p": 0.9},
    ]
    return [server.complete(PROMPT, **fields, **draw)["choices"][0]["token_ids"] for draw in draws]


@pytest.mark.parametrize(
    ("name", "ranks", "drafts"),
    [
        ("lite-packed", 2, speculate("mtp", 3)),
        ("gptq-bf16", 4, speculate("mtp", 3)),
        ("lite-packed", 2, AUTO),
    ],
    ids=["latent", "grouped", "auto"],
)
def test_cuda_ranks_draft_as_one_does(tmp_path, name, ranks, drafts):
    folder = DRAFT_CASES[name]().write(tmp_path)
    with Server(folder, *drafts, device="cuda") as server:
        expected, own_counts = replies(server), Counts.of(server)
    with ranks_on_one_gpu(folder, ranks, *drafts) as server:
        assert replies(server) == expected and expected[0] != expected[1]
        assert Counts.of(server).acceptance == pytest.approx(
            own_counts.acceptance, abs=0.1 if drafts == AUTO else 0.05
        )


def test_cuda_ranks_end_when_one_dies(tiny_model):
    with ranks_on_one_gpu(tiny_model, 2) as server:
        server.complete([1, 2, 3], max_tokens=2)
        server.others[0].process.kill()
        assert server.post("/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 50}).status_code == 503
        assert server.process.wait(PATIENCE) == 1 and re.search("[Rr]ank 1", server.log)


@pytest.mark.parametrize(
    "name", ["mixed-glm4_moe", "glm4_moe_lite-as-flash", "cohere2-four-heads", "glm5_next-fp8"]
)
def test_cuda_imitated_ranks_match_transformers(recorded, name):
    """Steps of these sizes take every kernel that can end an operation."""
    model = recorded(name)
    with (
        Server(model.folder, "--imitate-ranks", 4, device="cuda") as server,
        Server(model.folder, device="plain") as reference,
    ):
        assert distance(server.score(model.tokens), model.logprobs) < model.tolerance("cuda")
        for count in 1, 2, 4, 12:
            prompts = [model.tokens[: length + 1] for length in range(count)]
            assert decoding_distance(server, prompts, 12, reference) < 2 * model.tolerance("cuda")


@pytest.mark.parametrize(
    ("name", "ranks", "memory"),
    [("lite-packed", 2, "peer"), ("lite-packed", 2, "host"), ("gptq-bf16", 4, "peer")],
)
def test_cuda_processes_fuse_reductions_at_changing_depths(tmp_path, name, ranks, memory):
    folder = DRAFT_CASES[name]().write(tmp_path)
    with Server(folder, *AUTO, device="cuda") as server:
        expected = replies(server)
    with ranks_on_one_gpu(folder, ranks, *AUTO, memory=memory) as server:
        assert f"Reductions of up to 64 tokens go through {memory} memory" in server.log
        assert replies(server) == expected
        assert server.stop() == 0 and all(other.process.wait(PATIENCE) == 0 for other in server.others)


def test_cuda_fused_sums_have_the_bits_of_gathered_ones(recorded):
    """The short prompt takes the fused all-reduce, and the long one goes through NCCL."""
    model = recorded("mixed-glm4_moe")
    flags = ["--batch-invariant", "--no-enable-prefix-caching"]
    with ranks_on_one_gpu(model.folder, 2, *flags, memory="host") as server:
        assert server.score(model.tokens[:30]) == server.score((model.tokens * 4)[:100])[:29]


def test_cuda_rank_that_stops_among_fused_reductions_is_named(tiny_model):
    """By the waiting kernel or by the heartbeats, whichever comes first."""
    body = {"prompt": [1, 2, 3], "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with ranks_on_one_gpu(tiny_model, 2, "--distributed-timeout-seconds", 10, memory="peer") as server:
        events = (line for line in server.post("/v1/completions", body, stream=True).iter_lines() if line)
        assert b"choices" in next(events)
        server.others[0].process.send_signal(signal.SIGSTOP)
        assert b"rank 1" in list(events)[-2] and server.process.wait(PATIENCE) == 1


def test_cuda_check_reports_on_every_way_to_reduce(tiny_model):
    flags, envs = sharing_one_gpu(2)
    checks = [
        subprocess.Popen(
            list(map(str, [BINARY, "check", tiny_model, *flags, "--node-rank", rank])),
            env=os.environ | env,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, env in enumerate(envs)
    ]
    for check in checks:
        report = check.communicate(timeout=PATIENCE)[0]
        print(report)
        assert check.returncode == 0 and "WRONG" not in report
        for way in "NCCL", "peer memory", "host memory":
            assert re.search(rf"^  {way} +\d+\.\d", report, re.MULTILINE)
