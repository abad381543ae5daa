import pytest
from support.server import Server
from support.tiers import SMALL_CACHE


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache" / "kv"


@pytest.fixture
def serve(tiny_model, folder):
    """Starts a server with a disk tier, whose replies are the same wherever a hit ends."""

    def start(*flags, model=tiny_model, **options):
        usual = [*SMALL_CACHE, "--kv-cache-dir", folder, "--batch-invariant", "--threads", 1]
        return Server(model, *usual, *flags, **options)

    return start
