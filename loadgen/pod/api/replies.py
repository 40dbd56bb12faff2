"""What every route's answer has in common."""

import msgspec
from aiohttp import web

EXTRA_HEADERS = web.RequestKey("extra_headers", dict[str, str])  # for the request's answer


def json_reply(body: object, status: int = 200) -> web.Response:
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, content_type="application/json")
