"""Two machines serve a latent-attention model with a quantized kv_b_proj, and end cleanly if parted.

They are network namespaces where those can be made, and also plain processes on loopback.
"""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import families
from support.checkpoint import write_config
from support.logprobs import decoding_distance, distance, next_logprob
from support.machines import Namespaces, Node, Relay
from support.server import PATIENCE, Server, free_port


@dataclass
class Pair:
    server: Server
    other: Node
    link: Namespaces | Relay
    interface: str
    addresses: tuple[str, str]


@pytest.fixture(params=["namespaces", "loopback"])
def start(request):
    def start(folder, *flags):
        port = free_port()
        flags = [*flags, "--nnodes", 2, "--api-key", "key", "--distributed-timeout-seconds", 4]
        if request.param == "loopback":
            link, interface, addresses = stack.enter_context(Relay(port)), "lo", ("127.0.0.1",) * 2
            other = Node(folder, *flags, "--master-port", link.port, "--node-rank", 1, "--headless")
        else:
            try:
                link, interface, addresses = stack.enter_context(Namespaces()), "cable0", Namespaces.ADDRESSES
            except OSError as error:
                pytest.skip(f"network namespaces cannot be made here ({error}); loopback stands in")
            flags += ["--master-addr", addresses[0]]
            with link.on(1):
                other = Node(folder, *flags, "--master-port", port, "--node-rank", 1, "--headless")
            stack.enter_context(link.on(0))
        stack.enter_context(other)
        server = stack.enter_context(Server(folder, *flags, "--master-port", port, device="plain"))
        server.session.headers["Authorization"] = "Bearer key"
        return Pair(server, other, link, interface, addresses)

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("name", "ranks", "chunk"), [("kv_b-gptq", 2, 256), ("glm4_moe_lite-as-flash", 4, 24)]
)
def test_a_prompt_of_several_chunks_matches_transformers(start, recorded, name, ranks, chunk):
    model = recorded(name)
    pair = start(model.folder, "-tp", ranks, "--max-num-batched-tokens", chunk)
    server, tokens = pair.server, model.tokens
    assert len(tokens) > 3 * chunk and distance(server.score(tokens), model.logprobs) < 0.001
    logprob, cached = next_logprob(server, tokens[:-1], tokens[-1])
    assert cached > chunk and logprob == pytest.approx(model.logprobs[-1], abs=0.002)
    assert decoding_distance(server, [tokens[:9], tokens[:2]], 4) < 0.001
    assert re.search(rf"Link: Gloo over TCP on {pair.interface}; a reduction takes \d+ us", server.log)
    assert server.stop() == 0 and pair.other.process.wait(PATIENCE) == 0


def test_whole_rows_of_logits_are_sent_only_for_requests_that_need_them(start, tmp_path):
    vocab, count = 32768, 8
    write_config(tmp_path, families.llama(vocab_size=vocab))
    pair = start(tmp_path, "-tp", 2, "--load-format", "dummy")

    def written():
        return int(re.search(r"wchar: (\d+)", Path(f"/proc/{pair.other.process.pid}/io").read_text())[1])

    def bytes_per_token(**fields):
        before = written()
        pair.server.complete([1], max_tokens=count, ignore_eos=True, **fields)
        return (written() - before) / count

    for fields in ({"temperature": 0, "top_p": 0.5}, {"temperature": 1, "repetition_penalty": 2}):
        assert bytes_per_token(**fields) < vocab / 4
    for fields in ({"top_p": 0.5}, {"top_k": 64, "top_p": 0.95, "min_p": 0.1}):
        assert bytes_per_token(**fields) < vocab / 2
    for fields in ({"top_k": 65}, {"temperature": 0, "logprobs": 1}):
        assert bytes_per_token(**fields) > 2 * vocab


def start_streaming(start, recorded):
    pair = start(recorded("ct4-asymmetric").folder, "-tp", 2)
    body = {"prompt": [1, 2, 3], "max_tokens": 2000, "ignore_eos": True, "stream": True}
    events = (line for line in pair.server.post("/v1/completions", body, stream=True).iter_lines() if line)
    assert b"choices" in next(events)
    return pair, events


def assert_fails_cleanly(pair, events):
    *_, last, done = events
    error = json.loads(last.removeprefix(b"data: "))["error"]
    assert done == b"data: [DONE]" and error["code"] == 503
    assert f"rank 1 ({pair.addresses[1]})" in error["message"]
    assert pair.server.get("/health").status_code == 503
    assert pair.server.process.wait(PATIENCE) == 1


def test_killing_the_headless_machine(start, recorded):
    pair, events = start_streaming(start, recorded)
    pair.other.process.kill()
    assert_fails_cleanly(pair, events)


def test_killing_the_serving_machine(start, recorded):
    pair, _ = start_streaming(start, recorded)
    pair.server.process.kill()
    assert f"rank 0 ({pair.addresses[0]}) has ended" in pair.other.failure()


def test_cutting_the_link(start, recorded):
    pair, events = start_streaming(start, recorded)
    pair.link.cut()
    assert_fails_cleanly(pair, events)
    assert f"rank 0 ({pair.addresses[0]}) has been silent for 4 s" in pair.other.failure()
