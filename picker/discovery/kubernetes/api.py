"""Credentials for the API server, and plain GET requests to it."""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode

import aiohttp
import msgspec
import yaml

from picker.errors import InputError

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_MAX_STATUS_BYTES = 1 << 16
_PLUGIN_TIMEOUT_S = 60.0


class Status(msgspec.Struct, frozen=True):
    code: int = 0
    message: str = ""


class Refused(Exception):
    def __init__(self, status: Status) -> None:
        super().__init__(f"the API server answered {status.code}: {status.message[:300]}")
        self.code = status.code


class Connection:
    """A client for the API server.

    It reads the credentials as it opens, so a new one takes up rotated tokens and certificates.
    """

    def __init__(self, client: Any, namespace: str | None) -> None:
        self._client = client
        self.namespace = namespace

    @classmethod
    async def open(cls, kubeconfig: Path | None) -> Self:
        # The import takes about a second, which a static pool should not pay.
        from kubernetes.aio import client, config

        configuration = client.Configuration()
        files = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
        _check_source(files)
        try:
            if files:
                async with asyncio.timeout(_PLUGIN_TIMEOUT_S):
                    loader = await config.load_kube_config(  # type: ignore[no-untyped-call]
                        files, client_configuration=configuration, persist_config=False
                    )
                namespace = loader.current_context["context"].get("namespace")
                if not re.match("https?://", getattr(loader, "host", "")):
                    raise InputError("its cluster needs a server, such as https://host:6443")
            else:
                config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
                namespace = _OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else None
            return cls(client.ApiClient(configuration), namespace)
        except Exception as error:  # The loader lets through whatever a malformed file causes.
            source = f"the kubeconfig {files}" if files else "the pod's service account"
            raise InputError(f"cannot use {source}: {_without_contents(error)}") from None

    async def aclose(self) -> None:
        await self._client.close()

    @contextlib.asynccontextmanager
    async def get(
        self, path: str, query: Mapping[str, str | int], timeout_s: float
    ) -> AsyncIterator[aiohttp.StreamReader]:
        configuration = self._client.configuration
        headers = {"Accept": "application/json", "User-Agent": "picker"}
        if authorization := await configuration.get_api_key_with_prefix("BearerToken"):
            headers["Authorization"] = authorization.strip()
        answer = await self._client.call_api(
            "GET",
            f"{configuration.host}{path}?{urlencode(query)}",
            header_params=headers,
            _request_timeout=aiohttp.ClientTimeout(total=timeout_s),
        )
        async with answer.response as response:
            if response.status != 200:
                message = response.reason or ""
                with contextlib.suppress(msgspec.DecodeError):
                    body = await response.content.read(_MAX_STATUS_BYTES)
                    message = msgspec.json.decode(body, type=Status).message
                raise Refused(Status(response.status, message))
            yield response.content


async def default_namespace(kubeconfig: Path | None) -> str | None:
    """The namespace that the credentials name. Raises `InputError` if they cannot be used."""
    async with contextlib.aclosing(await Connection.open(kubeconfig)) as connection:
        return connection.namespace


def _check_source(files: str) -> None:
    if not files and "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise InputError("not running in a pod: pass --kubeconfig FILE, such as ~/.kube/config")
    if files and not any(os.path.isfile(os.path.expanduser(f)) for f in files.split(os.pathsep)):
        raise InputError(f"the kubeconfig {files} is not a file")


def _without_contents(error: Exception) -> str:
    """The parser's and the loader's messages quote the file, tokens included."""
    if isinstance(error, yaml.YAMLError | UnicodeError):
        return "it is not YAML"
    if isinstance(error, TimeoutError):
        return "its credential plugin gave no answer"
    if isinstance(error, OSError):
        return f"{error.filename or 'a certificate'}: {error.strerror}"
    if isinstance(error, InputError) or type(error).__name__ == "ConfigException":
        return re.split(r" in |[{\n]", str(error))[0]
    return "it is not laid out as a kubeconfig"
