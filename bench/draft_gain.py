"""Holds the default drafts against none, on full-size models with synthetic weights.

    PYTHONPATH=tests python bench/draft_gain.py [--only REGEX] [FLAGS OF nibble bench]

Such weights have no acceptance of their own, so it is forced, while every draft is really made and verified.
Where any is accepted, the figures are therefore projections. Needs a GPU of 80 GB.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from support.full_size import MODELS
from support.server import BINARY

NOTHING, MTP, COPYING = "[0]", "[0.85,0.7,0.55,0]", "[0.9]"


class Case(NamedTuple):
    model: str
    rates: str  # empty for no drafts
    contexts: str
    streams: str
    output: int = 256
    layers: int = 0  # all by default. With fewer, what drafting costs weighs more

    @property
    def name(self) -> str:
        return f"{self.model} {self.rates or 'none'} {self.contexts} x {self.streams}"


CASES = [
    *(Case("flash", rates, "1K", "1,8,32") for rates in ("", NOTHING)),
    *(Case("flash", rates, "1K", "128") for rates in ("", NOTHING)),
    *(Case("flash", rates, "32K", "1,4") for rates in ("", NOTHING)),
    Case("flash", MTP, "1K", "1,8", 600),
    Case("flash", MTP, "100K", "1", 600),
    *(Case("command-a", rates, "1K", "1,32,128", layers=8) for rates in ("", NOTHING)),
    *(Case("command-a", rates, "32K", "1", layers=8) for rates in ("", NOTHING)),
    Case("command-a", COPYING, "1K", "1", 600),
]


def measure(case: Case, flags: list[str]) -> Iterator[str]:
    line = [f"--input-len={case.contexts}", f"--output-len={case.output}", f"--streams={case.streams}"]
    if case.rates:
        line += ["--spec-method=auto", f"-sc.synthetic_acceptance_rates={case.rates}"]
    config = MODELS[case.model](case.layers) if case.layers else MODELS[case.model]()
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        command = [str(BINARY), "bench", folder, "--load-format=dummy", *line, *flags]
        table = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    for row in table.partition("prefill tok/s")[2].splitlines()[1:]:
        context, _, streams, prefill, decode, _, tokens = row.split()
        cells = [case.model, case.rates or "no drafts", context, streams, prefill, decode]
        yield f"| {' | '.join(cells)} | {tokens if case.rates else ''} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="of names such as 'flash none 1K x 128'")
    options, flags = parser.parse_known_args()
    print(
        "| Model | Forced rates | Context | Streams | Prefill, tokens/s | Decode, tokens/s | Tokens a step |"
    )
    print("|---" * 7 + "|")
    for case in CASES:
        if re.search(options.only, case.name):
            print(*measure(case, flags), sep="\n", flush=True)


if __name__ == "__main__":
    main()
