"""Records what transformers and its Jinja2 make of the templates in tests/templates.

    python tools/record_templates.py                     rewrite tests/templates/recorded
    python tools/record_templates.py --random 20000 FILE  more random templates, for test_jinja_recorded FILE

Needs the transformers of tests/real/requirements.txt. With NIBBLE_SHARED set, the published templates in that
folder are recorded too, as hashes.
"""

import argparse
import hashlib
import json
import os
import random
import re
import warnings
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import _compile_jinja_template, render_jinja_template

Json = dict[str, Any]

FOLDER = Path(__file__).resolve().parents[1] / "tests" / "templates"
VARIABLES: Json = {
    "word": "Größe",
    "nul": "a\0b",
    "numbers": [3, 1, 2, 5],
    "grid": [[1, 2], [3, 4]],
    "user": {"name": "Ann", "age": 30},
    "people": [{"name": "Cy", "age": 41, "pet": {"kind": "cat"}}, {"name": "bo", "age": 30}],
    "schema": {"items": "key", "update": "key"},
    "data": {"z": [1, 0.1, 1e-07, None, True], "a": {"é": 'say "hi"\n'}, "empty": [], "nothing": None},
}

# What a server fixes for every request. The date keeps Llama's templates from reading the clock.
SERVER_VARIABLES: Json = {"bos_token": "<s>", "eos_token": "<|im_end|>", "date_string": "1 May 2025"}

# The templates that loop over content, by a part of their path, and whether that includes a tool's result.
TAKES_PARTS = {"all_parts": True, "command-a-reasoning": True, "parts": False, "GLM": False}


def random_spacing(rng: random.Random) -> str:
    def tag(opening: str, body: str, closing: str) -> str:
        sign = rng.choice(["", "", "-", "" if closing == "}}" else "+"])
        return f"{opening}{rng.choice(['', '', '-', '+'])} {body} {sign}{closing}"

    def piece() -> str:
        space = "".join(rng.choices(["", " ", "\t", "\n", "\r\n", "x", "\xa0"], k=3))
        raw = tag("{%", "raw", "%}").replace("+%}", "%}") + space + tag("{%", "endraw", "%}")
        return space + rng.choice(
            [tag("{%", "set a = 1", "%}"), tag("{{", "1", "}}"), tag("{#", "", "#}"), raw]
        )

    return "".join(piece() for _ in range(4)) + rng.choice(["", "\n", " \n\n"])


def random_scopes(rng: random.Random, depth: int = 0) -> str:
    def statement() -> str:
        a, b = rng.choices(["a", "b", "word"], k=2)
        if depth == 3 or rng.random() < 0.6:
            return rng.choice(
                [f"[{{{{ {a} }}}}]", f"{{% set {a} = {b} ~ 1 %}}", f"{{% set {a} = {depth} %}}"]
            )
        opening, closing = rng.choice(
            [
                (f"if {a}", "endif %}"),
                (f"for {rng.choice([a, 'n'])} in 'xy'", "endfor %}"),
                (f"with {a} = {b}", "endwith %}"),
                (f"set {a}", "endset %}"),
                (f"macro m({rng.choice([a, ''])})", "endmacro %}{{ m() }}"),
            ]
        )
        return f"{{% {opening} %}}{random_scopes(rng, depth + 1)}{{% {closing}"

    return "".join(statement() for _ in range(3))


def random_expression(rng: random.Random, depth: int = 0) -> str:
    atoms = "0 1 2 -3 2.5 true none missing '' 'a' word numbers grid user [] (1,2)"
    filters = "length list first last string trim upper int float abs sort sum join tojson default(1) max"
    tests = "defined none string number iterable sequence mapping"
    if depth == 3 or rng.random() < 0.3:
        return rng.choice(atoms.split())
    a, b = random_expression(rng, depth + 1), random_expression(rng, depth + 1)
    operator = rng.choice([*"+-*/~<", "//", "==", "!=", ">=", "in", "not in", "and", "or", "if"])
    return rng.choice(
        [
            f"{a} {operator} {b}",
            f"({a} {operator} {b})",
            f"{a}|{rng.choice(filters.split())}",
            f"({a} is {rng.choice(tests.split())})",
            f"({a})[{b}]",
            f"{rng.choice(['word', 'numbers'])}[{a}:{b}]",
            f"[{a}, not {b}]",
        ]
    )


def record_snippet(source: str) -> Json:
    try:
        return {"source": source, "output": _compile_jinja_template(source).render(VARIABLES)}
    except Exception as error:
        raised = "raise_exception" in source
        return {"source": source, "error": str(error) if raised else ""}


def record_language(path: Path, random_count: int) -> None:
    lines = (FOLDER / "snippets.txt").read_text().split("\n")
    sources = [line.translate(str.maketrans("⏎␍⇥", "\n\r\t")) for line in lines if line and line[0] != "#"]
    rng = random.Random(1)
    for _ in range(random_count):
        sources += [random_spacing(rng), random_scopes(rng), f"{{{{ {random_expression(rng)} }}}}"]
    cases = ",\n".join(json.dumps(record_snippet(source), ensure_ascii=False) for source in sources)
    path.write_text(f'{{"variables": {json.dumps(VARIABLES)},\n"cases": [\n{cases}\n]}}\n')


def spell_message(message: Json, as_parts: bool) -> Json:
    """A message as docs/dev/templates.md says that a template gets it."""
    content = message.get("content") or ""
    texts = (
        [content] if isinstance(content, str) else [p if isinstance(p, str) else p["text"] for p in content]
    )
    kept = ("role", "name", "tool_call_id", "tool_plan")
    result = {key: message[key] for key in kept if key in message}
    result["content"] = [{"type": "text", "text": text} for text in texts] if as_parts else "\n".join(texts)
    if reasoning := message.get("reasoning") or message.get("reasoning_content") or message.get("thinking"):
        result["reasoning"] = result["reasoning_content"] = result["thinking"] = reasoning
    for call in message.get("tool_calls", []):
        arguments = call["function"]["arguments"] or {}
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        result.setdefault("tool_calls", []).append(
            call | {"function": call["function"] | {"arguments": parsed}}
        )
    return result


def place_instructions(name: str, source: str, messages: list[Json]) -> list[Json]:
    """The requests have instructions only at the start, alone, and after a user's message."""
    if not re.search("['\"]developer['\"]", source):
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    trial = [{"role": "user", "content": "<1>"}, {"role": "system", "content": "<2>"}]
    if re.search("<1>.*<2>", render(name, source, {"messages": trial}) or "", re.DOTALL):
        return messages
    placed = messages[:1]
    for message in messages[1:]:
        if message["role"] in ("system", "developer"):
            placed[-1] = placed[-1] | {"content": placed[-1]["content"] + "\n\n" + message["content"]}
        else:
            placed.append(message)
    return placed


def split_calls(messages: list[Json]) -> list[Json]:
    """In the requests, every call has its result."""
    result, rest = [], iter(messages)
    for message in rest:
        if not message.get("tool_calls"):
            result.append(message)
        for i, call in enumerate(message.get("tool_calls", [])):
            result += [({"role": "assistant"} if i else message) | {"tool_calls": [call]}, next(rest)]
    return result


def render_request(name: str, source: str, request: Json) -> str | None:
    messages = place_instructions(name, source, request["messages"])
    if "only supports single tool-calls" in source:
        messages = split_calls(messages)
    return render(name, source, request | {"messages": messages})


def render(name: str, source: str, request: Json) -> str | None:
    messages = request["messages"]
    tool_parts = next((value for key, value in TAKES_PARTS.items() if key in name), None)
    messages = [
        spell_message(m, tool_parts is not None and (tool_parts or m["role"] != "tool")) for m in messages
    ]
    for message in messages:
        if "tool_plan" in source and "tool_calls" in message and "reasoning" in message:
            message.setdefault("tool_plan", message["reasoning"])
    tools = [
        {
            "type": "function",
            "function": {k: t["function"].get(k) for k in ("name", "description", "parameters")},
        }
        for t in request.get("tools", [])
    ]
    variables = dict(SERVER_VARIABLES)
    if effort := request.get("reasoning_effort"):
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    try:
        prompts, _ = render_jinja_template(
            [messages],
            tools=tools or None,
            documents=request.get("documents"),
            chat_template=source,
            add_generation_prompt=request.get("add_generation_prompt", True),
            continue_final_message=request.get("continue_final_message", False),
            **variables | request.get("chat_template_kwargs", {}),
        )
    except Exception:
        return None
    return prompts[0]


def record_prompts(path: Path, folder: Path, hashed: bool) -> None:
    """For each template and request, the prompt, or null if the template refuses."""
    requests = json.loads((FOLDER / "requests.json").read_text())
    prompts: Json = {}
    for template in sorted(folder.rglob("*.jinja")):
        name = str(template.relative_to(folder))
        for title, request in requests.items():
            prompt = render_request(name, template.read_text(), request)
            if hashed and prompt is not None:
                prompt = hashlib.sha256(prompt.encode()).hexdigest()[:16]
            prompts.setdefault(name, {})[title] = prompt
    recording = {"variables": SERVER_VARIABLES, "prompts": prompts}
    path.write_text(json.dumps(recording, indent=1, ensure_ascii=False) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--random", nargs=2, metavar=("COUNT", "FILE"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # Python comments on the code that Jinja2 makes of odd expressions.
    if arguments.random:
        record_language(Path(arguments.random[1]), int(arguments.random[0]))
        return
    record_language(FOLDER / "recorded" / "language.json", 100)
    record_prompts(FOLDER / "recorded" / "prompts.json", FOLDER, hashed=False)
    if shared := os.environ.get("NIBBLE_SHARED"):
        record_prompts(FOLDER / "recorded" / "published.json", Path(shared, "reference", "real"), hashed=True)


if __name__ == "__main__":
    main()
