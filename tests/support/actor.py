"""A model that recites: the last token of its prompt is a cue, which picks one of its scripts."""

from itertools import pairwise

import numpy as np

from support import families
from support.checkpoint import Checkpoint
from support.formats import Floats
from support.tokenizer import TOKEN_COUNT, TURN_END, add_words


def chain_checkpoint(successors, strength=1.0, **sizes):
    """A model that follows each token with its successor. Its layers add nothing, so no other counts."""
    config = families.llama(
        max_position_embeddings=1 << 19, num_key_value_heads=1, num_hidden_layers=1, **sizes
    )
    embedding = np.random.RandomState(0).choice([-1.0, 1.0], (config["vocab_size"], config["hidden_size"]))
    head = np.zeros_like(embedding)
    for token, successor in successors.items():
        head[successor] += embedding[token] * strength

    checkpoint = Checkpoint(config)
    values = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    values["model.norm.weight"] = np.ones(config["hidden_size"])
    for name, weight in checkpoint.dequantized().items():
        if "o_proj" in name or "down_proj" in name:
            values[name] = np.zeros_like(weight)
    checkpoint.weights |= {name: Floats(value.astype(np.float32), "BF16") for name, value in values.items()}
    return checkpoint


def write_actor(folder, scripts, template):
    """`scripts` maps each cue to the pieces that follow it. Each becomes a token, so all must differ."""
    words = [word for cue, pieces in scripts.items() for word in (cue, *pieces)]
    ids = {word: i for i, word in enumerate(words, TOKEN_COUNT)}
    assert len(ids) == len(words)
    successors = {}
    for cue, pieces in scripts.items():
        successors.update(pairwise([ids[cue], *(ids[piece] for piece in pieces), TURN_END]))
    chain_checkpoint(successors, vocab_size=TOKEN_COUNT + len(words)).write(folder, chat_template=template)
    return add_words(folder, ids)
