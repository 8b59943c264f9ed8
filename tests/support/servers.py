"""Servers on real loopback sockets: in-process transports buffer replies and hide disconnects."""

import json
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from gateway.http.listener import Listener
from gateway.http.server import Server as HttpServer
from gateway.registry import Registry
from schemas.config import ServerOptions

COMMAND = str(Path(sys.executable).with_name("logitgate"))


@dataclass
class Server:
    url: str
    http: httpx2.Client
    banner: str = ""
    process: subprocess.Popen | None = None
    runner: HttpServer | None = None
    registry: Registry | None = None

    def post(self, route, **body):
        return self.http.post(f"/v1/{route}", json=body)

    def leaving(self, route, **body):
        """Sends a request on a socket that the caller closes."""
        data = json.dumps(body).encode()
        connection = socket.create_connection(("127.0.0.1", urlsplit(self.url).port))
        head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}"
        connection.sendall(f"{head}\r\n\r\n".encode() + data)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (s for one in families for s in one.samples if s.name == f"logitgate_{name}")
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def ok(self, route, **body):
        response = self.post(route, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def chat(self, text="Hello", **fields):
        return self.ok("chat/completions", **{"messages": user(text), **fields})

    def say(self, text="Hello", **fields):
        return self.chat(text, **fields)["choices"][0]["message"]["content"]

    def events(self, route="chat/completions", **body):
        response = self.post(route, stream=True, **body)
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]


def user(text):
    return [{"role": "user", "content": text}]


def contents(events):
    return [c["delta"].get("content", "") for event in events for c in event.get("choices", ())]


@contextmanager
def launched(*arguments, stderr=None, program=COMMAND):
    """`logitgate serve`, as a user starts it."""
    command = [program, "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            banner = "".join(process.stdout.readline() for _ in range(3))
            assert banner, "the server ended before it was ready"
            url = re.search(r"http://\S+", banner)[0]
            with httpx2.Client(base_url=url, timeout=120) as http:
                yield Server(url, http, banner, process)
        finally:
            process.kill()


@contextmanager
def serving(models, deciders=None, **options):
    """The app in a thread of this process, so that a test can reach its backends."""
    registry = models if isinstance(models, Registry) else Registry(models, deciders or {})
    server = HttpServer(registry, ServerOptions(**options))
    with Listener("127.0.0.1", 0) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener.socket],))
        thread.start()
        try:
            with httpx2.Client(base_url=listener.url, timeout=60) as http:
                yield Server(listener.url, http, runner=server, registry=registry)
        finally:
            server.should_exit = True
            thread.join()
