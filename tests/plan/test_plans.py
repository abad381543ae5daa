"""The GPU's steps for full-size models on cards that are not here."""

import collections

import pytest
from support.cases import CASES
from support.drafting import AUTO, NO_DRAFTS, speculate

CARDS = ["H100", "A100", "RTX 4090", "RTX PRO 6000", "GB10"]
Task = collections.namedtuple("Task", "kernel blocks threads shared stream late", defaults=[None])


def tasks_of(text):
    return [Task(*(int(w) if w.isdigit() else w for w in line.split())) for line in text.splitlines()]


def second_layer(tasks, last_kernel):
    ends = [i for i, task in enumerate(tasks) if task.kernel == last_kernel]
    return tasks[ends[0] + 1 : ends[1] + 1]


@pytest.mark.parametrize("card", CARDS)
def test_every_family_is_sound_on_every_card(probe, any_model, card):
    assert int(probe(any_model, card, "check 30")) > 10_000


@pytest.mark.parametrize("card", ["H100", "RTX PRO 6000"])
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("flash", speculate("mtp", 3)),
        ("flash", AUTO),
        ("flash", ["-tp", 2, "--max-num-seqs", 5, "--max-num-batched-tokens", 300, *AUTO]),
        ("glm-mix", ["-tp", 4, "--batch-invariant", "--max-num-batched-tokens", 512, *AUTO]),
        ("command-a", AUTO),
        ("glm5", ["-tp", 4, "--imitate-ranks", 4, "--max-num-seqs", 8, *AUTO]),
        ("glm-mix", ["-tp", 4, "--dbo-prefill-token-threshold", 256, "--max-num-seqs", 20, *AUTO]),
        ("flash", ["-tp", 2, "-dcp", 2, "--max-num-seqs", 40, *AUTO]),
        ("glm-quarter", ["--imitate-ranks", 4, "--max-num-seqs", 70, *AUTO]),
        ("flash", ["--imitate-ranks", 2, "--max-num-seqs", 8]),
        ("flash", ["-tp", 2, "-dcp", 2, "--imitate-ranks", 2, "--max-num-seqs", 40, *AUTO]),
        ("flash", ["-tp", 2, "--kv-cache-dtype", "fp8", *speculate("mtp", 1)]),
        ("flash", ["--batch-invariant", "--max-num-batched-tokens", 1024]),
        ("flash", ["--max-num-seqs", 3, "--max-num-batched-tokens", 300, *speculate("mtp", 2)]),
        ("flash", ["--max-num-seqs", 1000]),
        ("glm-mix", ["-tp", 4, "-ep", *speculate("ngram", 7)]),
        ("glm-mix", ["-tp", 4, "--batch-invariant", "--max-num-batched-tokens", 512]),
        ("command-a", ["-tp", 2, *speculate("ngram", 3)]),
        ("command-a", ["--quantize-activations", 8, "--kv-cache-dtype", "int8_per_token_head"]),
        ("flash", ["--quantize-activations", 8, "-tp", 2, "-ep", *AUTO]),
        ("llama-70b", ["--quantize-activations", 8]),
        ("qwen-27b", ["--quantize-activations", 8, *AUTO]),
        ("qwen-27b", AUTO),
        ("qwen-35b", ["-tp", 2, "-ep", "--batch-invariant", *speculate("mtp", 3)]),
        ("glm5", ["-tp", 4, "--kv-cache-dtype", "fp8", *AUTO]),
        ("glm5", ["-tp", 2, "-ep", "--batch-invariant", "--max-model-len", 2052, *speculate("mtp", 5)]),
        ("north", ["-tp", 2, "-ep", *speculate("ngram", 3)]),
        ("flash", ["--cpu-offload-gb", 10, *AUTO]),
        ("glm5", ["--cpu-offload-gb", 200, "--max-num-batched-tokens", 4096]),
        ("qwen-35b", ["-tp", 2, "-ep", "--cpu-offload-gb", 100, *speculate("mtp", 3)]),
    ],
)
def test_options_are_sound(probe, full_size_folder, model, flags, card):
    assert int(probe(full_size_folder(model), card, "check 60", *flags)) > 10_000


@pytest.mark.parametrize("card", ["H100", "RTX PRO 6000"])
@pytest.mark.parametrize("length", [248, 900, 32768])
@pytest.mark.parametrize("model", ["flash", "qwen3-30b"])
def test_one_slot_has_room_for_a_chunk_of_any_size(probe, full_size_folder, model, length, card):
    flags = "--max-num-seqs", 1, "--max-model-len", length, "--hf-overrides", '{"num_hidden_layers": 3}'
    assert int(probe(full_size_folder(model), card, "chunks 1100", *flags, *NO_DRAFTS)) > 10_000


@pytest.mark.parametrize("name", CASES)
def test_every_format_is_sound(probe, tmp_path, name):
    folder = CASES[name].build().write(tmp_path)
    for card in "H100", "RTX 4090":
        assert int(probe(folder, card, "check 200", "--load-format", "auto")) > 1000


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("triggers", "direct_up: it reads residual before that is complete"),
        ("streams", "the two streams race for mlp_activations"),
        ("scratch", "overlaps another of its buffers"),
        ("pointers", "points to undeclared scratch"),
    ],
)
def test_a_planted_fault_is_found(probe, full_size_folder, fault, message):
    assert message in probe(full_size_folder("flash"), "H100", f"plant {fault}", fails=True)


def test_one_stream_of_flash_takes_ten_kernels_a_layer(probe, full_size_folder):
    tasks = tasks_of(probe(full_size_folder("flash"), "H100", "decode 1", *NO_DRAFTS))
    layer = second_layer(tasks, "direct_down")
    assert [task.kernel for task in layer] == [
        *("register_gemv", "register_gemv", "absorb_and_store", "paged_attention", "merge_splits"),
        *("stream_gemv", "stream_gemv", "stream_gemv_pair", "direct_up", "direct_down"),
    ]
    assert [task.kernel for task in layer if task.late] == ["stream_gemv_pair"]
    assert len(tasks) == 477


@pytest.mark.parametrize(
    ("model", "card", "flags", "screened"),
    [
        ("flash", "H100", NO_DRAFTS, True),
        ("command-a", "RTX PRO 6000", ["-tp", 2], True),
        ("flash", "H100", ["--batch-invariant"], False),
        ("flash", "H100", ["--quantize-on-load", 8], False),
        ("flash", "RTX 4090", NO_DRAFTS, False),
    ],
)
def test_a_16_bit_head_is_screened_where_memory_is_ample(
    probe, full_size_folder, model, card, flags, screened
):
    assert ("refine_logits" in probe(full_size_folder(model), card, "decode 1", *flags)) == screened


def test_the_shared_expert_runs_beside_the_router_until_either_fills_the_gpu(probe, full_size_folder):
    def on_the_side(order):
        return sum(
            task.stream == "side" for task in tasks_of(probe(full_size_folder("flash"), "H100", order))
        )

    assert [on_the_side(order) for order in ("decode 1", "decode 16", "decode 256", "prefill 257")] == [
        0,
        46,
        46,
        0,
    ]
    assert "side" not in probe(full_size_folder("command-a"), "H100", "decode 8")


@pytest.mark.parametrize(
    ("rows", "kernel"), [(4, "direct_up"), (5, "top_k"), (33, "sort_pairs"), (256, "contiguous_wgmma")]
)
def test_where_kernels_take_over(probe, full_size_folder, rows, kernel):
    before, after = (probe(full_size_folder("flash"), "H100", f"prefill {n}") for n in (rows - 1, rows))
    assert kernel in after and (rows == 4 or kernel not in before)


def test_ranks_reduce_a_long_prompt_in_halves(probe, full_size_folder):
    def reduced_rows(rows, *flags):
        tasks = tasks_of(
            probe(full_size_folder("glm-mix"), "H100", f"prefill {rows}", "-tp", 4, *NO_DRAFTS, *flags)
        )
        return [task.blocks for task in tasks if task.kernel == "all_reduce"]

    assert reduced_rows(2100) == [1088, 1012] * 184
    assert reduced_rows(2000) == [2000] * 184
    assert reduced_rows(2100, "--no-enable-dbo") == [2100] * 184
