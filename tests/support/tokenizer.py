"""A byte-level BPE tokenizer in which the id of a byte is its value, with a ChatML template."""

import json

# "Ġ" is the space in the byte-level alphabet.
MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("Ġ", "a"), ("e", "r"), ("o", "n"), ("in", "g")]
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, TURN_START, TURN_END, TOKEN_COUNT = range(256 + len(MERGES), 256 + len(MERGES) + 4)

# One word stands for all tools, or the server would describe them at length.
CHAT_TEMPLATE = (
    "{{ 'tools ' if tools }}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def byte_alphabet():
    """The character that stands for each byte: itself if it prints, else the next one from U+0100."""
    spare = iter(range(256, 512))
    return [chr(b if 33 <= b <= 126 or (b >= 161 and b != 173) else next(spare)) for b in range(256)]


def write_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    pieces = byte_alphabet() + [left + right for left, right in MERGES]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    switches = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": t, **switches} for i, t in enumerate(SPECIAL_TOKENS, END_OF_TEXT)
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": MERGES},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    if chat_template:
        settings["chat_template"] = chat_template
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def add_words(folder, ids, special=(), normalized=()):
    """Gives the folder's tokenizer a token for each word of `ids`, and returns the folder."""
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    like = tokenizer["added_tokens"][0]
    for word, id in ids.items():
        switches = {"special": word in special, "normalized": word in normalized}
        tokenizer["added_tokens"].append(like | {"id": id, "content": word, **switches})
    path.write_text(json.dumps(tokenizer))
    return folder
