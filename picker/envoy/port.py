"""Passing the clients' port from one Envoy to the next, with no connection refused or reset.

Envoy cannot be given a socket, and its own hot restart ends the oldest of three processes, streams
and all. So for a moment two Envoys listen on the port, with one socket each. Linux would share the
clients between them, and reset those that wait on the old socket when it closes. A one-line BPF
program has it give every new connection to the second socket instead, whenever there is one.

In a sandbox without socket filters, a connection can still be reset as the old port closes.
"""

import contextlib
import ctypes
import socket
import struct
import sys

from picker.envoy.shapes import Config

_SO_ATTACH_FILTER = 26
_SO_ATTACH_REUSEPORT_CBPF = 51
_BPF_RETURN_CONSTANT = 0x06

# Not Envoy's `enable_reuse_port`, which would open a socket for each of its threads.
_REUSE = {"level": socket.SOL_SOCKET, "name": socket.SO_REUSEPORT, "int_value": 1}
SHARED_PORT: Config = {"socket_options": [_REUSE]} if sys.platform == "linux" else {}


def prefer_newest_listener(host: str, port: int) -> None:
    """Sets the rule on a port that Envoy listens on. It stays until the last listener closes."""
    if not SHARED_PORT:
        return
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Only a listener can set it, so we are one for an instant. A sandbox's kernel may lack BPF.
    with contextlib.suppress(OSError), socket.socket(family) as visitor:
        # It drops every packet, so a client that meets it sends its first one again.
        _attach_constant(visitor, _SO_ATTACH_FILTER, 0)
        visitor.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        visitor.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if family == socket.AF_INET6:
            visitor.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, host != "::")
        visitor.bind((host, port))
        visitor.listen()
        _attach_constant(visitor, _SO_ATTACH_REUSEPORT_CBPF, 1)  # Sockets are counted from 0.


def _attach_constant(target: socket.socket, option: int, result: int) -> None:
    """Attaches a classic BPF program that always returns this result."""
    code = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN_CONSTANT, 0, 0, result))
    target.setsockopt(socket.SOL_SOCKET, option, struct.pack("HP", 1, ctypes.addressof(code)))
