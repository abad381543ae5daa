"""What a client sends reaches the prompt, or the request is refused by name."""

import itertools

import pytest

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"function": {"name": "clock", "description": "Tells-the-time", "parameters": {"properties": {}}}}]
# It knows only the two roles, and no calls or tools.
BARE = (
    "{% for m in messages %}{% if m.role in ['user', 'assistant'] %}"
    "<{{ m.role }}>{{ m.content }}{% endif %}{% endfor %}"
)
PRINTS_ALL = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ m.tool_calls or '' }}{% endfor %}"


def calls(*ids):
    made = [{"id": id, "function": {"name": "clock", "arguments": f'{{"n": "call-{id}"}}'}} for id in ids]
    return {"role": "assistant", "tool_calls": made}


def result(id, text=None, **more):
    return {"role": "tool", "tool_call_id": id, "content": text or f"result-{id}", **more}


def shown_or_named(prompter, template, words, field, messages, **fields):
    response = prompter.post(template, messages, **fields)
    if response.status_code == 400:
        assert response.json()["error"]["message"].startswith((field, "messages: the chat template failed"))
    else:
        assert words in prompter.text(template, messages, **fields)


def check_everything_shows(prompter, template):
    history = [{"role": "system", "content": "Be-brief"}, *HELLO, calls("a", "b"), result("a"), result("b")]
    prompt = prompter.text(template, history, tools=TOOLS)
    assert all(words in prompt for words in ["Be-brief", "Tells-the-time", "call-b", "result-a", "result-b"])
    for more in [{}, {"reasoning": "Hmm"}]:
        history = [*HELLO, calls("a") | {"content": "I-will-look", **more}, result("a")]
        assert prompter.text(template, history, tools=TOOLS).count("I-will-look") == 1
    documents = [{"text": "Tides"}]
    shown_or_named(prompter, template, "Tides", "documents", HELLO, documents=documents)
    shown_or_named(prompter, template, "Tells-the-time", "documents", HELLO, documents=documents, tools=TOOLS)
    shown_or_named(
        prompter, template, "Later", "messages", [*HELLO, {"role": "narrator", "content": "Later"}]
    )


def test_a_template_with_no_place_for_it(prompter):
    check_everything_shows(prompter, BARE)
    assert prompter.text(BARE, HELLO, tools=TOOLS, tool_choice="none") == "<user>Hello"
    assert prompter.text(BARE, [*HELLO, calls("a"), result("a")]) == (
        '<user>Hello<assistant><tool_call>\n{"name": "clock", "arguments": {"n": "call-a"}}\n</tool_call>'
        "<user>result-a"
    )


def test_a_template_that_shows_calls_or_text(prompter):
    either = PRINTS_ALL.replace("{{ m.content }}{{ m.tool_calls or '' }}", "{{ m.tool_calls or m.content }}")
    check_everything_shows(prompter, either)


def test_published_templates(prompter, published):
    check_everything_shows(prompter, published)


@pytest.mark.parametrize("ids", [["a", "b"], [None, None]], ids=["reused", "absent"])
def test_results_need_no_ids_of_their_own(prompter, read_published, ids):
    """Cohere's templates leave out a result whose id they have seen."""

    def history(first, second):
        turns = [(first, ["one", "two"]), (second, ["three", "four"])]
        steps = [[calls("x", "x"), *map(result, ids, texts)] for ids, texts in turns]
        for step, (ids, _) in zip(steps, turns, strict=True):
            for call, id in zip(step[0]["tool_calls"], ids, strict=True):
                call["id"] = id
        return [*HELLO, *steps[0], *steps[1]]

    template = read_published("command-a-reasoning")
    assert prompter.text(template, history(ids, ids)) == prompter.text(template, history("ab", "cd"))


def test_roles_in_other_spellings(prompter):
    older = [
        {"role": "SYSTEM", "content": "s"},
        {"role": "User", "content": "u"},
        {"role": "Assistant", "function_call": {"name": "clock", "arguments": "{}"}, "refusal": "no"},
        {"role": "function", "name": "clock", "content": "r"},
        {"role": "critic", "content": "c"},
    ]
    call = {"type": "function", "function": {"name": "clock", "arguments": {}}}
    assert prompter.text(PRINTS_ALL, older) == f"<system>s<user>u<assistant>no{[call]}<tool>r<critic>c"


def test_what_a_result_holds_besides_text(prompter):
    image = {"type": "image_url", "image_url": {"url": "data:"}}
    assert prompter.text(PRINTS_ALL, [result("a", ["see", image], is_error=True)]) == (
        "<tool>Error: see\n[image omitted: this model reads only text]"
    )


def test_results_follow_their_calls(prompter):
    reminder = {"role": "system", "content": "r"}
    wanted = prompter.text(PRINTS_ALL, [calls(*"abc"), result("a"), reminder, result("b"), result("c")] * 2)
    for first, second, third in itertools.permutations(map(result, "abc")):
        assert prompter.text(PRINTS_ALL, [calls(*"abc"), first, reminder, second, third] * 2) == wanted


@pytest.mark.parametrize(
    ("called", "returned"),
    [("ab", "b"), ("abc", "ba"), ("ab", "bx"), ("ab", "bab"), ("aab", "baa"), ("ab", ["b", None])],
)
def test_results_stay_unless_their_ids_match_one_to_one(prompter, called, returned):
    results = [result(id, str(i)) for i, id in enumerate(returned)]
    prompt = prompter.text(PRINTS_ALL, [calls(*called), *results])
    assert prompt.endswith("".join(f"<tool>{i}" for i in range(len(results))))
