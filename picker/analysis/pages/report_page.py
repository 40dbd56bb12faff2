"""The report as one HTML file that runs no script and fetches nothing."""

import base64
import hashlib

from markupsafe import Markup

from picker.analysis.pages.rendering import render, static_text
from picker.analysis.report import Report


def render_report(report: Report, *, simulated_pods: bool = False) -> str:
    """The report's page. A log cannot show that its pods were simulated, so the caller says."""
    style = static_text("page.css")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    values = {"report": report, "simulated_pods": simulated_pods}
    return render("mailed.html", style=Markup(style), style_hash=digest, **values)
