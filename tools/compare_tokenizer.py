"""Compares src/text with transformers on one tokenizer: ids for every code point and for a text, and speed.

    python tools/compare_tokenizer.py FOLDER TEXT_FILE

It compiles src/text into a temporary library, so that no HTTP or JSON is in the timings.
"""

import argparse
import ctypes
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer
from transformers import AutoTokenizer

SOURCE = Path(__file__).resolve().parents[1] / "src"
CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]


class TokenList(ctypes.Structure):
    _fields_ = (
        ("ids", ctypes.POINTER(ctypes.c_int32)),
        ("count", ctypes.c_size_t),
        ("capacity", ctypes.c_size_t),
    )


def compile_library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/text.so"
        flags = ["-O2", "-shared", "-fPIC", "-fno-semantic-interposition", "-D_GNU_SOURCE", f"-I{SOURCE}"]
        files = [f for f in [*SOURCE.glob("text/*.c"), *SOURCE.glob("base/*.c")] if f.stem != "http_client"]
        libraries = ["-ljansson", "-lpcre2-8", "-lutf8proc", "-lxxhash", "-lm"]
        subprocess.run(["cc", *flags, "-o", path, *map(str, files), *libraries], check=True)
        library = ctypes.CDLL(path)
    library.tokenizer_open.restype = ctypes.c_void_p
    library.tokenizer_encode.restype = ctypes.c_bool
    return library


class Ours:
    def __init__(self, library: ctypes.CDLL, folder: Path) -> None:
        self.library, self.tokens, self.error = library, TokenList(), ctypes.create_string_buffer(1024)
        self.handle = ctypes.c_void_p(library.tokenizer_open(bytes(folder), self.error))
        if not self.handle:
            sys.exit(self.error.value.decode())

    def encode(self, text: str) -> list[int]:
        data, self.tokens.count = text.encode(), 0
        size, tokens = ctypes.c_size_t(len(data)), ctypes.byref(self.tokens)
        if not self.library.tokenizer_encode(self.handle, data, size, False, tokens, self.error):
            sys.exit(self.error.value.decode())
        return self.tokens.ids[: self.tokens.count]


def best_seconds(work: Callable[[], object]) -> float:
    """Processor time, which other load on the machine disturbs less than the clock."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def differing(characters: list[str], agree: Callable[[str], bool]) -> list[str]:
    """The characters that are encoded differently among letters, digits, spaces and marks."""
    if agree("".join(f"a{c}'s 1{c}{c}  {c}\u0323.\n" for c in characters)):
        return []
    if len(characters) == 1:
        return characters
    half = len(characters) // 2
    return differing(characters[:half], agree) + differing(characters[half:], agree)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()
    text, library = arguments.text.read_text(), compile_library()
    ours = Ours(library, arguments.folder)
    theirs = AutoTokenizer.from_pretrained(arguments.folder).backend_tokenizer

    def their_ids(text: str) -> list[int]:
        return theirs.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def agree(text: str) -> bool:
        return ours.encode(text) == their_ids(text)

    megabytes = len(text.encode()) / 1e6
    print(f"text: {megabytes:.1f} MB, {len(ours.encode(text))} tokens, same ids: {agree(text)}")
    our_load = best_seconds(lambda: Ours(library, arguments.folder))
    their_load = best_seconds(lambda: Tokenizer.from_file(str(arguments.folder / "tokenizer.json")))
    print(f"load: nibble {our_load:.2f} s, tokenizers {their_load:.2f} s")
    our_rate = megabytes / best_seconds(lambda: ours.encode(text))
    their_rate = megabytes / best_seconds(lambda: their_ids(text))
    print(f"encode: nibble {our_rate:.1f} MB/s, tokenizers {their_rate:.1f} MB/s")
    found = [c for at in range(0, len(CHARACTERS), 256) for c in differing(CHARACTERS[at : at + 256], agree)]
    print(f"{len(found)} code points differ:", *(f"U+{ord(c):04X}" for c in found))


if __name__ == "__main__":
    main()
