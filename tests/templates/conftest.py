import json

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.server import Server
from support.tokenizer import TOKEN_COUNT, add_words

SPECIAL = """[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> /nothink <|start_header_id|>
<|end_header_id|> <|eot_id|> <|START_OF_TURN_TOKEN|> <|END_OF_TURN_TOKEN|> <|USER_TOKEN|> <|CHATBOT_TOKEN|>
<|SYSTEM_TOKEN|> <|START_TOOL_RESULT|> <|END_TOOL_RESULT|> <|START_THINKING|> <|END_THINKING|>"""
ORDINARY = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> <|box|> <｜user｜>"
NORMALIZED = "<|K|>"
PUBLISHED = [
    "GLM-4.5/chat_template.jinja",
    "GLM-4.7-Flash/chat_template.jinja",
    "GLM-5.3-Flash/chat_template.jinja",
    "Llama-3.1-8B/chat_template.jinja",
    "Llama-3.2/chat_template.jinja",
    "North-Mini-Code-1.0/chat_template.llamacpp.jinja",
    "Qwen2.5/chat_template.jinja",
    "Qwen3-8B/chat_template.jinja",
    "Qwen3.5-27B/chat_template.jinja",
    "Qwen3.6/chat_template.jinja",
    "Qwen3.8-27B/chat_template.jinja",
    "command-a-03-2025/chat_template.ollama-gguf.jinja",
    "command-a-03-2025/chat_template.rag.jinja",
    "command-a-reasoning-08-2025/chat_template.jinja",
    "command-r7b-12-2024/chat_template.tool_use.llamacpp-edited.jinja",
    "command-r7b-12-2024/chat_template.trl.jinja",
]


class Prompter:
    """Shows what a server makes of a template that the request brings."""

    def __init__(self, server):
        self.server = server

    def post(self, template, messages, **fields):
        return self.server.post("/tokenize", {"chat_template": template, "messages": messages, **fields})

    def tokens(self, template, messages, **fields):
        return self.server.call("/tokenize", chat_template=template, messages=messages, **fields)["tokens"]

    def text(self, template, messages, **fields):
        return self.server.call("/detokenize", tokens=self.tokens(template, messages, **fields))["prompt"]

    def raw_tokens(self, text):
        return self.server.call("/tokenize", prompt=text, add_special_tokens=False)["tokens"]


@pytest.fixture(scope="session")
def prompter(tmp_path_factory):
    """Its tokenizer normalizes, and has the turn tokens of every family."""
    folder = Checkpoint(families.llama(vocab_size=320)).write(tmp_path_factory.mktemp("prompter"))
    ids = {text: id for id, text in enumerate([*SPECIAL.split(), *ORDINARY.split(), NORMALIZED], TOKEN_COUNT)}
    add_words(folder, ids, special=[*SPECIAL.split(), NORMALIZED], normalized=[NORMALIZED])
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": {"type": "NFC"}}))
    with Server(folder, "--trust-request-chat-template") as server:
        yield Prompter(server)
    assert server.process.returncode == 0, server.log


@pytest.fixture(scope="session")
def read_published(shared):
    def read(family):
        (name,) = (name for name in PUBLISHED if name.startswith(family))
        return (shared / "reference" / "real" / name).read_text()

    return read


@pytest.fixture(scope="session", params=PUBLISHED)
def published(read_published, request):
    return read_published(request.param)
