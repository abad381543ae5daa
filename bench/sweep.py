"""Sweeps streams, contexts and turns, and holds each time against the floor from bytes and arithmetic.

    PYTHONPATH=tests python bench/sweep.py [--models NAME...] [--longest TOKENS] [SERVE'S FLAGS]

It finds the cliffs where one kernel hands over to another. The models have synthetic weights and 16 layers,
so that 200K tokens fit and prefill quickly. Needs an H100, whose measured rates give the floors.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support import full_size
from support.checkpoint import write_config
from support.server import Server
from whole_models import GLM_AIR, LLAMA_8B

K = 1024
LAYERS = 16
BYTES_PER_SECOND = 3.21e12
MULTIPLY_ADDS_PER_SECOND = 325e12

STREAMS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 32, 33, 48, 64, 65, 96, 128, 129, 192, 256]
CONTEXTS = [2 * K, 4 * K, 8 * K, 16 * K, 32 * K, 64 * K, 100 * K, 200 * K]
TURNS = [2, 4, 5, 8, 9, 16, 32, 33, 64, 128, 200, 255, 256, 400, 512, 699, 700, 1023, 1024, 2000, 4000]
TURN_CONTEXTS = [32 * K, 100 * K]


@dataclass(frozen=True)
class Model:
    config: dict[str, Any]
    packed_bits: float  # Of a weight, with its share of the scales.

    def attention_weights(self) -> int:
        c = self.config
        heads, hidden = c["num_attention_heads"], c["hidden_size"]
        if "kv_lora_rank" not in c:
            return 2 * hidden * c["head_dim"] * (heads + c["num_key_value_heads"])
        query = c["q_lora_rank"] * (hidden + heads * (c["qk_nope_head_dim"] + c["qk_rope_head_dim"]))
        return query + hidden * (self.record_values() + heads * c["v_head_dim"]) + self.expansion_weights()

    def expansion_weights(self) -> int:
        c = self.config
        return c["kv_lora_rank"] * c["num_attention_heads"] * (c["qk_nope_head_dim"] + c["v_head_dim"])

    def record_values(self) -> int:
        c = self.config
        if "kv_lora_rank" in c:
            return c["kv_lora_rank"] + c["qk_rope_head_dim"]
        return 2 * c["num_key_value_heads"] * c["head_dim"]

    def attention_multiply_adds(self, rows: int) -> int:
        """For each position of one sequence. Latents are absorbed or expanded, whichever is less."""
        c = self.config
        queries = rows * c["num_attention_heads"]
        if "kv_lora_rank" not in c:
            return queries * 2 * c["head_dim"]
        expanded = queries * 2 * c["v_head_dim"] + self.expansion_weights()
        return min(expanded, queries * (self.record_values() + c["kv_lora_rank"]))

    def floor(self, sequences: int, rows_each: int, context: int) -> float:
        """Seconds for one step, if each operation takes the longer of its reading and its arithmetic."""

        def seconds(read_bytes: float, multiply_adds: float) -> float:
            return max(read_bytes / BYTES_PER_SECOND, multiply_adds / MULTIPLY_ADDS_PER_SECOND)

        c, rows, packed = self.config, sequences * rows_each, self.packed_bits / 8
        hidden, experts = c["hidden_size"], c.get("n_routed_experts", 0)
        positions = sequences * (context + rows_each / 2)
        total = LAYERS * seconds(packed * self.attention_weights(), rows * self.attention_weights())
        total += LAYERS * seconds(
            positions * 2 * self.record_values(), positions * self.attention_multiply_adds(rows_each)
        )
        dense_layers = c["first_k_dense_replace"] if experts else LAYERS
        dense = 3 * hidden * c["intermediate_size"]
        total += dense_layers * seconds(packed * dense, rows * dense)
        if experts:
            expert, top_k = 3 * hidden * c["moe_intermediate_size"], c["num_experts_per_tok"]
            hit = experts * (1 - (1 - top_k / experts) ** rows)
            routed = seconds(packed * expert * hit, rows * top_k * expert)
            total += (LAYERS - dense_layers) * (routed + seconds(2 * expert, rows * expert))
        head = hidden * c["vocab_size"]  # Its screen has 8 bits.
        return total + seconds(head, sequences * head)


MODELS = {
    "flash": Model(full_size.flash(), 4.5),
    "glm-air": Model(GLM_AIR, 4.5),
    "llama-8b": Model(LLAMA_8B, 4.125),
}


def random_tokens(count: int) -> list[int]:
    return random.choices(range(100, 30_000), k=count)


def reply_seconds(server: Server, prompts: list[list[int]], tokens: int) -> float:
    """By the server's own clock, which leaves out the parsing of long prompts."""

    def total() -> float:
        lines = server.get("/metrics").text.splitlines()
        name = (
            "vllm:request_decode_time_seconds_sum" if tokens > 1 else "vllm:request_prefill_time_seconds_sum"
        )
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    before = total()
    server.complete(prompts, max_tokens=tokens, ignore_eos=True, temperature=1, top_p=1)
    return (total() - before) / len(prompts)


def sweep(server: Server, longest: int) -> Iterator[tuple[int, int, int, float]]:
    """Gives the sequences, each one's rows, the context, and the seconds of such a step."""
    steps = 40

    def step_seconds(prompts: list[list[int]]) -> float:
        return reply_seconds(server, prompts, steps + 1) / steps

    prompts = [random_tokens(K + 1) for _ in range(STREAMS[-1])]
    reply_seconds(server, prompts, 1)
    time.sleep(0.3)  # The clock recovers from prefill.
    for streams in STREAMS:
        yield streams, 1, K, step_seconds(prompts[:streams])

    history = random_tokens(longest + 1)
    for context in (context for context in CONTEXTS if context <= longest):
        reply_seconds(server, [history[: context + 1]], 1)
        time.sleep(0.3)
        yield 1, 1, context, step_seconds([history[: context + 1]])
        for rows in TURNS if context in TURN_CONTEXTS else []:
            turns = (history[:context] + random_tokens(rows) for _ in range(2 if rows < K else 1))
            yield 1, rows, context, min(reply_seconds(server, [turn], 1) for turn in turns)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--longest", type=int, default=CONTEXTS[-1], help="the longest context")
    arguments, flags = parser.parse_known_args()
    length = arguments.longest + 8 * K
    own = f"--device cuda --load-format dummy --spec-method none --max-model-len {length} --max-num-seqs 256 "
    own += "--kv-cache-memory-bytes 24G --kv-offloading-size 0"
    print("| Model | Sequences | Rows of each | Context | ms | Over the floor |\n|---|---|---|---|---|---|")
    for name in arguments.models:
        model = MODELS[name]
        with tempfile.TemporaryDirectory() as folder:
            config = model.config | {"num_hidden_layers": LAYERS, "max_position_embeddings": length}
            write_config(Path(folder), config)
            with Server(folder, *own.split(), *flags, device=None, timeout=600) as server:
                for sequences, rows, context, seconds in sweep(server, arguments.longest):
                    ratio = seconds / model.floor(sequences, rows, context)
                    print(
                        f"| {name} | {sequences} | {rows} | {context} | {1000 * seconds:.3f} | {ratio:.2f} |"
                    )


if __name__ == "__main__":
    main()
