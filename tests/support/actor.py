"""A model that recites: the last token of its prompt is a cue, which picks one of its scripts."""

import json

import numpy as np

from support import families
from support.checkpoint import Checkpoint
from support.formats import Floats
from support.tokenizer import TOKEN_COUNT, TURN_END


def write_actor(folder, scripts, template):
    """`scripts` maps each cue to the pieces that follow it. Each becomes a token, so all must differ.

    The layers add nothing, so a token depends on the one before alone.
    """
    words = [word for cue, pieces in scripts.items() for word in (cue, *pieces)]
    ids = {word: i for i, word in enumerate(words, TOKEN_COUNT)}
    assert len(ids) == len(words)
    config = families.llama(
        vocab_size=TOKEN_COUNT + len(words),
        max_position_embeddings=1 << 19,
        num_key_value_heads=1,
        num_hidden_layers=1,
    )
    embedding = np.random.RandomState(0).choice([-1.0, 1.0], (config["vocab_size"], config["hidden_size"]))
    head = np.zeros_like(embedding)
    for cue, pieces in scripts.items():
        tokens = [ids[cue], *(ids[piece] for piece in pieces), TURN_END]
        for token, successor in zip(tokens, tokens[1:], strict=False):
            head[successor] += embedding[token]

    checkpoint = Checkpoint(config)
    values = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    values["model.norm.weight"] = np.ones(config["hidden_size"])
    for name, weight in checkpoint.dequantized().items():
        if "o_proj" in name or "down_proj" in name:
            values[name] = np.zeros_like(weight)
    checkpoint.weights |= {name: Floats(value.astype(np.float32), "BF16") for name, value in values.items()}
    checkpoint.write(folder, chat_template=template)

    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    like = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] += [like | {"id": i, "content": w, "special": False} for w, i in ids.items()]
    path.write_text(json.dumps(tokenizer))
    return folder
