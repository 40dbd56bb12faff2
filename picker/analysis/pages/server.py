"""The web application behind `picker ui`. It is read-only, and meant for loopback alone."""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import parse_qsl, urlencode

from aiohttp import web
from aiohttp.typedefs import Handler

from picker.analysis.calculators import dump_assumptions
from picker.analysis.pages.calculator_pages import affinity_page, budget_page
from picker.analysis.pages.live_report import LiveReport
from picker.analysis.pages.rendering import render, static_text
from picker.analysis.pages.report_page import render_report
from picker.analysis.pages.savings_page import chosen_options, example_without_a_price, savings_page
from picker.analysis.report import Options, Report, conclude

_Page = Callable[[Mapping[str, str], Options, Report | None], dict[str, Any]]

_TABS: dict[str, tuple[str, _Page]] = {
    "/": ("savings", savings_page),
    "/affinity": ("affinity", affinity_page),
    "/budget": ("budget", budget_page),
}
_MAX_COOKIE_BYTES = 2000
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


def build_app(options: Options, log: LiveReport | None) -> web.Application:
    pages = _Pages(options, log)

    async def static(request: web.Request) -> web.Response:
        name = request.path.removeprefix("/")
        return web.Response(text=static_text(name), content_type=_STATIC[name])

    async def stop_following(_: web.Application) -> None:
        if log:
            await asyncio.to_thread(log.close)

    app = web.Application(middlewares=[_loopback_only])
    app.add_routes(web.get(path, pages.calculator) for path in _TABS)
    app.add_routes(web.get(f"/{name}", static) for name in _STATIC)
    app.router.add_get("/report", pages.report)
    app.on_response_prepare.append(_add_headers)
    app.on_cleanup.append(stop_following)
    return app


class _Pages:
    """With a log, what is typed on the Savings page reaches the others in a cookie."""

    def __init__(self, options: Options, log: LiveReport | None) -> None:
        self._options = options
        self._log = log
        # A price that was typed for an earlier run may have been for another fleet.
        self._run = secrets.token_hex(4)

    async def calculator(self, request: web.Request) -> web.Response:
        tab, page = _TABS[request.path]
        typed, remembered = dict(request.query), self._remembered(request)
        if tab == "savings":
            start = remembered if self._log else example_without_a_price(self._options)
            typed = remembered = typed or start
        chosen, report = self._current(remembered)
        values = page(typed, self._options if tab == "savings" else chosen, report)
        form = values["form"]
        if request.query.get("download"):
            saved = dump_assumptions(form.applied_to(chosen.assumptions))
            return _download(saved, "assumptions.yaml", "application/yaml")
        response = self._html(tab, report=report, **values)
        # An open page asks again every few seconds, which must not undo a choice in another tab.
        if self._log and tab == "savings" and "X-Following" not in request.headers:
            kept = {name: typed[name] for name in form.fields if typed.get(name)}
            if len(value := f"{self._run}&{urlencode(kept)}") <= _MAX_COOKIE_BYTES:
                response.set_cookie(_cookie_name(request), value, httponly=True, samesite="Strict")
        return response

    async def report(self, request: web.Request) -> web.Response:
        _, report = self._current(self._remembered(request))
        if report and request.query.get("download"):
            return _download(render_report(report), "routing-report.html", "text/html")
        return self._html("report", report=report)

    def _remembered(self, request: web.Request) -> dict[str, str]:
        run, _, query = request.cookies.get(_cookie_name(request), "").partition("&")
        return dict(parse_qsl(query)) if run == self._run else {}

    def _current(self, savings_form: Mapping[str, str]) -> tuple[Options, Report | None]:
        """The options with these choices, and the latest report under them."""
        if self._log is None:
            return self._options, None
        self._log.refresh()
        report = self._log.report
        chosen = chosen_options(savings_form, self._options)
        return chosen, conclude(report, chosen) if report else None

    def _html(self, tab: str, **values: Any) -> web.Response:
        page = render(f"{tab}.html", tab=tab, live=self._log, **values)
        return web.Response(text=page, content_type="text/html")


def _cookie_name(request: web.Request) -> str:
    """A browser shares cookies between a host's ports, and each port is another `picker ui`."""
    port = request.host.rpartition(":")[2]
    return f"picker-ui-{port if port.isascii() and port.isdecimal() else 80}"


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


def _download(text: str, name: str, content_type: str) -> web.Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return web.Response(text=text, content_type=content_type, headers=headers)
