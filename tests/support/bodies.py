"""A request in each chat format, with as many of its features as fit together."""

TEXT = {"type": "text", "text": "t"}
SCHEMA = {"type": "json_schema", "schema": {"const": 1}}
MESSAGES = {
    "max_tokens": 1,
    "system": [TEXT],
    "messages": [
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "t"},
                {"type": "tool_use", "id": "i", "name": "f", "input": {}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "i", "content": [TEXT]}, TEXT]},
        {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "d"}}]},
        {"role": "user", "content": [{"type": "search_result", "title": "t", "content": [TEXT]}]},
    ],
    "tools": [{"name": "f", "description": "d", "input_schema": {}}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 5},
    "output_config": {"effort": "low", "format": SCHEMA},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": {"type": "all"}}]},
    "chat_template_kwargs": {},
}
RESPONSES = {
    "max_output_tokens": 1,
    "instructions": "i",
    "input": [
        {"type": "reasoning", "content": [{"text": "t"}]},
        {"type": "function_call", "call_id": "c", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "c", "name": "p", "input": "i"},
        {"type": "function_call_output", "call_id": "c", "output": [TEXT]},
        {"type": "mcp_call", "id": "m", "arguments": "{}", "output": "o"},
        {"type": "tool_search_output", "call_id": "c", "tools": [{"type": "function", "name": "g"}]},
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
        {"type": "agent_message", "author": "a", "content": [TEXT]},
        {"role": "user", "content": "c"},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": {}}]},
        {"type": "custom", "name": "p", "format": {"definition": "d"}},
    ],
    "tool_choice": {"type": "custom", "name": "p"},
    "reasoning": {"effort": "low"},
    "text": {"format": SCHEMA},
}
CHAT = {
    "max_tokens": 1,
    "messages": [
        {"role": "User", "content": [TEXT]},
        {"role": "assistant", "refusal": "r", "function_call": {"name": "f", "arguments": "{}"}},
        {
            "role": "assistant",
            "tool_calls": [
                {"id": "a", "function": {"name": "f"}},
                {"id": "b", "type": "custom", "custom": {"name": "p", "input": "i"}},
            ],
        },
        {"role": "tool", "tool_call_id": "b", "is_error": True, "content": [{"type": "image_url"}]},
        {"role": "function", "tool_call_id": "a", "content": "c"},
    ],
    "tools": [
        {"function": {"name": "f", "strict": False}},
        {"type": "custom", "custom": {"name": "p", "format": {"grammar": {"definition": "d"}}}},
    ],
    "tool_choice": {"allowed_tools": {"mode": "auto", "tools": [{"custom": {"name": "p"}}]}},
    "thinking": {"type": "enabled", "budget_tokens": 5, "clear_thinking": False},
    "reasoning": {"effort": "low", "exclude": True},
}
