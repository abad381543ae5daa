"""A template may render past turns differently, and recurrent state cannot be cut back to that point."""

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.server import Server

TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
SIZES = {"num_hidden_layers": 2, "max_position_embeddings": 8192}


def cached_in_a_tool_loop(folder, device):
    """Every fifth turn ends in words, and the user asks again."""
    messages, cached = [{"role": "user", "content": "Fix the build."}], []
    with Server(folder, "--enable-auto-tool-choice", "--tool-call-parser", "auto", device=device) as server:
        for turn in range(15):
            usage = server.chat(messages, tools=TOOLS, max_tokens=1)["usage"]
            cached.append(usage["prompt_tokens_details"]["cached_tokens"])
            reply = {"role": "assistant", "content": "", "reasoning": "Let me see. " * (turn % 4 + 1)}
            if turn % 5 == 4:
                messages += [reply | {"content": "Done."}, {"role": "user", "content": "And the tests?"}]
                continue
            call = {"id": f"c{turn}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
            result = {"role": "tool", "tool_call_id": call["id"], "content": "x" * (7 * turn)}
            messages += [reply | {"tool_calls": [call]}, result]
    return cached


@pytest.mark.parametrize("family", ["Qwen3.5", "Qwen3.6", "Qwen3.8", "GLM-5.3"])
def test_recurrent_state_costs_a_turn_few_tokens(read_published, tmp_path, family, fast_device):
    hybrid = families.glm5_next if family.startswith("GLM") else families.qwen3_5
    usual, recurrent = (
        cached_in_a_tool_loop(
            Checkpoint(config).write(tmp_path / config["model_type"], chat_template=read_published(family)),
            fast_device,
        )
        for config in (families.llama(**SIZES), hybrid(**SIZES))
    )
    assert min(usual[1:]) > 0
    assert max(a - b for a, b in zip(usual, recurrent, strict=True)) <= (
        64 if fast_device == "cuda" else 32
    ), (usual, recurrent)
