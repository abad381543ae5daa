"""Drafts change the speed and nothing else."""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import families
from support.drafting import AUTO, NO_DRAFTS, RING, Counts, predictable, silence, speculate
from support.logprobs import decoding_distance, generate
from support.server import CACHE_VALUE_BYTES, GLM_PARSERS, Server
from support.tiers import metric

METHODS = {
    "mtp": speculate("mtp", 3),
    "ngram": speculate("ngram", 5, prompt_lookup_min=1, prompt_lookup_max=3),
    "auto": AUTO,
}
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}{{ m.content }}{% endfor %}{{ '<think>' if think else '</think>' }}"
)
LETTERS = list(b"abcdefgh")
SUCCESSORS = dict(zip(RING, RING[1:] + RING[:1], strict=True))
# Prompts end in a short loop of letters, which both methods can guess and a grammar can cut across.
SUCCESSORS |= dict(zip(LETTERS, LETTERS[1:] + LETTERS[:1], strict=True))
SUCCESSORS |= {ord(">"): ord("a"), ord('"'): ord("c")}
SCHEMA = {"type": "object", "properties": {"s": {"type": "string", "maxLength": 12}}, "required": ["s"]}
TOOLS = [{"type": "function", "function": {"name": "abc", "parameters": SCHEMA}}]


@pytest.fixture(scope="module")
def checkpoint(device):
    """Only the plain path computes a row alike in every batch. The others get a model without near ties."""
    checkpoint = predictable(families.glm4_moe, successors=SUCCESSORS, doubt=0.5)
    return checkpoint if device == "plain" else silence(checkpoint)


@pytest.fixture(scope="module")
def servers(tmp_path_factory, checkpoint, device):
    """Those with drafts have short steps and few pages, so that they chunk, evict and preempt."""
    folder = checkpoint.write(tmp_path_factory.mktemp("replies"), chat_template=TEMPLATE)
    cache_bytes = 704 * 3 * 512 * CACHE_VALUE_BYTES[device]
    tight = ["--max-num-seqs", 8, "--max-num-batched-tokens", 64, "--kv-cache-memory-bytes", cache_bytes]
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(
                Server(folder, *GLM_PARSERS, "--max-model-len", 256, *flags, device=device)
            )
            for name, flags in {
                "off": NO_DRAFTS + tight[:2],
                **{name: f + tight for name, f in METHODS.items()},
            }.items()
        }


def random_request(seed):
    pick = random.Random(seed)
    text = "abcdefgh" * pick.randint(1, 10) + "".join(pick.choices("abcdefgh", k=pick.randint(0, 9)))
    body = {"seed": seed, "max_tokens": pick.choice([1, 2, 7, 30, 150]), "return_token_ids": True}
    options = {
        "temperature": [0, 0, 0.6, 1.3],
        "top_p": [0.5, 0.95],
        "top_k": [2, 20],
        "min_p": [0.01],
        "repetition_penalty": [1.3, 2],
        "presence_penalty": [1.5, -1],
        "frequency_penalty": [0.4, 2],
        "logit_bias": [{"100": -3, "120": 5}],
        "n": [2],
        "stop": [["ha"], ["fgh", "ec"]],
        "stop_token_ids": [[ord("g")]],
        "min_tokens": [min(count, body["max_tokens"]) for count in (3, 13)],
        "ignore_eos": [True],
        "bad_words": [["cde"], ["hab", "ff"]],
    }
    body |= {key: pick.choice(values) for key, values in options.items() if pick.random() < 0.25}
    if body.get("temperature") == 0:
        body.pop("n", None)
    limits = [
        {"allowed_token_ids": LETTERS[:6]},
        {"guided_regex": "([a-f]{2,9}[gx]?,){1,6}"},
        {"guided_json": SCHEMA},
        {"guided_choice": ["abcdefgh abcd", "abcdabcd"]},
    ]
    if pick.random() < 0.5:
        body |= pick.choice(limits + [{}] * 4) | {"prompt": text}
        return "/v1/completions", body | pick.choice([{}, {"logprobs": 2}, {"logprobs": 0, "echo": True}])
    body |= pick.choice(limits + [{"tools": TOOLS, "tool_choice": "required"}, {}, {}])
    body |= pick.choice([{}, {"logprobs": True, "top_logprobs": 1}])
    if pick.random() < 0.7:
        body |= {"chat_template_kwargs": {"think": True}, "thinking_token_budget": pick.randint(0, 12)}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}


def outcome(server, path, body):
    """The reply without its ids and logprobs, and those logprobs."""
    reply, logprobs = server.call(path, **body), []
    for choice in reply["choices"]:
        scores = choice.pop("logprobs") or {}
        logprobs += scores.get("token_logprobs") or [entry["logprob"] for entry in scores.get("content", [])]
        for call in choice.get("message", {}).get("tool_calls") or []:
            del call["id"]
    return (reply["choices"], reply["usage"]["completion_tokens"]), [value or 0 for value in logprobs]


def outcomes(server, requests):
    with ThreadPoolExecutor(10) as pool:
        return list(pool.map(lambda request: outcome(server, *request), requests))


@pytest.mark.parametrize(
    ("family", "keys", "runs"),
    [
        (families.glm4_moe, {"head_dim": 32}, [(2, "mtp"), (4, None), (2, "ngram"), (2, "auto")]),
        (
            families.glm4_moe_lite,
            {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 32},
            [(4, "mtp")],
        ),
    ],
    ids=["grouped", "latent"],
)
def test_several_ranks_give_the_same_reply_and_drafts(tmp_path, family, keys, runs):
    """The grammars' letters lie with one rank, so the others have no token to offer."""
    checkpoint = predictable(family, successors=SUCCESSORS, doubt=0.5, num_attention_heads=4, **keys)
    folder = checkpoint.write(tmp_path, chat_template=TEMPLATE)
    requests = [random_request(seed) for seed in range(40)]
    seeded = {"prompt": [RING[:9], RING[50:52]], "max_tokens": 60, "temperature": 1.5, "seed": 1}

    def run(ranks, method):
        flags = ["-tp", ranks, *METHODS.get(method, NO_DRAFTS)]
        with Server(folder, *GLM_PARSERS, "--max-num-batched-tokens", 64, *flags, device="plain") as server:
            server.complete(**seeded, ignore_eos=True)
            return method == "mtp" and vars(Counts.of(server)), outcomes(server, requests)

    counts, expected = run(1, "mtp")
    assert counts["by_position"][2] > 0
    for flags in runs:
        found_counts, replies = run(*flags)
        assert found_counts == ("mtp" in flags and counts)
        for request, found, wanted in zip(requests, replies, expected, strict=True):
            assert found[0] == wanted[0], (flags, json.dumps(request))
            assert found[1] == pytest.approx(wanted[1], abs=0.001), (flags, json.dumps(request))


def test_random_mixes_of_options_give_the_same_reply(servers, device):
    requests = [random_request(seed) for seed in range(150)]
    expected = outcomes(servers["off"], requests)
    for method in ["mtp", "ngram"] if device == "plain" else METHODS:
        for request, found, wanted in zip(
            requests, outcomes(servers[method], requests), expected, strict=True
        ):
            assert found[0] == wanted[0], (method, json.dumps(request))
            assert found[1] == pytest.approx(wanted[1], abs=0.02), (method, json.dumps(request))
        counts = Counts.of(servers[method])
        assert counts.by_position[2] > 50 and counts.acceptance < 0.9
        assert metric(servers[method], "prefix_cache_hits_total") > 0


@pytest.mark.parametrize("method", METHODS)
def test_preempted_sequences_give_the_same_reply(servers, method):
    prompts = [[*LETTERS, token] for token in RING[:8]]
    found, expected = (generate(servers[name], prompts, 247, seed=5) for name in (method, "off"))
    assert [tokens for tokens, _ in found] == [tokens for tokens, _ in expected]
    assert metric(servers[method], "num_preemptions_total") > 0


@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_sampling_is_unbiased(servers, checkpoint, method, device):
    """Tokens are binned by their exact rank. Favouring drafts would swell the first bin."""
    if device == "plain":
        pytest.skip("the exact distribution is known only for the model without layers")
    weights = checkpoint.dequantized()
    logits = (
        np.sign(weights["model.embed_tokens.weight"])
        * weights["model.norm.weight"]
        @ weights["lm_head.weight"].T
    )
    chances = np.exp(logits / 1.2) / np.exp(logits / 1.2).sum(1, keepdims=True)
    bins = np.digitize((-logits).argsort(1).argsort(1), [1, 8, 64, 160])
    shares = np.stack([(chances * (bins == index)).sum(1) for index in range(5)], 1)

    before = Counts.of(servers[method])
    fields = {"n": 48, "seed": 1, "temperature": 1.2, "ignore_eos": True, "return_token_ids": True}
    reply = servers[method].complete(LETTERS, max_tokens=128, **fields)
    tokens = np.array([choice["token_ids"] for choice in reply["choices"]])
    last, drawn = tokens[:, :-1].ravel(), tokens[:, 1:].ravel()
    excess = np.bincount(bins[last, drawn], minlength=5) - shares[last].sum(0)
    assert np.abs(excess / np.sqrt((shares * (1 - shares))[last].sum(0))).max() < 4
    assert sum((Counts.of(servers[method]) - before).by_position) > 300


def look_up(tokens, drafts=5, least=1, most=3):
    for size in range(most, least - 1, -1):
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                return (tokens[end:] * drafts)[:drafts]
    return []


def test_lookup_copies_from_the_last_of_the_longest_matches(servers):
    """A reply's tokens are the same under any limit, so a longer one shows what its last step accepted."""
    server, prompts = servers["ngram"], [list(b"abxcdycdefcdxh" * count + b"ab") for count in (1, 2, 5)]
    prompts += [RING[:3], [ord("a")]]
    longer = generate(servers["off"], prompts, 70, seed=3, temperature=0.9)
    before = Counts.of(server)
    for prompt in prompts:
        generate(server, [prompt], 60, seed=3, temperature=0.9)
    replies = [
        (prompt + tokens, len(prompt), 60) for prompt, (tokens, _) in zip(prompts, longer, strict=True)
    ]
    assert vars(Counts.of(server) - before) == vars(Counts.replayed(replies, 5, look_up))


@pytest.mark.parametrize("family", [families.glm4_moe, families.glm4_moe_lite], ids=["grouped", "latent"])
def test_rejected_drafts_leave_no_trace_in_the_cache(tmp_path, family, device):
    """Here the layers count. Runs of drafts cross pages, and the replies reach the last position."""
    folder = predictable(family).write(tmp_path)
    with Server(
        folder, *speculate("mtp", 7), "--max-model-len", 160, "--max-num-seqs", 4, device=device
    ) as server:
        prompts = [RING[i : i + 9 + i] for i in range(3)]
        assert decoding_distance(server, prompts, 148) < (0.001 if device == "plain" else 0.02)
        assert len(generate(server, [RING[:10]], 150, temperature=0)[0][0]) == 150
        assert 0.05 < Counts.of(server).acceptance < 0.9
