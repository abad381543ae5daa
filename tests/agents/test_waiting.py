import json
import signal

from support.server import Server


def test_a_queued_stream_gets_signs_of_life_and_then_the_shutdown(actor_model):
    def start(path, **body):
        response = server.post(path, {**body, "stream": True}, stream=True)
        return (json.loads(line[6:]) for line in response.iter_lines(None) if line.startswith(b"data: "))

    with Server(actor_model, "--max-num-seqs", 1, "--threads", 1, "--stream-interval", 1 << 20) as server:
        endless = start("/v1/completions", prompt="x", max_tokens=500_000, ignore_eos=True)
        next(endless)
        messages = start("/v1/messages", messages=[{"role": "user", "content": "hi"}], max_tokens=9)
        responses = start("/v1/responses", input="hi")
        assert next(messages) == {"type": "ping"}
        assert [next(responses)["type"] for _ in range(2)] == ["response.created", "response.in_progress"]
        server.process.send_signal(signal.SIGINT)
        assert list(messages)[-1]["error"]["type"] == "overloaded_error"
        failed = list(responses)[-1]
        assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "server_error")
        assert server.process.wait(20) == 0
