"""The heaviest load that a server's own limits allow."""

import contextlib
import random

import requests


def longest_prompt_among_streams(server, streams=8):
    """Sends a prompt one token short of the longest sequence while `streams` others decode. All must end."""
    length = server.get("/v1/models").json()["data"][0]["max_model_len"]
    output = min(length // 4, 2000)
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(requests.Session())
        session.trust_env = False
        replies = []
        for stream in range(streams):
            body = {"prompt": [stream] * 8, "max_tokens": output, "ignore_eos": True, "stream": True}
            body["stream_options"] = {"include_usage": True}
            reply = session.post(
                f"{server.url}/v1/completions", json=body, stream=True, timeout=server.timeout
            )
            replies.append(stack.enter_context(reply))
        prompt = random.Random(0).choices(range(256), k=length - 1)
        assert server.complete(prompt, max_tokens=1)["usage"]["total_tokens"] == length
        for reply in replies:
            assert f'"completion_tokens":{output},' in reply.text, reply.text[-500:]
