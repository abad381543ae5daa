"""Getting logprobs out of a server by each of its paths, and comparing them."""

import numpy as np


def distance(found, expected):
    """The mean difference, each capped at 1: rounding can tip a router's choice for single tokens."""
    found, expected = np.array(found, float), np.array(expected, float)
    assert found.shape == expected.shape and found.size > 0
    assert np.isfinite(found).all()
    return float(np.minimum(np.abs(found - expected), 1).mean())


def next_logprob(server, prompt, token):
    """The logprob of `token` after `prompt`, and how many prompt tokens came from the prefix cache.

    Unlike `Server.score`, this lets the server use that cache. The bias forces the token, and logprobs are
    those before the bias. The count needs --enable-prompt-tokens-details.
    """
    reply = server.complete(prompt, max_tokens=1, temperature=0, logprobs=0, logit_bias={str(token): 100})
    (logprob,) = reply["choices"][0]["logprobs"]["token_logprobs"]
    return logprob, (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def generate(server, prompts, count, **fields):
    """(tokens, logprobs) of `count` new tokens for each of the prompts, which run as one batch."""
    reply = server.complete(
        prompts, max_tokens=count, ignore_eos=True, logprobs=0, return_token_ids=True, **fields
    )
    choices = sorted(reply["choices"], key=lambda choice: choice["index"])
    assert [len(choice["token_ids"]) for choice in choices] == [count] * len(prompts)
    return [(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]


def score_together(server, prompts):
    """As `Server.score` for each of the prompts, which run as one batch."""
    reply = server.complete(prompts, max_tokens=1, temperature=0, echo=True, logprobs=0)
    choices = sorted(reply["choices"], key=lambda choice: choice["index"])
    return [choice["logprobs"]["token_logprobs"][1:-1] for choice in choices]


def sampled_reply(server, prompt, count, seed):
    """The tokens with their logprobs, and how many of the prompt's were cached."""
    fields = {"ignore_eos": True, "logprobs": 0, "return_token_ids": True, "temperature": 0.3}
    answer = server.complete(prompt, max_tokens=count, seed=seed, **fields)
    choice = answer["choices"][0]
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    return (choice["token_ids"], choice["logprobs"]["token_logprobs"]), cached


def decoding_distance(server, prompts, count, scorer=None):
    """How far the logprobs of sampled continuations lie from those that scoring the same tokens gives.

    Nothing here depends on which tokens are drawn, so a near tie cannot fail it.
    """
    decoded, scored = [], []
    for prompt, (tokens, logprobs) in zip(prompts, generate(server, prompts, count, seed=1), strict=True):
        decoded += logprobs
        scored += (scorer or server).score(prompt + tokens)[-count:]
    return distance(decoded, scored)
