"""The traps that the recorded ids cannot show."""

import json
from datetime import datetime

import pytest

from picker.prompts.request import decode_request
from picker.prompts.tokenizers.sandbox import RenderError, RenderLimitError
from picker.prompts.tokenizers.template import ChatTemplate
from tests.prompts.cases import CHAT, MESSAGES, TOOLS, USER, encode, says

ROLES = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}"


def render(source, path=CHAT, *, for_tools=None, **fields):
    sources = {"default": source} | ({"tool_use": for_tools} if for_tools else {})
    prompt = decode_request("POST", path, None, encode(**{"messages": [USER], **fields})).prompt
    return ChatTemplate(sources, {}).render(prompt)


def test_a_template_can_read_the_clock():
    before = datetime.now().year
    assert before <= int(render("{{ strftime_now('%Y') }}")) <= datetime.now().year


def test_a_model_can_have_another_template_for_tools():
    assert render("plain", for_tools="tools") == "plain"
    assert render("plain", for_tools="tools", tools=TOOLS) == "tools"


@pytest.mark.parametrize(
    ("loop", "wants_parts"),
    [
        ("{% for m in messages %}{% for p in m['content'] %}{% endfor %}{% endfor %}", True),
        (
            "{% set rest = messages[1:] %}{% for m in rest | list %}"
            "{% for p in m.content | selectattr('type') %}{% endfor %}{% endfor %}",
            True,
        ),
        (
            "{% macro show(x) %}{% for p in x %}{% endfor %}{% endmacro %}"
            "{% for m in messages %}{{ show(m.content) }}{% endfor %}",
            True,
        ),
        ("{% set content = [] %}{% for p in content %}{% endfor %}", True),
        ("{% macro show(content) %}{% for p in content %}{% endfor %}{% endmacro %}", False),
        ("{% for m in messages %}{% for c in m.tool_calls %}{% endfor %}{% endfor %}", False),
    ],
)
def test_content_is_a_list_only_for_a_template_that_loops_over_it(loop, wants_parts):
    assert render(loop + "{{ messages[0].content is not string }}") == str(wants_parts)


def test_late_system_messages_move_up_for_a_template_that_rejects_them():
    strict = (
        "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('no') }}{% endfor %}"
    )
    fields = {"system": "S", "messages": [says("user", "a"), says("system", "T")]}
    assert render(ROLES, MESSAGES, **fields) == "system=S;user=a;system=T;"
    assert render(strict + ROLES, MESSAGES, **fields) == "system=ST;user=a;"


def test_disabled_thinking_is_low_effort_for_a_template_without_an_off_switch():
    source = "{{ reasoning_effort if reasoning_effort in ('low', 'high') else 'medium' }}"
    assert render(source, MESSAGES, thinking={"type": "disabled"}) == "low"


@pytest.mark.parametrize(
    "source",
    [
        "{{ raise_exception(messages[0].content) }}",
        "{{ messages.append(1) }}",
        "{{ messages.__class__.__name__ }}",
    ],
)
def test_a_failing_template_raises_an_error_without_the_prompt(source):
    with pytest.raises(RenderError) as raised:
        render(source)
    assert not raised.value.args
    assert raised.value.__suppress_context__


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ 'x' * n }}{% endfor %}",
        "{% macro two(k) %}{% if k %}{{ two(k - 1) }}{{ two(k - 1) }}{% endif %}{% endmacro %}"
        "{{ two(60 if n else 0) }}",
    ],
)
def test_a_request_cannot_make_a_template_run_or_write_without_end(source):
    with pytest.raises(RenderLimitError):
        render(source, messages=[USER] * 20, chat_template_kwargs={"n": 1 << 20})


def test_a_key_named_like_a_method_of_dict_is_still_the_method():
    source = "{{ d.items is callable }} {{ d['items'] }} {{ d.x }} {{ d.y is defined }}"
    guarded = "{% if d %}" + source + "{% endif %}"
    assert render(guarded, chat_template_kwargs={"d": {"items": 1, "x": 2}}) == "True 1 2 False"


INDENTED_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson(indent=4) }}{% endfor %}"


def tool_taking(parameters):
    return {
        "type": "function",
        "function": {"name": "f", "description": "é", "parameters": parameters},
    }


def test_indented_json_is_pythons_own():
    tool = tool_taking({"a": [*range(100), {}, [], "", None], "b": {"c": 1.5}})
    assert render(INDENTED_TOOLS, tools=[tool]) == json.dumps(tool, indent=4, ensure_ascii=False)


def test_a_deep_and_wide_tool_cannot_be_indented_without_end():
    nested = [0] * 200_000
    for _ in range(300):
        nested = [nested]
    with pytest.raises(RenderLimitError):
        render(INDENTED_TOOLS, tools=[tool_taking({"a": nested})])
