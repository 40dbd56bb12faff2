"""The web application behind `picker ui`. It is read-only, and meant for loopback alone."""

from collections.abc import Callable, Mapping
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from picker.analysis.calculators import Assumptions, dump_assumptions
from picker.analysis.pages.calculator_pages import affinity_page, budget_page, savings_page
from picker.analysis.pages.rendering import render, static_text
from picker.analysis.pages.report_page import render_report, report_values
from picker.analysis.report import Measured, Report

_Page = Callable[[Mapping[str, str], Assumptions, Measured | None], dict[str, Any]]

_TABS: dict[str, tuple[str, _Page]] = {
    "/": ("savings", savings_page),
    "/affinity": ("affinity", affinity_page),
    "/budget": ("budget", budget_page),
}
_STATIC = {"page.css": "text/css", "live.js": "text/javascript"}
_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def build_app(assumptions: Assumptions, report: Report | None) -> web.Application:
    log = Measured(report) if report else None

    async def calculator(request: web.Request) -> web.Response:
        tab, page = _TABS[request.path]
        values = page(dict(request.query), assumptions, log)
        if request.query.get("download"):
            saved = dump_assumptions(values["form"].assumptions)
            return _download(saved, "assumptions.yaml", "application/yaml")
        return _html(tab, report=report, **values)

    async def report_tab(request: web.Request) -> web.Response:
        if report and request.query.get("download"):
            return _download(render_report(report), "routing-report.html", "text/html")
        values = report_values(report) if report else {"report": None}
        return _html("report", **values)

    async def static(request: web.Request) -> web.Response:
        name = request.path.removeprefix("/")
        return web.Response(text=static_text(name), content_type=_STATIC[name])

    app = web.Application(middlewares=[_loopback_only])
    app.add_routes(web.get(path, calculator) for path in _TABS)
    app.add_routes(web.get(f"/{name}", static) for name in _STATIC)
    app.router.add_get("/report", report_tab)
    app.on_response_prepare.append(_add_headers)
    return app


@web.middleware
async def _loopback_only(request: web.Request, handler: Handler) -> web.StreamResponse:
    # A site that points its own name at loopback must not read the report. Any port will do,
    # since a tunnel changes it.
    host = request.headers.get("Host", "").lower()
    name, _, port = host.rpartition(":")
    if (name if port.isdecimal() else host) not in _LOOPBACK_NAMES:
        raise web.HTTPForbidden(text="picker ui answers only as localhost or 127.0.0.1\n")
    return await handler(request)


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _html(tab: str, **values: Any) -> web.Response:
    return web.Response(text=render(f"{tab}.html", tab=tab, **values), content_type="text/html")


def _download(text: str, name: str, content_type: str) -> web.Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return web.Response(text=text, content_type=content_type, headers=headers)
