"""The server's socket."""

import errno
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from schemas.errors import SetupError


class Listener:
    """Bound at once but listening only when told, so clients are refused while models load."""

    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        with self._explaining():
            family, kind, protocol, _, address = socket.getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )[0]
        self.socket = socket.socket(family, kind, protocol)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._address = address

    def __enter__(self) -> Self:
        try:
            with self._explaining():
                self.socket.bind(self._address)
        except SetupError:
            self.socket.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self._address[0]).is_loopback

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def listen(self) -> None:
        with self._explaining():
            self.socket.listen()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            taken = getattr(error, "errno", None) == errno.EADDRINUSE
            reason = "the port is already in use; choose another with --port" if taken else error
            raise SetupError(f"Can't listen on {self._host}:{self._port}: {reason}") from error
