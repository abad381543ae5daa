import functools
import subprocess

import pytest
from support import families, full_size
from support.checkpoint import write_config
from support.formats import CompressedTensors, Gptq
from support.server import BINARY

PROBE = BINARY.parent / "tests" / "plan_probe"

# Every family at the size of a published model, between them in most formats.
CONFIGS = full_size.MODELS | {
    "llama-70b": lambda: families.llama(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=131072,
        quantization_config=Gptq(group=128, reordered=True).config(),
    ),
    "qwen2-7b": lambda: families.qwen2(
        vocab_size=152064,
        hidden_size=3584,
        intermediate_size=18944,
        num_hidden_layers=28,
        num_attention_heads=28,
        num_key_value_heads=4,
        max_position_embeddings=32768,
    ),
    "qwen3-8b": lambda: families.qwen3(
        vocab_size=151936,
        max_position_embeddings=40960,
        num_attention_heads=32,
        head_dim=128,
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=36,
        num_key_value_heads=8,
        quantization_config=CompressedTensors(group=128).config(),
    ),
    "qwen3-30b": full_size.qwen_30b,
}


@pytest.fixture(scope="session")
def full_size_folder(tmp_path_factory):
    """Gives a folder with the config.json of one of CONFIGS."""

    @functools.cache
    def write(name):
        return write_config(tmp_path_factory.mktemp(name), CONFIGS[name]())

    return write


@pytest.fixture(params=CONFIGS)
def any_model(request, full_size_folder):
    return full_size_folder(request.param)


@pytest.fixture(scope="session")
def probe():
    """Runs plan_probe.c, and gives its output or, with `fails`, its message."""

    def run(folder, gpu, order, *flags, fails=False):
        command = [PROBE, folder, "--load-format", "dummy", "--dry-run", "--gpu", gpu, *flags]
        done = subprocess.run(
            list(map(str, command)), input=order, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == fails, done.stderr
        return done.stderr if fails else done.stdout

    return run
