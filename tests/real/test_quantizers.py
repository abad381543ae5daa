"""A real model, as the real quantizers write it, gives transformers' logprobs."""

import pytest
from support.gpu import cuda_server_or_skip, needs_gpu
from support.logprobs import decoding_distance, distance
from support.server import Server

RECIPES = ["llm-compressor-symmetric", "llm-compressor-asymmetric", "gptqmodel-gptq", "gptqmodel-awq"]
ONLINE = {"HF_HUB_OFFLINE": "0"}


def check(server, expected, device):
    tokens, tolerance = expected["tokens"], 0.005 if device == "plain" else 0.08
    assert server.call("/tokenize", prompt=expected["text"])["tokens"] == tokens
    found = distance(server.score(tokens), expected["logprobs"])
    print(f"differs from transformers by {found:.4f}")
    assert found < tolerance
    assert decoding_distance(server, [tokens[:20]], 24) < tolerance
    return tolerance


def check_chat(server):
    question = {"role": "user", "content": "What is the capital of France?"}
    answer = server.chat([question], temperature=0, max_tokens=20)["choices"][0]["message"]["content"]
    print(answer)
    assert "Paris" in answer


@pytest.mark.parametrize("recipe", RECIPES)
def test_quantized(prepare, recipe, device):
    folder, expected = prepare(recipe)
    with Server(folder, device=device) as server:
        tolerance = check(server, expected, device)
    # Quantizing moves the logprobs by far more than is tolerated, so other weights could not pass.
    assert distance(expected["logprobs"], prepare("unquantized")[1]["logprobs"]) > 2 * tolerance


@needs_gpu
@pytest.mark.parametrize(
    "flags", ["--kernel auto", "--kernel mma", "--kernel wgmma", "--imitate-shared-memory 100K"]
)
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_cuda_kernel_family(prepare, recipe, flags):
    folder, expected = prepare(recipe)
    with cuda_server_or_skip(folder, *flags.split()) as server:
        check(server, expected, "cuda")
        check_chat(server)


def test_unquantized_from_the_hub(prepare, hub_model, device):
    _, expected = prepare("unquantized")
    with Server(hub_model, device=device, env=ONLINE, timeout=600) as server:
        check(server, expected, device)


def test_what_make_run_serves_answers_a_question(hub_model, device):
    with Server(hub_model, device=device, env=ONLINE, timeout=600) as server:
        check_chat(server)
