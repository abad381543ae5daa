"""A constraint that is wrong or costly concerns only its own request."""

import functools
import json
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import families
from support.checkpoint import Checkpoint
from support.machines import until
from support.server import Server, refused_start
from support.tokenizer import TOKEN_COUNT


def tools(parameters):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def member(schema):
    return {"type": "object", "properties": {"a": schema}}


DEEP = functools.reduce(lambda schema, _: {"type": "array", "items": schema}, range(200), {})
BAD = [
    ({"response_format": {"type": "xml"}}, "response_format", "json_schema"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema.schema"),
    ({"response_format": {"type": "structural_tag"}}, "response_format", "`format`"),
    ({"structured_outputs": "json"}, "structured_outputs", "object"),
    ({"structured_outputs": {"json": "{"}}, "structured_outputs.json", "not JSON"),
    ({"structured_outputs": {"json": [1]}}, "structured_outputs.json", "an array"),
    ({"structured_outputs": {"json": {}, "regex": "a"}}, "structured_outputs.regex", "one kind"),
    ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "response_format", "guided_regex"),
    ({"guided_regex": "a", "tools": tools({}), "tool_choice": "required"}, "tool_choice", "one kind"),
    ({"guided_regex": "a", "allowed_token_ids": [1]}, "allowed_token_ids", "one kind"),
    ({"guided_regex": "(a"}, "guided_regex", "parenthesis"),
    ({"guided_regex": "(?=a)a"}, "guided_regex", "Lookahead"),
    ({"guided_regex": "a\0b"}, "guided_regex", "NUL"),
    ({"guided_regex": "(" * 100_000 + "a" + ")" * 100_000}, "guided_regex", "Nest"),
    ({"guided_regex": "ab?" * 10_000}, "guided_regex", "512 MiB"),
    ({"guided_choice": []}, "guided_choice", "at least one"),
    ({"guided_choice": ["a", 1]}, "guided_choice", "string"),
    ({"guided_choice": ["a" * 2_000_000]}, "guided_choice", "at most 1048576"),
    ({"guided_grammar": "root ::= missing"}, "guided_grammar", "missing"),
    (
        {"guided_grammar": "root ::= root", "chat_template_kwargs": {"opening": "</think>"}},
        "guided_grammar",
        "satisfy",
    ),
    ({"guided_json": {"type": "banana"}}, "guided_json", "banana"),
    ({"guided_json": {"type": "integer", "minimum": 5, "maximum": 1}}, "guided_json", "minimum"),
    ({"guided_json": {"$ref": "#"}}, "guided_json", "Circular"),
    ({"guided_json": member({"$ref": "other.json"})}, "guided_json", "$ref"),
    ({"guided_json": member({"type": "array", "uniqueItems": True})}, "guided_json", "uniqueItems"),
    ({"guided_json": {"anyOf": [{"allOf": [{"type": "integer"}, {"minimum": 3}]}]}}, "guided_json", "allOf"),
    ({"guided_json": DEEP}, "guided_json", "nested"),
    ({"structural_tag": {"format": {"type": "token", "token": 9999}}}, "structural_tag", "vocabulary"),
    ({"tools": tools(member({"type": "banana"})), "tool_choice": "required"}, "tools", "banana"),
]


@pytest.mark.parametrize("fields, param, words", BAD, ids=[f"{param}: {words}" for _, param, words in BAD])
def test_refused_by_name(glm_on_cpu, fields, param, words):
    body = {"messages": [{"role": "user", "content": "go"}], "stream": True, **fields}
    response = glm_on_cpu.post("/v1/chat/completions", body)
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert error["param"] == param and words in error["message"], error


def test_a_property_may_have_a_keyword_for_a_name(glm_on_cpu):
    schema = {"type": "object", "properties": {"not": {"const": {"if": 1}}}, "required": ["not"]}
    reply = glm_on_cpu.complete("a", guided_json=schema, max_tokens=200)
    assert json.loads(reply["choices"][0]["text"]) == {"not": {"if": 1}}


def test_a_tool_that_refers_to_itself_is_callable(glm_on_cpu, sample):
    schema = member({"$ref": "#/$defs/a"}) | {"required": ["a"]}
    schema["$defs"] = {"a": {"anyOf": [{"const": 1}, {"$ref": "#/$defs/a"}, {"$ref": "#/$defs/a"}]}}
    (choice,) = sample(
        glm_on_cpu, n=1, tools=tools(schema), tool_choice="required", parallel_tool_calls=False
    )
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {"a": 1}


def test_refused_grammars_are_not_kept(marked_model):
    def resident_mib():
        return int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) / 256

    def refuse(numbers):
        for number in numbers:
            body = {"prompt": "a", "guided_json": {"type": "banana", "title": str(number) * 200_000}}
            assert "banana" in server.post("/v1/completions", body).text

    # One arena, so that what a thread frees serves the next.
    with Server(marked_model, env={"MALLOC_ARENA_MAX": "1"}) as server:
        refuse(range(100, 130))
        before = resident_mib()
        refuse(range(130, 230))
        assert resident_mib() - before < 30


def test_compiling_holds_up_no_other_request(marked_model):
    """More slow grammars than there are workers of any kind. Many other requests pass them."""

    def compile_slowly(number):
        choices = [f"{number} item {i}" for i in range(6000)]
        assert server.complete("a", guided_choice=choices)["choices"][0]["text"] in choices

    with Server(marked_model) as server, ThreadPoolExecutor(9) as pool:
        slow = [pool.submit(compile_slowly, number) for number in range(9)]
        passed = 0
        while not any(future.done() for future in slow):
            server.complete("a", max_tokens=2)
            passed += 1
        for future in slow:
            future.result()
    assert passed > 20


def threads_of(server):
    return len(list(Path(f"/proc/{server.process.pid}/task").iterdir()))


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    """Compiles for a second. It has one token so long that an ambiguous grammar would need hours for it."""
    folder = Checkpoint(families.llama(vocab_size=300)).write(tmp_path_factory.mktemp("long"))
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    long = {"id": TOKEN_COUNT, "content": "a" * 20_000, "special": False}
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | long)
    path.write_text(json.dumps(tokenizer))
    with Server(folder, "--structured-outputs-config.compile_seconds", 1) as server:
        server.threads_at_rest = threads_of(server)
        yield server
    assert server.process.returncode == 0, server.log


def ask_and_see_all_work_end(server, **fields):
    reply = server.post("/v1/completions", {"prompt": "a", **fields})
    until(lambda: threads_of(server) == server.threads_at_rest)
    assert server.complete("a", guided_choice=["bc"])["choices"][0]["text"] == "bc"
    return reply


def ambiguous(letter):
    return {"guided_grammar": f"root ::= root root | [a{letter}]"}


# The first is slow on the compiler's pool. The second compares 10^10 pairs, in loops that allocate nothing.
ENDLESS = [ambiguous("b"), {"guided_json": {"oneOf": [{"enum": [0] * 100_000}, {"enum": [1] * 100_000}]}}]


@pytest.mark.parametrize("fields", ENDLESS, ids=["masks", "schema"])
def test_compiling_has_a_time_limit(impatient, fields):
    reply = ask_and_see_all_work_end(impatient, **fields)
    assert reply.status_code == 400 and "more than 1 s of processor time" in reply.text


def test_a_mask_that_is_given_up_stops(impatient):
    reply = ask_and_see_all_work_end(impatient, guided_regex="b(([a-z]{1,200}){1,200}){1,200}")
    assert reply.status_code == 500 and "too slow" in reply.text


def test_others_pass_sequences_that_wait_for_a_slow_first_mask(impatient):
    body = {
        "prompt": "a",
        "guided_regex": "(([a-z]{1,10}){1,10}){1,10}",
        "n": 4,
        "max_tokens": 1,
        "stream": True,
    }
    with impatient.post("/v1/completions", body, stream=True) as slow:
        for _ in range(3):
            impatient.complete("a", max_tokens=2)
        assert impatient.get("/load").json()["server_load"] == 1
        assert slow.text.count('"finish_reason":"length"') == 4


def test_nobody_waits_for_a_whole_queue_of_slow_grammars(impatient):
    """Sixteen threads cannot spend 52 seconds within the one for which a request may wait."""

    def ask(letter):
        return impatient.post("/v1/completions", {"prompt": "a", **ambiguous("0" + letter)})

    with ThreadPoolExecutor(52) as pool:
        replies = list(pool.map(ask, string.ascii_letters))
    assert {reply.status_code for reply in replies} == {400, 503}
    assert any("busy compiling" in reply.text for reply in replies)


def test_a_model_without_a_tokenizer_takes_no_constraint(marked_model):
    with Server(marked_model, "--skip-tokenizer-init") as server:
        response = server.post("/v1/completions", {"prompt": [1], "guided_choice": ["a"]})
    assert response.status_code == 400 and "tokenizer" in response.text


@pytest.mark.parametrize("key, value", [("enable_in_reasoning", "perhaps"), ("compile_seconds", 0)])
def test_a_bad_setting_stops_start_up(marked_model, key, value):
    assert key in refused_start(marked_model, f"--structured-outputs-config.{key}", value)
