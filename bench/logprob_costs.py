"""Measures how far flags that round weights or the cache move a 16-bit model's logprobs, on the CPU.

    PYTHONPATH=tests python bench/logprob_costs.py MODEL TEXT_FILE... [--length 1024] [--pieces 4]

Every run uses --cpu-isa plain, which computes in FP32, so a row shows the cost of its flags alone. The
reference is the same run without them. The model must be on disk already.
"""

import argparse
from pathlib import Path

import numpy as np
from support.logprobs import distance
from support.server import Server

SETTINGS = ("--quantize-on-load 8", "--quantize-on-load 4", "--kv-cache-dtype fp8")


def score(model: str, flags: str, text: str, length: int, pieces: int) -> np.ndarray:
    """The logprobs of the text's first pieces, each scored on its own."""
    with Server(model, *flags.split(), device="plain", timeout=1200) as server:
        tokens = server.call("/tokenize", prompt=text)["tokens"]
        if len(tokens) < length * pieces:
            raise SystemExit(f"the text has {len(tokens)} tokens, and {length * pieces} are needed")
        return np.ravel([server.score(tokens[i * length : (i + 1) * length]) for i in range(pieces)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--pieces", type=int, default=4)
    args = parser.parse_args()
    text = "\n".join(path.read_text() for path in args.texts)

    exact = score(args.model, "", text, args.length, args.pieces)
    print("| Flags | Mean difference, capped at 1 | 99th percentile | Perplexity |\n|---|---|---|---|")
    print(f"| none | | | {np.exp(-exact.mean()):.2f} |", flush=True)
    for flags in SETTINGS:
        found = score(args.model, flags, text, args.length, args.pieces)
        tail, perplexity = np.percentile(np.abs(found - exact), 99), np.exp(-found.mean())
        change = np.exp(exact.mean() - found.mean()) - 1
        cells = f"{distance(found, exact):.3f} | {tail:.2f} | {perplexity:.2f} ({change:+.1%})"
        print(f"| `{flags}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
