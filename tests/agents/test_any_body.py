"""Whatever a client gets wrong in a body, the answer is a reply or a 400."""

import copy

import pytest
from support.bodies import CHAT, MESSAGES, RESPONSES


def variants(value):
    """Copies of a JSON value, each with one part replaced by something else."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
    for key in keys:
        for other in (None, 7, "", "a\0", [], {}, *variants(value[key])):
            changed = copy.copy(value)
            changed[key] = other
            yield changed


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT),
        ("/v1/messages", MESSAGES),
        ("/v1/messages/count_tokens", MESSAGES),
        ("/v1/responses", RESPONSES),
    ],
)
def test_each_part_may_be_wrong(actor, path, body):
    actor.call(path, **body)
    for variant in variants(body):
        response = actor.post(path, variant)
        assert response.status_code in (200, 400) and response.json(), variant
