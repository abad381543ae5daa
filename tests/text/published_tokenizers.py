"""Whole published tokenizers, from the folder that NIBBLE_SHARED names."""

import gzip
import json
from pathlib import Path

# The folder of tokenizer.json.gz, the model's type, and tokenizer_config.json or the folder that has it.
SOURCES: dict[str, tuple[str, str, str | dict[str, str]]] = {
    "glm": ("GLM-4.6", "glm4_moe", "GLM-4.5"),
    "command-a": ("command-a-03-2025", "cohere2", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    "command-a-cohere-class": ("command-a-03-2025", "cohere2", {"tokenizer_class": "CohereTokenizer"}),
}


def unpack(shared: Path, name: str, folder: Path) -> Path:
    source, model_type, config = SOURCES[name]
    real = shared / "reference" / "real"
    if isinstance(config, str):
        config = json.loads((real / config / "tokenizer_config.json").read_text())
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_bytes(
        gzip.decompress((real / source / "tokenizer.json.gz").read_bytes())
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder
