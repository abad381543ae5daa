"""A request's wishes about thinking reach the variables and values that its template knows."""

import pytest

HELLO = [{"role": "user", "content": "Hello"}]
OFF = [
    {"reasoning_effort": "none"},
    {"thinking": {"type": "disabled"}},
    {"thinking": False},
    {"enable_thinking": False},
    {"enable_thinking": False, "reasoning_effort": "high"},
    {"reasoning": {"enabled": False}},
    {"reasoning": {"effort": "none"}},
]
FOLLOW_UP = [*HELLO, {"role": "assistant", "content": "Hi", "reasoning": "earlier-thought"}, *HELLO]


@pytest.mark.parametrize("variable", ["enable_thinking", "reasoning", "thinking"])
def test_each_spelling_reaches_each_variable(prompter, variable):
    template = "{{ " + variable + " | default('unset') }}"
    assert prompter.text(template, HELLO) == "unset"
    assert {prompter.text(template, HELLO, **fields) for fields in OFF} == {"False"}
    assert prompter.text(template, HELLO, thinking={"type": "enabled"}) == "True"
    assert prompter.text(template, HELLO, **OFF[0], chat_template_kwargs={variable: "own"}) == "own"


def test_a_name_that_is_no_switch_is_left_alone(prompter):
    template = (
        "{% for m in messages[1:] %}{% if m.name %}{% set thinking = m.name %}{% endif %}"
        "{{ thinking }}{% endfor %}."
    )
    assert prompter.text(template, FOLLOW_UP, reasoning_effort="high") == "."


@pytest.mark.parametrize(
    ("family", "kwargs"),
    [
        ("command-a-reasoning", {"reasoning": False}),
        ("North", {"reasoning": False}),
        ("GLM-4.7", {"enable_thinking": False}),
        ("Qwen3.8", {"enable_thinking": False}),
        ("GLM-5.3", {"reasoning_effort": "low"}),
    ],
)
def test_published_templates_stop_thinking(prompter, read_published, family, kwargs):
    template = read_published(family)
    wanted = prompter.text(template, HELLO, chat_template_kwargs=kwargs)
    assert wanted != prompter.text(template, HELLO)
    assert {prompter.text(template, HELLO, **fields) for fields in OFF} == {wanted}


LEVELS = ["minimal", "low", "medium", "high", "xhigh", "max"]
REFUSES = "{{ reasoning_effort if reasoning_effort in NAMED else raise_exception('unknown') }}"
DEFAULTS = "{{ reasoning_effort if reasoning_effort in NAMED else 'other' }}"


@pytest.mark.parametrize(
    ("template", "named", "wanted"),
    [
        (REFUSES, ["low", "medium", "xhigh"], "low low medium xhigh xhigh xhigh"),
        (REFUSES, ["high", "max"], "high high high high max max"),
        (DEFAULTS, ["low", "high"], "low low high high high high"),
        (DEFAULTS, ["low"], "low low other other other other"),
        ("{{ reasoning_effort | default(NAMED) }}", ["medium"], " ".join(LEVELS)),
    ],
)
def test_an_effort_becomes_the_nearest_that_is_known(prompter, template, named, wanted):
    template = template.replace("NAMED", str(named))
    assert [prompter.text(template, HELLO, reasoning_effort=level) for level in LEVELS] == wanted.split()


@pytest.mark.parametrize(
    ("family", "wanted"),
    [("Qwen3.8", "low low medium xhigh xhigh xhigh"), ("GLM-5.3", "low low high high max max")],
)
def test_published_efforts(prompter, read_published, family, wanted):
    template = read_published(family)
    for level, known in zip(LEVELS, wanted.split(), strict=True):
        assert prompter.text(template, HELLO, reasoning_effort=level) == prompter.text(
            template, HELLO, chat_template_kwargs={"reasoning_effort": known}
        )


@pytest.mark.parametrize("family", ["GLM-4.7", "GLM-5.3", "Qwen3.6", "Qwen3.8"])
def test_earlier_reasoning_is_kept_or_dropped_as_asked(prompter, read_published, family):
    for keeps in (True, False):
        prompt = prompter.text(read_published(family), FOLLOW_UP, thinking={"clear_thinking": not keeps})
        assert ("earlier-thought" in prompt) == keeps
