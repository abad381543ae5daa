"""Writes the sample of the KV cache's stored format from its description in docs/dev/engine.md.

    python tools/record_cache_sample.py

A sample stays as it is for as long as its version is read.
tests/unit/tiers/test_disk_store.c has the same values.
"""

import struct
from pathlib import Path

from xxhash import xxh3_64_intdigest as xxh3

VERSION, BLOCK = 1, 4096
IDENTITY = (0x0123456789ABCDEF, 0xFEDCBA9876543210)
SECRET = 0x1122334455667788

# Each page's hash, group, stamp and state. The second is empty, and the third's group fills only part of it.
PAGES = [((1, 2), 0, 700, b"a" * BLOCK), None, ((3, 4), 1, 500, b"c" * 1000)]


def main() -> None:
    header = struct.pack("<8sII3Q", b"nibblekv", VERSION, 1, *IDENTITY, SECRET)
    index, pages = header + struct.pack("<Q", xxh3(header)), b""
    for number, page in enumerate(PAGES):
        if not page:
            index, pages = index + bytes(48), pages + bytes(BLOCK)
            continue
        prefix, group, stamp, state = page
        key = struct.pack("<3Q", *prefix, group)
        checksum = xxh3(struct.pack("<2Q", *IDENTITY) + key + struct.pack("<Q", xxh3(state)))
        record = key + struct.pack("<2Q", stamp, checksum)
        index += record + struct.pack("<Q", xxh3(record, seed=number))
        pages += state.ljust(BLOCK, b"\0")

    folder = Path(__file__).resolve().parents[1] / "tests" / "unit" / "tiers" / f"version-{VERSION}"
    folder.mkdir(exist_ok=True)
    stem = "{:016x}{:016x}-00".format(*IDENTITY)
    (folder / f"{stem}.index").write_bytes(index)
    (folder / f"{stem}.pages").write_bytes(pages)


if __name__ == "__main__":
    main()
