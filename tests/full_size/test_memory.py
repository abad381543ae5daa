"""GLM-4.7-Flash at its full length, with nearly all of the GPU's memory planned."""

from support.checkpoint import write_config
from support.crowd import longest_prompt_among_streams
from support.full_size import flash
from support.gpu import needs_gpu
from support.server import Server


@needs_gpu
def test_flash_fits_what_it_accepts(tmp_path):
    flags = ["--load-format", "dummy", "--gpu-memory-utilization", 0.97, "--max-model-len", "auto"]
    with Server(write_config(tmp_path, flash()), *flags, device=None, timeout=600) as server:
        longest_prompt_among_streams(server)
        assert len(server.score(list(range(20_000)))) == 19_999
