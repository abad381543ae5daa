"""The flags, the log and the benchmark."""

import re

import pytest
from support import families
from support.checkpoint import write_config
from support.command import run_nibble
from support.drafting import AUTO, NO_DRAFTS, RING, predictable, speculate
from support.formats import Gptq
from support.server import DEVICE_FLAGS, Server, refused_start


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return predictable(families.glm4_moe, doubt=0).write(tmp_path_factory.mktemp("settings"))


@pytest.mark.parametrize(
    "line, wanted",
    [
        (
            "--speculative-config.method mtp --speculative-config.num_speculative_tokens 2",
            "2 a step, from the MTP",
        ),
        ("-sc.method=glm4_moe_mtp", "up to 15 a step, from the MTP layer .* 8 bits, and by looking"),
        (
            '--speculative_config {"method":"deepseek_mtp","draft_head_bits":16}',
            "up to 15 a step, from .* 16 bits",
        ),
        ("--spec-method mtp --spec-tokens 7 -sc.draft_tensor_parallel_size 1", "7 a step, from the MTP"),
        ("-sc.num_speculative_tokens 3", "3 a step, from the MTP"),
        ("", "up to 15 a step, from the MTP layer .*, and by looking up the last 2 to 32"),
        ("--spec-method ngram", "up to 15 a step, by looking up the last 2 to 32"),
        ("--spec-method ngram --spec-tokens 3", "3 a step, by looking up the last 5 to 5"),
        ("--spec-model [ngram] -sc.prompt_lookup_max 4", "up to 15 a step, by looking up the last 4 to 4"),
        ("-sc.method ngram -sc.prompt_lookup_min 2 -sc.prompt_lookup_max 6", "up to 15 a step, by .* 2 to 6"),
    ],
)
def test_spellings(model, line, wanted):
    with Server(model, *line.split()) as server:
        assert re.search(f"Drafts: {wanted}", server.log)


@pytest.mark.parametrize(
    "line, wanted",
    [
        ("-sc.method eagle3", '"eagle3" is not supported; use mtp'),
        ("--spec-tokens 16", '"num_speculative_tokens" is 16, expected .*15'),
        ("-sc.synthetic_acceptance_rates [0.9]", "needs --load-format dummy"),
        ("-sc.synthetic_acceptance_rates [0.5,0.6] --load-format dummy", "must fall"),
        ("--spec-tokens 0", '"num_speculative_tokens" is 0'),
        ("--spec-tokens 2 -sc.num_speculative_tokens 2", "also given by --spec-tokens"),
        ("-sc.method mtp -sc.num_speculative_token 2", '"num_speculative_token" is not supported'),
        ("-sc.draft_head_bits 6", '"draft_head_bits" is 6'),
        ("-sc.method ngram -sc.prompt_lookup_min 4 -sc.prompt_lookup_max 3", '"prompt_lookup_max" is 3'),
        ("-sc.method ngram -sc.model other", "uses none"),
        ("-sc.model /no/such/folder", "--speculative-config.model: /no/such/folder"),
        ("--spec-tokens 3 --max-num-batched-tokens 3", "a token and its drafts need 4"),
    ],
)
def test_refusals(model, line, wanted):
    assert re.search(wanted, refused_start(model, *line.split()))


def test_only_a_server_that_drafts_has_the_counters(model):
    with Server(model, *NO_DRAFTS) as server:
        assert "spec_decode" not in server.get("/metrics").text and "Drafts" not in server.log


def log_after(model, prompt, *flags, **fields):
    """The load is logged once more at the end."""
    with Server(model, *speculate("mtp", 1), *flags) as server:
        server.complete(prompt, max_tokens=241, temperature=0, **fields)
    return server.log


def test_the_log_shows_what_drafts_gain_and_warns_of_a_loss(model):
    log = log_after(model, RING[:5])
    assert "2.00 tokens a step, 100% of drafts accepted (by position 100%)" in log and "cost more" not in log
    assert re.search(r"an estimated 1\.\d+ times as fast as without", log)
    log = log_after(model, RING[:5], allowed_token_ids=RING[:1])
    assert "1.00 tokens a step, 0% of drafts" in log and "Drafts cost more than they gain" in log
    assert "Load:" not in log_after(model, RING[:5], "--disable-log-stats")


def bench(folder, *flags):
    run = run_nibble("bench", folder, "--input-len", 40, "--output-len", 61, *flags)
    assert run.returncode == 0, run.stderr
    return run.stdout, [
        list(map(float, row.split())) for row in run.stdout.split("tokens/step\n")[1].splitlines()
    ]


@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_the_benchmark_times_whole_steps(model, device, method):
    _, rows = bench(model, *speculate(method, 3), "--streams", "1,3", *DEVICE_FLAGS[device])
    for _, _, streams, _, decode, step_ms, tokens in rows:
        assert decode == pytest.approx(streams * tokens * 1000 / step_ms, rel=0.05)
        assert 2 < tokens <= 4 if method == "mtp" else 1 <= tokens < 1.5


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ([*speculate("mtp", 3, synthetic_acceptance_rates=[0.85, 0.7, 0.55])], 3.1),
        ([*speculate("ngram", 4, synthetic_acceptance_rates=[0.5])], 1.9375),
        ([*AUTO, "-sc.synthetic_acceptance_rates", "[0]"], 1),
    ],
    ids=["mtp", "ngram", "never"],
)
def test_forced_acceptance_gives_the_tokens_that_its_rates_add_up_to(model, device, flags, wanted):
    more = ["--load-format", "dummy", "--streams", 8, "--output-len", 400]
    _, [row] = bench(model, *flags, *more, *DEVICE_FLAGS[device])
    assert row[-1] == pytest.approx(wanted, abs=0.12)


def test_dummy_weights_have_an_mtp_layer_in_the_formats_of_its_config(tmp_path):
    plain = families.glm4_moe()
    for name, config in {"plain": plain, "packed": plain | {"quantization_config": Gptq().config()}}.items():
        write_config(tmp_path / name, config)
    flags = ["--device", "cpu", "--load-format", "dummy", "--spec-method", "mtp"]
    assert re.search("MTP: +dummy int4", bench(tmp_path / "packed", *flags)[0])
    output, _ = bench(tmp_path / "packed", *flags, "--spec-model", tmp_path / "plain")
    assert re.search(r"MTP: +dummy BF16 \([^)]*\)\n", output) and "int4" in output
