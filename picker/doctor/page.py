"""The status page. Escaping is always on, since pods choose the names of their models."""

import functools
from importlib import resources

import jinja2

from picker.doctor.columns import STATUS_COLUMNS, rows
from picker.doctor.findings import grouped
from picker.doctor.monitor import Status


def render_status(status: Status) -> str:
    return _template().render(
        status=status,
        problems=grouped(status.findings),
        advice=grouped(status.advice),
        columns=STATUS_COLUMNS,
        rows=rows(status.pods, status.findings, STATUS_COLUMNS),
    )


@functools.cache
def _template() -> jinja2.Template:
    source = (resources.files(__package__) / "status.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(source)
