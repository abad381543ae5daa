"""Times a real model that edits a file and writes prose, with drafts and without, and prints a table.

    PYTHONPATH=tests python bench/edit_file.py [--model MODEL] [--drafts auto,3,7] [FLAGS OF nibble serve]

It downloads the model if need be. Decoding is greedy. The servers take turns, and their best rounds count.
"""

import argparse
import contextlib
import json
import time
from collections.abc import Callable

from support.drafting import AUTO, NO_DRAFTS, Counts, speculate
from support.server import Server

Clock = Callable[[Server], float]

FILE = '''import csv
import sys


def read_orders(path):
    """Return the rows of a CSV file as dictionaries."""
    with open(path, newline="") as handle:
        return list(csv.DictReader(handle))


def total_by_customer(orders):
    """Add up the price of each customer's orders."""
    totals = {}
    for order in orders:
        name = order["customer"]
        totals[name] = totals.get(name, 0.0) + float(order["price"])
    return totals


def print_report(totals, limit=10):
    """Print the customers who spent the most."""
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for name, total in ranked[:limit]:
        print(f"{name:20} {total:10.2f}")


if __name__ == "__main__":
    print_report(total_by_customer(read_orders(sys.argv[1])))
'''
SMALL_CACHE = ["--max-model-len", 2048, "--kv-cache-memory-bytes", "256M"]  # the servers share one device
TASKS = {
    "edit a file": f"```python\n{FILE}```\n\nRename the variable `totals` to `sums`. Show the whole file.",
    "write prose": "Describe how a river shapes the land that it flows through.",
}


def reply(server: Server, task: str, clock: Clock) -> tuple[list[int], float]:
    """The tokens, and their number a second after the first chunk."""
    body = {"messages": [{"role": "user", "content": task}], "temperature": 0, "max_tokens": 256}
    response = server.post(
        "/v1/chat/completions", body | {"stream": True, "return_token_ids": True}, stream=True
    )
    response.raise_for_status()
    chunks = []
    for line in response.iter_lines(chunk_size=None):
        if line.startswith(b"data: {") and (tokens := json.loads(line[6:])["choices"][0].get("token_ids")):
            chunks.append((clock(server), tokens))
    speed = sum(len(tokens) for _, tokens in chunks[1:]) / (chunks[-1][0] - chunks[0][0])
    return [token for _, tokens in chunks for token in tokens], speed


def report(servers: dict[str, Server], name: str, rounds: int, clock: Clock) -> None:
    before = {drafts: Counts.of(server) for drafts, server in servers.items() if drafts != "none"}
    runs = [
        {drafts: reply(server, TASKS[name], clock) for drafts, server in servers.items()}
        for _ in range(rounds)
    ]
    speeds = {drafts: max(run[drafts][1] for run in runs) for drafts in servers}
    for drafts, server in servers.items():
        counts = Counts.of(server) - before[drafts] if drafts in before else Counts()
        accepted = f"{counts.acceptance:.0%}" if counts.drafted else ""
        tokens = runs[0][drafts][0]
        same = "yes" if tokens == runs[0]["none"][0] else "no"
        gain = speeds[drafts] / speeds["none"]
        print(
            f"| {name} | {drafts} | {len(tokens)} | {same} | {accepted} | {speeds[drafts]:.0f} | {gain:.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafts", default="auto", help="auto, and fixed depths to try")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; give --threads 1 too")
    options, flags = parser.parse_known_args()
    clock: Clock = Server.processor_seconds if options.cpu_time else lambda _: time.perf_counter()
    with contextlib.ExitStack() as stack:
        servers = {}
        for drafts in ["none", *options.drafts.split(",")]:
            lookup = {"none": NO_DRAFTS, "auto": AUTO}.get(drafts) or speculate(
                "ngram", int(drafts), prompt_lookup_min=2, prompt_lookup_max=5
            )
            server = Server(
                options.model, *lookup, *SMALL_CACHE, *flags, env={"HF_HUB_OFFLINE": ""}, timeout=600
            )
            servers[drafts] = stack.enter_context(server)
        print("| Task | Drafts | Tokens | Same reply | Accepted | Tokens/s | Gain |\n" + "|---" * 7 + "|")
        for name in TASKS:
            report(servers, name, options.rounds, clock)


if __name__ == "__main__":
    main()
