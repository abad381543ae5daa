import itertools
import json
import re

import pytest
from support import families
from support.checkpoint import write_config
from support.command import run_nibble
from support.server import DEVICE_FLAGS


def table(output):
    return [line.split() for line in output.split("bandwidth\n")[1].splitlines()]


def test_every_combination_has_a_row_whose_figures_fit_together(tiny_model, device):
    cases = ["--input-len", "8,40", "--output-len", "1,24", "--streams", "1,3"]
    run = run_nibble("bench", tiny_model, *cases, *DEVICE_FLAGS[device])
    assert run.returncode == 0, run.stderr
    rows = table(run.stdout)
    assert [tuple(map(int, row[:3])) for row in rows] == list(itertools.product((8, 40), (1, 24), (1, 3)))
    bandwidth = float(re.search(r"reads ([\d.]+) GB/s", run.stdout)[1]) * 1e9
    for _, output, streams, prefill, decode, size, share in rows:
        assert float(prefill) > 0
        assert (decode == "-") == (output == "1")
        if output == "1" or streams != "1":
            assert share == "-"
        else:
            implied = 100 * float(decode) * int(size) / bandwidth
            assert float(share.rstrip("%")) == pytest.approx(implied, rel=0.1, abs=0.1)


def test_several_ranks_are_timed_as_one(tiny_model):
    run = run_nibble("bench", tiny_model, "--device", "cpu", "-tp", 2, "--input-len", 8, "--output-len", 8)
    assert run.returncode == 0, run.stderr
    (row,) = table(run.stdout)
    assert float(row[4]) > 0 and "Link: shared memory" in run.stderr


def test_bytes_per_token_count_the_weights_and_cache_that_a_token_reads(tmp_path):
    config = families.qwen3_moe()
    write_config(tmp_path, config)
    flags = ["--device", "cpu", "--load-format", "dummy", "--input-len", 100, "--output-len", 8]
    run = run_nibble("bench", tmp_path, *flags)
    assert "synthetic weights" in run.stdout
    unread = r"embed_tokens|experts\.[4-7]\."  # four experts of eight run
    weights = sum(
        2 * shape[0] * shape[-1]
        for name, shape in families.model_shapes(config)
        if len(shape) == 2 and not re.search(unread, name)
    )
    assert int(table(run.stdout)[0][5]) == pytest.approx(weights + 104 * 1024, rel=0.01)


def test_a_case_longer_than_the_model_is_refused(tiny_model):
    run = run_nibble("bench", tiny_model, "--device", "cpu", "--input-len", "8,2k")
    assert run.returncode == 1 and "2048" in run.stderr and not run.stdout


def test_a_baseline_names_what_became_slower(tiny_model, tmp_path):
    path = tmp_path / "baseline.json"
    line = ["bench", tiny_model, "--device", "cpu", "--input-len", 8, "--output-len", 8]
    assert run_nibble(*line, "--json", path).returncode == 0
    recorded = json.loads(path.read_text())

    def against(prefill, decode, *flags):
        recorded["cases"][0]["prefill_tokens_per_second"] *= prefill
        recorded["cases"][0]["decode_tokens_per_second"] *= decode
        path.write_text(json.dumps(recorded), encoding="utf-8-sig")
        return run_nibble(*line, "--baseline", path, *flags)

    assert against(1e-6, 1e-6).returncode == 0
    slower = against(1, 1e12)
    assert slower.returncode == 1 and "decode_tokens" in slower.stderr and "prefill_" not in slower.stderr
    other = against(1, 1, "--streams", 2)
    assert other.returncode == 1 and "has no case" in other.stderr and not other.stdout
    path.write_text("[]")
    assert "is not from `nibble bench --json`" in run_nibble(*line, "--baseline", path).stderr


def test_a_baseline_names_the_operation_that_lost_most(tiny_model, tmp_path, device):
    line = ["bench", tiny_model, *DEVICE_FLAGS[device], "--input-len", 8, "--output-len", 64]
    path = tmp_path / "baseline.json"
    run = run_nibble(*line, "--breakdown", "--json", path)
    if device != "cuda":
        assert run.returncode == 1 and "--breakdown needs --device cuda" in run.stderr
        return
    assert re.search(r"attend +[\d.]+ +[\d.]+ +[\d.]+%", run.stdout)
    recorded = json.loads(path.read_text())
    case = recorded["cases"][0]
    case |= {name: 0 for name in case if name.endswith("_us")}
    case |= {"decode_tokens_per_second": 1e12, "prefill_tokens_per_second": 1}
    path.write_text(json.dumps(recorded))
    slower = run_nibble(*line, "--baseline", path, "--json", tmp_path / "now.json")
    now = json.loads((tmp_path / "now.json").read_text())["cases"][0]
    longest = max((name for name in now if re.fullmatch("decode_.*_us", name)), key=now.get)
    assert slower.returncode == 1 and f"lost most: {longest}" in slower.stderr
