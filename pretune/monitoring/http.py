"""A small HTTP server for probes and metrics."""

import re
import reprlib
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

from pretune.schema.errors import BadInput, PretuneError


class Page(NamedTuple):
    status: int
    body: str
    content_type: str = "text/plain; charset=utf-8"


def parse_address(text: str) -> tuple[str, int]:
    """A port alone is on the loopback interface."""
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]:|([\w.-]{1,63}):)?([0-9]{1,5})", text.strip(), re.ASCII)
    if not match or not 0 < int(match[3]) < 65536:
        raise BadInput(f"--listen: expected PORT or HOST:PORT, such as 0.0.0.0:9464; got {reprlib.repr(text)}")
    return match[1] or match[2] or "127.0.0.1", int(match[3])


@contextmanager
def serving(address: tuple[str, int], answer: Callable[[str], Page]) -> Iterator[None]:
    """Answer GET requests by their paths, on other threads, until the block ends."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            page = answer(urlsplit(self.path).path)
            body = page.body.encode()
            with suppress(ConnectionError):
                self.send_response(page.status)
                self.send_header("Content-Type", page.content_type)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *arguments: object) -> None:
            """Requests are not logged, since probes come every few seconds."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET

    try:
        server = Server(address, Handler)
    except OSError as error:
        raise PretuneError(f"cannot listen on {address[0]}:{address[1]}: {error.strerror}") from error
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
