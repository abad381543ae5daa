"""Opens a generated checkpoint with transformers, for the tools that record what the tests expect."""

import tempfile
from pathlib import Path

import transformers

from support.families import is_glm5_next, mtp_names

TINY_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "num_heads": 1,
    "intermediate_size": 32,
    "out_hidden_size": 32,
    "projection_intermediate_size": 32,
}


def load_model(checkpoint, tensors, dtype):
    """Stops unless transformers finds all of the text model's weights, and leaves only the MTP layer's."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    loader = transformers.AutoModelForCausalLM
    with tempfile.TemporaryDirectory() as scratch:
        folder = checkpoint.write(Path(scratch), tensors=tensors)
        # This family has no class without the vision tower.
        if is_glm5_next(checkpoint.config):
            loader = transformers.AutoModelForImageTextToText
            options["config"] = transformers.AutoConfig.from_pretrained(folder, vision_config=TINY_TOWER)
        model, report = loader.from_pretrained(folder, dtype=dtype, **options)
    mtp_layer = (mtp_names(checkpoint.config)[0], "mtp.")
    unread = [name for name in report["unexpected_keys"] if not name.startswith(mtp_layer)]
    missing = [name for name in report["missing_keys"] if not name.startswith("model.visual.")]
    if unread or missing:
        raise SystemExit(f"transformers leaves {unread} unread, and misses {missing}")
    return model
