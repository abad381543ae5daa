"""Holds the CPU back end's peak resident memory against 1.15 times the weights, the cache in use and 64 MB.

    PYTHONPATH=tests python bench/cpu_memory.py MODEL [FLAGS OF nibble serve]

The peak covers start-up and eight streams with prompts of 512 tokens. Fails if it is over the limit.
"""

import argparse
import random
import re
from concurrent.futures import ThreadPoolExecutor

from support.server import Server

STREAMS, PROMPT, OUTPUT = 8, 512, 32
UNIT_BYTES = {"MiB": 2**20, "GiB": 2**30}


def find(pattern: str, text: str) -> re.Match[str]:
    match = re.search(pattern, text)
    if not match:
        raise SystemExit(f"nothing matches {pattern} in:\n{text}")
    return match


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    args, flags = parser.parse_known_args()
    with (
        Server(args.model, "--spec-method=none", *flags, timeout=1200) as server,
        ThreadPoolExecutor(STREAMS) as pool,
    ):

        def complete(seed: int) -> int:
            prompt = random.Random(seed).choices(range(100, 1000), k=PROMPT)
            return server.complete(prompt, max_tokens=OUTPUT, ignore_eos=True)["usage"]["total_tokens"]

        tokens = sum(pool.map(complete, range(STREAMS)))
        peak = server.memory_bytes("VmHWM")

    # The sizes of the checkpoint's own formats, so that packing cannot raise the limit.
    sizes = re.findall(r"([\d.]+) (.iB)\)", find(r"Formats: .*", server.log)[0])
    weights = sum(float(size) * UNIT_BYTES[unit] for size, unit in sizes)
    cache = tokens * int(find(r"(\d+) bytes per token", server.log)[1])
    limit = 1.15 * weights + cache + 64e6
    for name, size in {"weights": weights, "cache in use": cache, "limit": limit, "peak": peak}.items():
        print(f"{name:<13}{size / 1e6:8,.0f} MB")
    raise SystemExit(peak > limit)


if __name__ == "__main__":
    main()
