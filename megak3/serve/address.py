"""Where a server may listen."""

import ipaddress
import os
import socket
from urllib.parse import urlsplit

from megak3.errors import ConfigError

BACKLOG = 4096


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """Port 0 takes any that is free."""
    if not 0 <= port < 65536:
        raise ConfigError(f"--port {port} must be from 0 to 65535")
    if key is not None and not (key.isascii() and key.isprintable() and key.strip()):
        raise ConfigError("--api-key must be printable ASCII, and not empty")
    if not key and not _is_loopback(host):
        raise ConfigError(
            f"--host {host} would let other machines use the model; give --api-key, or set MEGAK3_API_KEY"
        )
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "no such host"
        raise ConfigError(
            f"cannot listen on {host}:{port}: {reason}; give another --port or --host"
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_local_origin(origin: str | None) -> bool:
    """A browser lets any page post to loopback, and names the page's site in this header."""
    try:
        return origin is None or _is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
