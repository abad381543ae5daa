"""Commands that only look at a model fetch none of its weights."""

import pytest
from support.command import run_nibble
from support.server import Server


def run(hub, command, *flags):
    done = run_nibble(command, "acme/tiny", "--device", "cpu", *flags, env=hub.env)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("line", ["inspect", "check", "serve --dry-run 8G"])
def test_weights_are_used_only_if_they_are_here(hub, line):
    assert "lacks some or all of its weights" in run(hub, *line.split())
    assert set(hub.snapshot()) == set(hub.files) - {"model.safetensors"}
    Server("acme/tiny", env=hub.env).stop()
    assert "lacks" not in run(hub, *line.split())


@pytest.mark.parametrize("line", ["inspect", "check", "serve --dry-run 8G"])
def test_looking_at_a_new_commit_leaves_the_old_one_usable_offline(hub, line):
    Server("acme/tiny", env=hub.env).stop()
    commit = hub.publish(hub.files | {"README.md": b"new"})
    assert commit in run(hub, *line.split())
    with Server("acme/tiny", env=hub.env | {"HF_HUB_OFFLINE": "1"}) as server:
        assert hub.commit in server.log
