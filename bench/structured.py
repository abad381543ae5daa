"""Measures how fast a running server decodes under a JSON schema, against its free speed.

    python bench/structured.py http://127.0.0.1:8000 [--streams 1 16] [--tokens 400]

The schema asks for more records than fit, so that every token is sampled under a mask. Random weights would
never close a string: `--close-strings` favours the tokens that do, in the free runs too. Needs requests.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "guest"]},
        "active": {"type": "boolean"},
        "biography": {"type": "string"},
        "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "active", "biography", "tags"],
}
SCHEMA = {"type": "array", "items": RECORD, "minItems": 100}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}


def decode(url: str, body: dict[str, Any]) -> tuple[float, float, str]:
    """Seconds to the first token, tokens a second after it, and the text."""
    start, times, text, tokens = time.perf_counter(), [], "", 0
    with requests.post(f"{url}/v1/chat/completions", json=body, stream=True, timeout=600) as response:
        if not response.ok:
            raise SystemExit(response.text)
        for line in response.iter_lines(chunk_size=None):
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise SystemExit(chunk["error"]["message"])
            times.append(time.perf_counter())
            text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    return times[0] - start, (tokens - 1) / (times[-1] - times[0]), text


def speed(url: str, body: dict[str, Any], streams: int, seed: int) -> float:
    with ThreadPoolExecutor(streams) as pool:
        runs = pool.map(lambda i: decode(url, {**body, "seed": seed * streams + i}), range(streams))
        return sum(rate for _, rate, _ in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=400)
    parser.add_argument("--close-strings", type=float, default=0, metavar="BIAS", help="try 11")
    arguments = parser.parse_args()
    url = arguments.url.rstrip("/")
    free: dict[str, Any] = {
        "messages": [{"role": "user", "content": "List a hundred invented people as JSON."}],
        "chat_template_kwargs": {"enable_thinking": False},
        "max_tokens": arguments.tokens,
        "temperature": 1,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if arguments.close_strings:
        quote = requests.post(
            f"{url}/tokenize", json={"prompt": '"', "add_special_tokens": False}, timeout=60
        )
        free["logit_bias"] = {quote.json()["tokens"][0]: arguments.close_strings}
    constrained = {**free, "response_format": RESPONSE_FORMAT}

    decode(url, free)
    (first, _, text), (cached, _, _) = decode(url, constrained), decode(url, constrained)
    print(f"First token: {first * 1e3:.0f} ms with a new schema, {cached * 1e3:.0f} ms with a known one.")
    print(f"""The reply has {text.count('"biography"')} records and starts {text[:120]!r}""")
    print("streams  free tokens/s  schema tokens/s  share")
    for streams in arguments.streams:
        runs = [[speed(url, body, streams, seed) for body in (free, constrained)] for seed in range(3)]
        without, under = (statistics.median(column) for column in zip(*runs, strict=True))
        print(f"{streams:7}  {without:13.1f}  {under:15.1f}  {under / without:5.1%}")


if __name__ == "__main__":
    main()
