"""A model with random weights, which writes whatever a mask allows, so each reply samples the grammar."""

import pytest
from structured.probe import Probe
from support import families
from support.checkpoint import Checkpoint
from support.server import GLM_PARSERS, Server
from support.tokenizer import TOKEN_COUNT, add_words

WORDS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>"]
WORDS += ["</arg_value>", "Sure", "</think", ">Sure", ">{", "</parameter>", "</function>"]
SPECIALS = ["<|START_THINKING|>", "<|END_THINKING|>", "<|START_ACTION|>", "<|END_ACTION|>"]
SPECIALS += ["<|START_RESPONSE|>", "<|END_RESPONSE|>"]
TEMPLATE = (
    "{{ 'tools ' if tools }}"
    "{% for message in messages %}{{ '<|im_start|>' + message.content + '<|im_end|>' }}{% endfor %}"
    "{{ opening | default('<think>') }}"
)


@pytest.fixture(scope="session")
def ids():
    """The id of each added token, and of each ASCII character."""
    added = {text: i for i, text in enumerate(WORDS + SPECIALS, TOKEN_COUNT)}
    return added | {chr(byte): byte for byte in range(128)}


@pytest.fixture(scope="session")
def marked_model(tmp_path_factory, ids):
    """Its prompt ends with the template argument `opening`. Some rows of its head have no token."""
    folder = tmp_path_factory.mktemp("marked")
    Checkpoint(families.llama(vocab_size=300)).write(folder, chat_template=TEMPLATE)
    return add_words(folder, {text: ids[text] for text in WORDS + SPECIALS}, special=SPECIALS)


@pytest.fixture(scope="session")
def probe(marked_model):
    with Probe(marked_model) as probe:
        yield probe


def serve(model, device):
    with Server(model, *GLM_PARSERS, device=device) as server:
        yield server
    assert server.process.returncode == 0, server.log


@pytest.fixture(scope="session")
def glm(marked_model, device):
    yield from serve(marked_model, device)


@pytest.fixture(scope="session")
def glm_on_cpu(marked_model):
    """For what no device changes."""
    yield from serve(marked_model, "cpu")


@pytest.fixture(scope="session")
def sample(ids):
    """Gives the choices of a seeded chat. The biases make thinking, strings and lists end soon."""
    enders = {"</think>": 4, "</arg_value>": 4, '"': 4, "]": 3, "}": 2, ",": 2}

    def choices(server, bias=None, **fields):
        biases = {ids[text]: value for text, value in (enders if bias is None else bias).items()}
        fields = {"n": 8, "seed": 1, "temperature": 1.5, "max_tokens": 1500, "logit_bias": biases, **fields}
        return server.chat([{"role": "user", "content": "go"}], **fields)["choices"]

    return choices
