"""The trained models under NIBBLE_SHARED, with drafts. tests/server/test_tools.py has their chats."""

import json

import pytest
from support.drafting import AUTO, Counts, estimated_gain, speculate
from support.server import Server


def write_the_greedy_texts(server, folder):
    expected = json.loads((folder / "expected.json").read_text())
    prompts = [entry["prompt"] for entry in expected["greedy"]]
    reply = server.complete(prompts, max_tokens=72, temperature=0, return_token_ids=True)
    assert [choice["token_ids"] for choice in reply["choices"]] == [e["tokens"] for e in expected["greedy"]]
    return expected


@pytest.mark.parametrize("drafts", [1, 3])
@pytest.mark.parametrize("name", ["glm4-moe-lite", "glm4-moe-lite-w4g32"])
def test_mtp_keeps_the_text_and_reaches_the_expected_acceptance(shared, device, name, drafts):
    folder = shared / "models" / name
    with Server(folder, *speculate("mtp", drafts), device=device) as server:
        wanted = write_the_greedy_texts(server, folder)["mtp"][str(drafts)]["acceptance"]
        assert Counts.of(server).acceptance == pytest.approx(wanted, abs=0.03)
        # Now the prompts come from the prefix cache, the MTP layer's part too.
        before = Counts.of(server)
        write_the_greedy_texts(server, folder)
        assert (Counts.of(server) - before).acceptance == pytest.approx(wanted, abs=0.03)


def test_lookup_keeps_the_text_of_a_model_with_windows(shared, device):
    folder = shared / "models" / "cohere2-w4g128-asym"
    with Server(
        folder, *speculate("ngram", 4, prompt_lookup_min=1, prompt_lookup_max=4), device=device
    ) as server:
        write_the_greedy_texts(server, folder)
        assert 0 < Counts.of(server).acceptance < 1


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("glm4-moe-lite", "mtp"),
        ("glm4-moe-lite-w4g32", "mtp"),
        ("cohere2", "ngram"),
        ("cohere2-w4g128-asym", "ngram"),
    ],
)
def test_the_default_comes_near_the_best_fixed_depth(shared, name, method):
    folder = shared / "models" / name
    greedy = json.loads((folder / "expected.json").read_text())["greedy"]

    def gain(flags):
        with Server(folder, *flags) as server:
            for entry in greedy:
                reply = server.complete(
                    entry["prompt"], max_tokens=72, temperature=0, ignore_eos=True, return_token_ids=True
                )
                assert reply["choices"][0]["token_ids"] == entry["tokens"]
            return estimated_gain(server)

    keys = {"prompt_lookup_min": 2, "prompt_lookup_max": 32}
    fixed = [gain(speculate(method, depth, **keys)) for depth in (1, 2, 3)]
    default = gain(AUTO)
    print(name, fixed, default)
    assert default > 0.95 * max(1, *fixed)
