"""The HTTP client for our own calls to pods."""

import ssl

import aiohttp

from picker.errors import InputError
from picker.server.settings import Settings


def pod_session(settings: Settings) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=_tls_context(settings)),
        cookie_jar=aiohttp.DummyCookieJar(),
        middlewares=(_over_tls,) if settings.pods_use_tls else (),
    )


def _tls_context(settings: Settings) -> ssl.SSLContext | bool:
    if settings.pod_ca_file is None:
        return False
    try:
        context = ssl.create_default_context(cafile=settings.pod_ca_file)
    except OSError:
        raise InputError(f"--pod-ca-file: {settings.pod_ca_file} is no PEM certificate") from None
    # A pod's address is not known when its certificate is made, so the CA alone vouches for it.
    context.check_hostname = False
    return context


async def _over_tls(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    request.url = request.url.with_scheme("https").with_port(request.url.port)
    return await send(request)
