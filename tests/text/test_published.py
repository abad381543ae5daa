"""The published tokenizers of GLM and Command A give transformers' ids through the server."""

import json
from pathlib import Path

import pytest
from support import families
from support.checkpoint import write_config
from support.server import Server
from text.published_tokenizers import unpack

SHARED, *RECORDS = json.loads((Path(__file__).parent / "published.json").read_text())


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record["name"])
def test_ids_and_text(shared, tmp_path, record):
    tokenizer = unpack(shared, record["name"], tmp_path / "tokenizer")
    write_config(tmp_path, families.llama() | {"vocab_size": 256000})
    with Server(tmp_path, "--load-format", "dummy", "--tokenizer", tokenizer) as server:
        for text, ids, decoded in zip(SHARED["texts"], record["encoded"], record["decoded"], strict=True):
            assert server.call("/tokenize", prompt=text)["tokens"] == ids, ascii(text)
            assert server.call("/detokenize", tokens=ids)["prompt"] == decoded
