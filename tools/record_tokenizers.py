"""Records what transformers makes of small tokenizers, for tests/unit/text/test_recorded.c.

    python tools/record_tokenizers.py

With NIBBLE_SHARED set, it also records the published tokenizers there, for tests/text.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from text import published_tokenizers as published  # noqa: E402

Json = dict[str, Any]

TEXTS = [
    "",
    "The quick brown fox jumps over the lazy dog. ",
    "I'm sure they'll say IT'S what we'Ve done , isn't it ? '\u017f",
    "def main():\n\tif x  <= 10:\r\n        return camelCaseHTTPName/path//\n\n\n   ",
    "1 22 333 4444 1234567.89 \u0663\u0664\u0665 \u00b2\u00bd \u2167",
    "你好，世界！こんにちは、カタカナー。안녕하세요 Привет, мир! مرحبا नमस्ते สวัสดี",
    "caf\u00e9 cafe\u0301 \u212b a\u0323\u0307 a\u0307\u0323 \u1100\u1161\u11a8 \uac00\u11a7 \u0958 \u0301",
    "a\u1df6\u0323 \U0001f600\U0001f469\u200d\U0001f4bb \ufffd \ufeff \U0010ffff",
    "a\u00a0\u00a0b\u180e\u180ec\u2028\u3000d\u0085 \x0b\x0c\x1c\x1f \x00 \x7f\u200b  e",
    "<s><s>x</s> <think>\n</think><thin <|endoftext|><BOS_TOKEN><extra><image>",
    "a  <left>  b  <right> \n <left>\u3000<right>\u3000 e\u0301e\u0301 \u00e9\u00e9 Ġthe",
    " " * 70 + "a" * 70 + "\n" * 9 + "!" * 33,
]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
WORDS = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
CASED_WORDS = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
CASED_WORDS += r"|\p{Han}+|\p{N}{1,3}"
SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"


def all_texts() -> list[str]:
    """TEXTS, and seeded splices of them."""
    draw = random.Random(1)
    whole = "".join(TEXTS[:-1])
    starts = [[draw.randrange(len(whole)) for _ in range(8)] for _ in range(12)]
    return TEXTS + ["".join(whole[at : at + draw.randint(1, 9)] for at in row) for row in starts]


def train() -> Json:
    """Merges that cross words too, so that a wrong split changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=alphabet, max_token_length=6, show_progress=False
    )
    tokenizer.train_from_iterator([text.replace("<", "") for text in all_texts()], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    model["vocab"]["Ġjumps"] = len(model["vocab"])  # no merge leads here: only ignore_merges finds it
    return model


def byte_level(use_regex: bool) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def splits(*steps: Json, use_regex: bool = False) -> Json:
    return {"type": "Sequence", "pretokenizers": [*steps, byte_level(use_regex)]}


def split(pattern: str, removed: bool = False) -> Json:
    behavior = "Removed" if removed else "Isolated"
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": removed}


def token(content: str, **flags: bool) -> Json:
    switches = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"content": content, **switches, **flags}


def variants(size: int) -> dict[str, Json]:
    """The files of each folder. Each tokenizer.json lacks the vocabulary and the merges, which all share."""
    usual = [token("<s>", special=True), token("</s>", special=True), token("<think>"), token("</think>")]
    odd = [token("<left>", lstrip=True), token("<right>", rstrip=True), token("<thin")]
    odd += [token("e\u0301e\u0301", normalized=True), token("世界"), token("h")]
    nfc = {"type": "NFC"}
    marks = [{"SpecialToken": {"id": name, "type_id": 0}} for name in ["<s>", "</s>"]]
    text = {"Sequence": {"id": "A", "type_id": 0}}
    template = {
        "type": "TemplateProcessing",
        "single": [marks[0], text, marks[1]],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {
            t: {"id": t, "ids": [size + i], "tokens": [t]} for i, t in enumerate(["<s>", "</s>"])
        },
    }

    def folder(kind: str, config: Json, added: list[Json] = usual, **parts: Any) -> Json:
        tokenizer = {
            "version": "1.0",
            "added_tokens": [{"id": size + i, **entry} for i, entry in enumerate(added)],
            "normalizer": None,
            "pre_tokenizer": splits(split(WORDS + SPACES)),
            "post_processor": None,
            "decoder": byte_level(True),
            "model": {},
        }
        files = {"tokenizer.json": tokenizer | parts, "tokenizer_config.json": config}
        return files | {"config.json": {"model_type": kind}}

    plain = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    declared = {str(size + i): entry for i, entry in enumerate([*usual, token("<extra>")])}
    digits = {"type": "Digits", "individual_digits": False}
    sequence = {"type": "Sequence", "processors": [byte_level(True), template]}
    extras = {"additional_special_tokens": ["<think>", "<extra>"], "image_token": "<image>"}
    cohere = {"tokenizer_class": "CohereTokenizer", "bos_token": "<s>", "add_bos_token": True}
    return {
        "glm": folder("glm4_moe", plain, model={"ignore_merges": True}, post_processor=byte_level(True)),
        "llama": folder("llama", plain | {"clean_up_tokenization_spaces": True}, post_processor=sequence),
        "bos without a template": folder("llama", plain | {"add_bos_token": True}),
        "template without bos": folder("llama", plain | {"add_bos_token": False}, post_processor=template),
        "digits": folder("llama", plain, pre_tokenizer=splits(digits, use_regex=True)),
        "removed gaps": folder("llama", plain, pre_tokenizer=splits(split(CASED_WORDS + SPACES, True))),
        "odd added tokens": folder("llama", plain, usual + odd, normalizer=nfc),
        "extra tokens": folder("llama", plain | extras),
        "declared tokens": folder("llama", plain | {"added_tokens_decoder": declared}),
        "older files": folder("llama", plain)
        | {"special_tokens_map.json": {"pad_token": token("<extra>"), "eos_token": "</think>"}}
        | {"added_tokens.json": {"<extra>": size + 4}},
        "gpt2 class": folder("llama", {"tokenizer_class": "GPT2Tokenizer"}, normalizer=nfc),
        "qwen2 class": folder("qwen2", {"tokenizer_class": "Qwen2Tokenizer"} | extras),
        "qwen3 unnamed": folder("qwen3", {"eos_token": "</s>"}, model={"ignore_merges": True}),
        "qwen3_5 misnamed": folder("qwen3_5", {"tokenizer_class": "Qwen2Tokenizer"}),
        "cohere class": folder("cohere2", cohere, post_processor=template),
        "cohere class without a template": folder("cohere2", cohere),
        "cohere plain": folder("cohere2", plain, post_processor=template),
    }


def observe(tokenizer: Any, first_added: int) -> Json:
    draw = random.Random(2)
    size = len(tokenizer)
    streams = [[draw.randrange(size) for _ in range(20)] for _ in range(4)]
    streams += [[*range(first_added, size + 2)], tokenizer.encode(TEXTS[2], add_special_tokens=False)]
    return {
        "size": size,
        "named": {role: [t, tokenizer.convert_tokens_to_ids(t)] for role, t in named(tokenizer).items()},
        "last_strings": tokenizer.convert_ids_to_tokens([*range(size - 30, size)]),
        "framed": tokenizer.encode(TEXTS[1]),
        "encoded": [tokenizer.encode(text, add_special_tokens=False) for text in all_texts()],
        "decoded": [
            [ids, tokenizer.decode(ids), tokenizer.decode(ids, skip_special_tokens=True)] for ids in streams
        ],
    }


def named(tokenizer: Any) -> dict[str, str]:
    return {role: text for role, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}


def record_small() -> None:
    model = train()
    lines: list[Json] = [{"model": model, "texts": all_texts()}]
    for name, files in variants(len(model["vocab"])).items():
        with tempfile.TemporaryDirectory() as folder:
            for file, content in files.items():
                whole = content | {"model": model | content["model"]} if file == "tokenizer.json" else content
                (Path(folder) / file).write_text(json.dumps(whole))
            expected = observe(AutoTokenizer.from_pretrained(folder), len(model["vocab"]))
        lines.append({"name": name, "files": files, **expected})
    write(ROOT / "tests/unit/text/recorded.json", lines)


def record_published(shared: Path) -> None:
    texts = [*all_texts(), "[gMASK]<sop><|user|>\nhi<|assistant|>", "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>hi"]
    lines: list[Json] = [{"texts": texts}]
    for name in published.SOURCES:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = AutoTokenizer.from_pretrained(published.unpack(shared, name, Path(folder)))
        encoded = [tokenizer.encode(text) for text in texts]
        lines.append(
            {"name": name, "encoded": encoded, "decoded": [tokenizer.decode(ids) for ids in encoded]}
        )
    write(ROOT / "tests/text/published.json", lines)


def write(path: Path, lines: list[Json]) -> None:
    path.write_text("[" + ",\n".join(json.dumps(line, separators=(",", ":")) for line in lines) + "]\n")


if __name__ == "__main__":
    record_small()
    if os.environ.get("NIBBLE_SHARED"):
        record_published(Path(os.environ["NIBBLE_SHARED"]))
