"""Takes docs/page.png: the page of a server on the CPU, after some chats with a real model.

PYTHONPATH=tests .venv-real/bin/python tools/page_picture.py HuggingFaceTB/SmolLM2-135M-Instruct docs/page.png
"""

import io
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image
from support.browser import Browser, Tab
from support.server import ROOT, Server

SECONDS = 45
FLAGS = ["--quantize-on-load", 8, "--speculative-config", '{"method": "ngram", "num_speculative_tokens": 4}']
FLAGS += ["--max-model-len", 2048, "--kv-cache-memory-bytes", "96M", "--kv-offloading-size", 0.25]
QUESTIONS = ["Repeat its first two sentences.", "What is it about?", "Name three terms that it uses."]


def converse(server: Any, pages: list[Path], until: float) -> None:
    for page in pages:
        messages = [{"role": "system", "content": "Answer from this text:\n" + page.read_text()[:1200]}]
        for question in QUESTIONS:
            if time.monotonic() > until:
                return
            messages.append({"role": "user", "content": question})
            messages.append(server.chat(messages, max_tokens=80, temperature=0)["choices"][0]["message"])


def main() -> None:
    model, picture = sys.argv[1:]
    pages = sorted((ROOT / "docs").glob("*.md"))
    with (
        Server(
            model, *FLAGS, "--override-generation-config.temperature", 0, env={"HF_HUB_OFFLINE": "0"}
        ) as server,
        Browser() as browser,
        Tab(browser, server.url, 1280, 800) as tab,
    ):
        until = time.monotonic() + SECONDS
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda part: converse(server, part, until), [pages[::2], pages[1::2]]))
        for question in (
            "Why is the sky blue? Answer in one sentence.",
            "Write a Python function that reverses a string.",
        ):
            tab.enter("#message", question)
            tab.wait_for("#send")
        time.sleep(1.2)  # for the next refresh
        Image.open(io.BytesIO(tab.screenshot())).quantize(128, Image.Quantize.MAXCOVERAGE).save(
            picture, optimize=True
        )


if __name__ == "__main__":
    main()
