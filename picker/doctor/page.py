"""The status page. Escaping is always on, since pods choose the names of their models."""

import jinja2

from picker.doctor.columns import STATUS_COLUMNS, rows
from picker.doctor.findings import grouped
from picker.doctor.monitor import Status

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."), autoescape=True, undefined=jinja2.StrictUndefined
)


def render_status(status: Status) -> str:
    return _TEMPLATES.get_template("status.html").render(
        status=status,
        problems=grouped(status.findings),
        advice=grouped(status.advice),
        columns=STATUS_COLUMNS,
        rows=rows(status.pods, status.findings, STATUS_COLUMNS),
    )
