"""Opens our ports, and names the flag when one is taken."""

import socket

from picker.discovery import join_endpoint
from picker.errors import InputError
from picker.server.settings import Settings


def check_ports(settings: Settings) -> None:
    """gRPC and Envoy each report a taken port in many lines, and name no flag."""
    for flag, (host, port) in settings.listeners.items():
        bound_socket(flag, host, port).close()


def bound_socket(flag: str, host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise InputError(f"{flag}: cannot listen on {join_endpoint(host, port)}: {cause}") from None
