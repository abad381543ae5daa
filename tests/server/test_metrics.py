import os
import re
import shutil
import subprocess

import pytest
from support.server import ROOT, Server

LABELS = 'engine="0",model_name="a \\"b\\"\\\\\\n"'


@pytest.fixture(scope="module")
def scraped(reciter_model):
    """The page and the replies, after 2 samples that end by themselves, a stop string and a limit."""
    with Server(reciter_model, "--served-model-name", 'a "b"\\\n', "--spec-method", "ngram") as server:
        prompt = "x" * 99 + "\n"
        requests = [{"n": 2}, {"stop": "y"}, {"max_tokens": 2}]
        replies = [server.complete(prompt, temperature=0, **fields) for fields in requests]
        return server.get("/metrics"), replies


def test_the_counts_are_those_of_the_replies(scraped):
    response, replies = scraped
    assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    lines = [line.rsplit(" ", 1) for line in response.text.splitlines() if not line.startswith("#")]
    assert all(name.startswith("vllm:") and LABELS in name for name, _ in lines)
    values = {name[5:].replace(LABELS, "").replace("{}", ""): float(value) for name, value in lines}
    generated = sum(reply["usage"]["completion_tokens"] for reply in replies)
    cached = sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    expected = {
        "num_requests_running": 0,
        "num_requests_waiting": 0,
        "kv_cache_usage_perc": 0,
        "prompt_tokens_total": 400,
        "prefix_cache_queries_total": 400,
        'request_success_total{,finished_reason="stop"}': 3,
        'request_success_total{,finished_reason="length"}': 1,
        'request_success_total{,finished_reason="abort"}': 0,
        "request_generation_tokens_sum": generated,
        "request_prompt_tokens_sum": 400,
        'request_prompt_tokens_bucket{,le="50.0"}': 0,
        'request_prompt_tokens_bucket{,le="100.0"}': 4,
        'request_prompt_tokens_bucket{,le="+Inf"}': 4,
        "request_params_n_count": 3,
        "request_params_n_sum": 4,
        "request_params_max_tokens_sum": 50,
        "request_max_num_generation_tokens_sum": 13 + 3 + 2,
    }
    assert {name: values[name] for name in expected} == expected
    assert values["generation_tokens_total"] >= generated  # the engine runs on a little past a stop string
    assert values["prefix_cache_hits_total"] == values["prompt_tokens_cached_total"] >= cached > 0
    assert values["request_prefill_kv_computed_tokens_sum"] == 400 - values["prompt_tokens_cached_total"]
    assert values["iteration_tokens_total_sum"] > values["request_prefill_kv_computed_tokens_sum"]

    def seconds(name):
        assert values[f"{name}_seconds_count"] == 4
        return values[f"{name}_seconds_sum"]

    phases = [seconds(f"request_{phase}_time") for phase in ("queue", "prefill", "decode")]
    assert min(phases) >= 0 and sum(phases) == pytest.approx(seconds("e2e_request_latency"))
    assert sum(phases[1:]) == pytest.approx(seconds("request_inference_time"))
    rounding = 1e-9  # a short reply's tokens may all come at once
    assert sum(phases[:2]) - rounding <= seconds("time_to_first_token") <= sum(phases) + rounding


def test_promtool_objects_only_to_vllms_names(scraped):
    """Its style rules keep colons for recording rules, and `_total` for counters."""
    promtool = shutil.which("promtool", path=f"{ROOT / '.venv' / 'bin'}:{os.environ['PATH']}")
    if not promtool:
        pytest.skip("no promtool; `make test` installs it")
    page = scraped[0].text
    run = subprocess.run([promtool, "check", "metrics"], input=page, capture_output=True, text=True)
    findings = (run.stdout + run.stderr).splitlines()
    excused = "vllm:\\w+ metric names should not contain ':'|vllm:iteration_tokens_total non-counter .*"
    assert findings and [line for line in findings if not re.fullmatch(excused, line)] == []


@pytest.mark.parametrize("dtype", ["auto", "fp8"])
def test_the_cache_names_its_type(tiny_model, dtype):
    with Server(tiny_model, "--kv-cache-dtype", dtype) as server:
        assert f'cache_dtype="{dtype}"' in server.get("/metrics").text
