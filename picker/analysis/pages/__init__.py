"""The HTML report, and the calculator pages of `picker ui`.

Python does every sum; the browser only shows it.
"""

from picker.analysis.pages.live_report import LiveReport
from picker.analysis.pages.report_page import render_report
from picker.analysis.pages.server import build_app
