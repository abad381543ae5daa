"""The cache of tokens and the reader of token ids give what the plain paths give."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

WORDS = ["the ", "thing", "\n", " é", "<|im_end|>", "<|im_start|>user", "in", '"\\']


def test_a_growing_conversation_has_the_tokens_of_tokenize(tiny_server):
    def converse(seed):
        draw, messages = random.Random(seed // 2), []
        for _ in range(12):
            del messages[draw.randrange(2 * len(messages) + 1) :]
            content = "".join(draw.choices(WORDS, k=draw.randrange(6)))
            messages.append({"role": draw.choice(["user", "assistant"]), "content": content})
            body = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
            reply = requests.post(
                f"{tiny_server.url}/v1/chat/completions", json=body, proxies={"http": ""}
            ).json()
            yield list(messages), reply["prompt_token_ids"]

    with ThreadPoolExecutor(4) as pool:
        for turns in pool.map(lambda seed: list(converse(seed)), range(6)):
            for messages, ids in turns:
                assert ids == tiny_server.call("/tokenize", messages=messages)["tokens"]


def prompts_read(server, members):
    body = f'{{"max_tokens": 1, "return_token_ids": true, {members}}}'
    reply = server.post("/v1/completions", data=body).json()
    if "error" in reply:
        return reply["error"]["message"]
    return [choice["prompt_token_ids"] for choice in reply["choices"]]


def test_ids_are_read_however_they_are_spelled(tiny_server):
    draw = random.Random(0)

    def spell(value):
        if isinstance(value, list):
            text = f"[{','.join(map(spell, value))}]"
        else:
            text = draw.choices(["%d", "%d.0", "%de0"], [30, 1, 1])[0] % value
        return draw.choice(["", " ", "\r\n\t"]) + text + draw.choice(["", " "])

    for _ in range(60):
        prompts = [draw.choices([0, 7, 10, 255], k=draw.randint(1, 5)) for _ in range(draw.randint(1, 3))]
        given = prompts[0] if len(prompts) == 1 and draw.random() < 0.5 else prompts
        assert prompts_read(tiny_server, f'"prompt":{spell(given)}') == prompts


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ('"prompt": [1, 2], "prompt": [[3], [4]]', [[3], [4]]),
        ('"prompt": [1, 2], "prompt": "a"', [[97]]),
        ('"prompt": [[1], "a"]', [[1], [97]]),
        ('"prompt": [1], "metadata": {"prompt": [2]}', [[1]]),
        ('"prompt": [1, 2, 3], "truncate_prompt_tokens": 2', [[2, 3]]),
        ('"prompt": [1], "prompt": null', "found nothing"),
        ('"prompt": [1, 99999999999999999999]', "at index 1"),
        ('"prompt": [[1], [2, -1]]', "at index 1"),
        ('"prompt": [[1], []]', "is empty"),
        ('"prompt": [1, [2]]', "found an array"),
        (f'"prompt": {json.dumps([[1]] * 2049)}', "2049 prompts"),
        (f'"prompt": {json.dumps([[1]] * 17)}, "n": 128', "17 prompts"),
        *(
            (f'"prompt": {bad}', "invalid JSON")
            for bad in ("[01]", "[1,]", "[1 2]", "[[1],]", "[[1][2]]", "[1")
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_unusual_ids_get_the_usual_answer(tiny_server, members, expected):
    found = prompts_read(tiny_server, members)
    assert expected in found if isinstance(expected, str) else found == expected
