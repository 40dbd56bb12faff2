"""The status page. Escaping is always on, since pods choose the names of their models."""

import jinja2

from picker.doctor.columns import STATUS_COLUMNS, rows
from picker.doctor.findings import grouped
from picker.doctor.monitor import Status

REFRESH_S = 5

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."), autoescape=True, undefined=jinja2.StrictUndefined
)


def render_status(status: Status, *, paused: bool = False) -> str:
    """It reloads with no script, so a picker that has gone leaves no stale page behind."""
    return _TEMPLATES.get_template("status.html").render(
        status=status,
        refresh_s=None if paused else REFRESH_S,
        problems=grouped(status.findings),
        advice=grouped(status.advice),
        columns=STATUS_COLUMNS,
        rows=rows(status.pods, status.findings, STATUS_COLUMNS),
    )
