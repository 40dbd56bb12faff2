"""Jinja as transformers sets it up for chat templates, with limits on time and output."""

import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from itertools import islice
from time import thread_time
from typing import Any, Final, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_RENDERED_CHARS: Final = 16 << 20

_STEPS_PER_CLOCK_READ: Final = 16
_JSON_TOKENS_PER_STEP: Final = 16
# No template can spell this name.
_BUDGET: Final = "time budget"
_DICT_ATTRIBUTES: Final = frozenset(dir(dict))


class RenderError(Exception):
    """The template cannot render this prompt. It has no message: the cause may quote the prompt."""


class RenderLimitError(RenderError):
    """The template took too long over this prompt, or wrote too much."""


class _Budget:
    __slots__ = ("_deadline_s", "_seconds", "_steps")

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._steps = 0
        self._deadline_s: float | None = None

    def spend(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_PER_CLOCK_READ:
            return
        # CPU time: a busy machine must not change how a prompt is read.
        now_s = thread_time()
        if self._deadline_s is None:
            self._deadline_s = now_s + self._seconds
        elif now_s > self._deadline_s:
            raise RenderLimitError


class _GenerationTag(Extension):
    """The `{% generation %}` tag, which marks text for training and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Most look-ups are like `message.role`, for which Jinja raises and catches an error.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


@jinja2.pass_context
def _to_json(
    context: Context,
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None:
        return encoder.encode(value)
    # Indenting costs time and output for each level above each value, so a small body can be huge.
    budget, tokens = context.parent[_BUDGET], encoder.iterencode(value)

    def piece() -> str:
        budget.spend()
        return "".join(islice(tokens, _JSON_TOKENS_PER_STEP))

    return _joined(iter(piece, ""))


def _joined(pieces: Iterable[str]) -> str:
    kept, chars = [], 0
    for piece in pieces:
        kept.append(piece)
        chars += len(piece)
        if chars > MAX_RENDERED_CHARS:
            raise RenderLimitError
    return "".join(kept)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@jinja2.pass_context
def _spend(context: Context, _value: None) -> None:
    context.parent[_BUDGET].spend()


_ENVIRONMENT = _Environment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.filters[_BUDGET] = _spend
_ENVIRONMENT.globals["raise_exception"] = _refuse
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


def parse(source: str) -> nodes.Template:
    """Raises `jinja2.TemplateSyntaxError`. Unlike compiling, this evaluates nothing."""
    return _ENVIRONMENT.parse(source)


class LimitedTemplate:
    def __init__(self, source: str) -> None:
        tree = parse(source)
        # Only loops and macros repeat, so each pass through one is charged.
        repeated: list[nodes.For | nodes.Macro] = [*tree.find_all(nodes.For)]
        repeated += tree.find_all(nodes.Macro)
        for node in repeated:
            charge = nodes.Filter(nodes.Const(None), _BUDGET, [], [], None, None)
            node.body.insert(0, nodes.ExprStmt(charge).set_lineno(node.lineno))
        tree.set_environment(_ENVIRONMENT)
        self._template = _ENVIRONMENT.from_string(tree)
        # Every render copies these, which is slow for the chain of maps that Jinja keeps.
        self._template.globals = dict(self._template.globals)

    def render(self, variables: Mapping[str, Any], max_s: float) -> str:
        """Raises `RenderLimitError`, or whatever the template raises."""
        context = self._template.new_context({**variables, _BUDGET: _Budget(max_s)})
        # Not `generate`, which rewrites the traceback of every error that we then drop.
        return _joined(self._template.root_render_func(context))
