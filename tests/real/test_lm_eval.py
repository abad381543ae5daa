"""lm-eval gives the same results through `local-completions` as through its own Hugging Face back end."""

import json
import os
import subprocess
import sys

import pytest
from support.server import Server

FACTS = [
    ("The capital of France is", "Paris", "Rome", "a small fish"),
    ("The opposite of hot is", "cold", "loud", "seven"),
    ("Bees make", "honey", "furniture", "élan and café au lait"),
    ("The largest planet in the solar system is", "Jupiter", "Mars", "the Moon"),
    ("Two plus three is", "five", "six", "twenty-three"),
    ("A spider's number of legs is", "eight", "six", "four"),
    ("The chemical symbol for gold is", "Au", "Ag", "Go"),
    ("The language spoken in Brazil is", "Portuguese", "Spanish", "Brazilian"),
    ("Water freezes into", "ice", "steam", "sand"),
    ("The author of Hamlet is", "William Shakespeare", "Charles Dickens", "Homer"),
]
TASKS = {
    "scoring": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "generating": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["\n", "."], "do_sample": False, "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "]}],
    },
}


@pytest.fixture(scope="module")
def model(prepare):
    return prepare("llm-compressor-symmetric")[0]


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    """Runs the command line on both tasks. Gives their metrics, and each task's responses in order."""
    tasks = tmp_path_factory.mktemp("tasks")
    data = tasks / "facts.jsonl"
    data.write_text("\n".join(json.dumps({"text": text, "choices": choices}) for text, *choices in FACTS))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "doc_to_text": "text",
        "num_fewshot": 2,
    }
    for name, task in TASKS.items():
        (tasks / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))

    def run(*arguments):
        out = tmp_path_factory.mktemp("results")
        command = [sys.executable, "-m", "lm_eval", "--include_path", tasks, "--tasks", ",".join(TASKS)]
        env = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tasks / "cache")}
        subprocess.run([*command, "--log_samples", "--output_path", out, *arguments], check=True, env=env)
        results = json.loads(next(out.rglob("results_*.json")).read_text())["results"]
        metrics = results["scoring"]["acc,none"], results["generating"]["exact_match,none"]
        responses = {}
        for name in TASKS:
            samples = map(json.loads, next(out.rglob(f"samples_{name}_*.jsonl")).read_text().splitlines())
            ordered = sorted(samples, key=lambda sample: sample["doc_id"])
            responses[name] = [response for sample in ordered for response in sample["filtered_resps"]]
        return metrics, responses

    return run


@pytest.fixture(scope="module")
def reference(evaluate, model):
    return evaluate("--model", "hf", "--model_args", f"pretrained={model},dtype=float32", "--device", "cpu")


@pytest.mark.parametrize(
    "settings, batch",
    [("tokenizer_backend=remote,num_concurrent=4", "1"), ("tokenizer_backend=huggingface", "4")],
    ids=["our tokenizer, concurrent", "its tokenizer, batched"],
)
def test_agrees_with_the_hugging_face_back_end(evaluate, model, reference, device, settings, batch):
    with Server(model, "--enable-tokenizer-info-endpoint", device=device) as server:
        arguments = f"model={model},base_url={server.url}/v1/completions,{settings}"
        metrics, found = evaluate(
            "--model", "local-completions", "--model_args", arguments, "--batch_size", batch
        )
    expected_metrics, expected = reference
    pairs = list(zip(found["scoring"], expected["scoring"], strict=True))
    gaps = [abs(float(ours[0]) - float(theirs[0])) for ours, theirs in pairs]
    greedy = sum(ours[1] == theirs[1] for ours, theirs in pairs)
    texts = sum(a == b for a, b in zip(found["generating"], expected["generating"], strict=True))
    print(f"{metrics} against {expected_metrics}; loglikelihoods differ by {sum(gaps) / len(gaps):.4f}")
    print(f"{greedy} of {len(pairs)} greedy flags and {texts} of {len(FACTS)} texts are the same")

    assert min(expected_metrics) > 0 and {theirs[1] for _, theirs in pairs} == {"True", "False"}
    # Only the plain path is exact enough never to tip a near tie.
    tolerance, flips = (0.005, 0) if device == "plain" else (0.15, 1)
    assert sum(gaps) / len(gaps) < tolerance
    assert greedy >= len(pairs) - flips and texts >= len(FACTS) - flips
    assert metrics == pytest.approx(expected_metrics, abs=(flips + 0.01) / len(FACTS))
