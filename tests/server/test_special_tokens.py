"""generation_config.json may give the default of skip_special_tokens, as in vLLM."""

import shutil

import pytest
from support.server import Server, StartupError

OVERRIDE = "--override-generation-config.skip_special_tokens"


@pytest.mark.parametrize(
    ("flags", "kept"), [([], True), (["--generation-config", "vllm"], False), ([OVERRIDE, "true"], False)]
)
def test_the_checkpoint_gives_the_default(reciter_model, tmp_path, flags, kept):
    folder = shutil.copytree(reciter_model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"skip_special_tokens": false}')
    asked = {"max_tokens": 2, "temperature": 0}
    chat = asked | {"messages": [{"role": "user", "content": "a"}]}
    with Server(folder, "--chat-template", "{{ messages[0].content }}<", *flags) as server:
        for fields, shown in [({}, kept), ({"skip_special_tokens": kept}, not kept)]:
            texts = [
                server.complete("<", **asked, **fields)["choices"][0]["text"],
                server.chat(**chat, **fields)["choices"][0]["message"]["content"],
                server.call("/v1/messages", **chat, **fields)["content"][0]["text"],
                server.call("/v1/responses", input="a", **asked, **fields)["output"][0]["content"][0]["text"],
            ]
            assert texts == ["<|im_start|>!" if shown else "!"] * 4


def test_it_must_be_a_boolean(reciter_model):
    with pytest.raises(StartupError, match="skip_special_tokens.*expected true or false"):
        Server(reciter_model, OVERRIDE, "1")
