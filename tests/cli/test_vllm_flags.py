"""Every flag of `vllm serve` works, has no effect, or is refused with advice.

tools/record_vllm_flags.py wrote the list.
"""

import re
import shlex
from pathlib import Path

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.command import run_nibble
from support.minifloats import Fp8
from support.server import Server, refused_start

FLAGS = [line.split() for line in (Path(__file__).parent / "vllm_flags.txt").read_text().splitlines()]
VALUES = {"switch": [], "value": ["7"], "values": ["7", "8"]}
TOKENS = list(range(24))


@pytest.mark.parametrize("spelling", [1, -1], ids=["long", "short"])
def test_every_flag_is_known_and_takes_the_same_number_of_values(spelling):
    words = [word for flag in FLAGS for word in (flag[spelling], *VALUES[flag[0]])]
    log = run_nibble("serve", *words).stderr
    assert len(FLAGS) > 300 and "--enable-lora is not supported" in log
    assert not re.findall(r".*(?:unknown flag|ambiguous|unexpected|needs a value|more than once).*", log)
    assert all(len(advice) > 10 for advice in re.findall(r"is not supported(.*)", log))


def test_the_flags_without_effect_have_none(tiny_model):
    listed = run_nibble("serve", "--help=all").stdout
    hidden = ["--model", "--tokenizer-revision", "--logging-config", "--enable-prefix-caching"]
    others = {name: VALUES[kind] for kind, name, *_ in FLAGS if not re.search(f"  {name}[ ,\n]", listed)}
    others = {name: values for name, values in others.items() if name not in hidden}

    def line(names):
        return [word for name in names for word in (name, *others[name])]

    refused = re.findall(r"ERROR \S+ \S+ (--[\w-]+)", run_nibble("serve", tiny_model, *line(others)).stderr)
    idle = [name for name in others if name not in [*refused, "--enable-chunked-prefill"]]
    assert len(idle) > 200
    with Server(tiny_model, *line(idle)) as server, Server(tiny_model) as plain:
        assert server.score(TOKENS) == plain.score(TOKENS)
        assert re.search("without effect.* --mm-encoder-tp-mode", server.log) and "effect" not in plain.log


def test_a_published_line_starts(tmp_path):
    line = """--quantization fp8 --attention-config.backend FLASHINFER -ac.use_trtllm_attention=0
        --enable-log-requests --enable-log-outputs --kernel-config '{"moe_backend": "auto"}' -pp 1 -dp 1
        --runner generate --device-memory-utilization 0.8 --hf-token --max-num-seqs None --kv-cache-d auto
        -sc '{"method": "ngram", "draft_sample_method": "greedy", "rejection_sample_method": "standard"}'"""
    with Server(Checkpoint(families.llama(), Fp8("channel")).write(tmp_path), *shlex.split(line)) as server:
        assert server.complete("Once", max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("method", ["fp8", "modelopt_fp4"])
def test_a_format_that_the_checkpoint_lacks_is_not_passed_over(tiny_model, method):
    assert "--quantize-on-load" in refused_start(tiny_model, "--quantization", method)


@pytest.mark.parametrize("command", ["serve", "inspect", "check", "serve --dry-run 80G"])
def test_all_faults_of_a_line_come_at_once(tmp_path, command):
    (tmp_path / "flags.yaml").write_text("prot: 1\nseed: x\n")
    faults = {
        "--max-model-lne 8": "did you mean --max-model-len",
        "--port 65536": "65535",
        "-pp 2": "multiply --tensor-parallel-size",
        "--enable-lora": "merge the adapter",
        "-q bitsandbytes": "--quantize-on-load",
        "--tool-call-parser absent": "--tool-call-parser",
        "--reasoning-parser absent": "--reasoning-parser",
        "--spec-method eagle": "eagle",
        "-tp 3 --nnodes 2": "multiple of --nnodes",
        "--override-generation-config.top_p 2": "top_p",
        "--root-path llm": "--root-path",
        "--ssl-keyfile key.pem": "--ssl-certfile",
        "--device-ids first": "--device-ids",
        "--structured-outputs-config.compile_seconds 0": "compile_seconds",
    }
    run = run_nibble(
        *command.split(), "model", *" ".join(faults).split(), "--config", tmp_path / "flags.yaml"
    )
    assert run.returncode == 2 and run.stderr.count("ERROR") == len(faults) + 2, run.stderr
    assert [words for words in [*faults.values(), "--prot", "--seed"] if words not in run.stderr] == []


def test_the_reasoning_parser_is_checked_in_its_other_place_too():
    run = run_nibble("inspect", "model", "--structured-outputs-config.reasoning_parser", "absent")
    assert run.returncode == 2 and "found 'absent'" in run.stderr


def test_a_line_for_ray_is_told_how_to_reach_other_machines(tiny_model):
    run = run_nibble(
        "serve", tiny_model, "-tp", 2, "--distributed-executor-backend", "ray", "--dry-run", "80G"
    )
    assert run.returncode == 0 and re.search("WARNING.*Ray.*--nnodes", run.stderr), run.stderr


def test_device_ids_count_among_the_visible_gpus_and_only_once(tiny_model):
    visible = {"CUDA_VISIBLE_DEVICES": "4,5,6"}
    with Server(tiny_model, "-tp", 2, "--device-ids", "2,0", env=visible) as server:
        process = Path(f"/proc/{server.process.pid}")
        (rank,) = (process / "task" / process.name / "children").read_text().split()[:1]
        assert b"CUDA_VISIBLE_DEVICES=6,4" in Path(f"/proc/{rank}/environ").read_bytes().split(b"\0")
    assert "has no place 3" in refused_start(tiny_model, "--device-ids", "3", env=visible)
    assert "twice" in refused_start(tiny_model, "--device-ids", "1,1", env=visible)


@pytest.mark.parametrize("flag", ["--log-level", "--logging-config.log_level"])
def test_a_log_level_hides_what_is_below_it(tiny_model, flag):
    with Server(tiny_model, flag, "WARNING", "--seed", 1, "--seed", 2, "--load-format", "dummy") as server:
        assert "synthetic" in server.log and "INFO" not in server.log
