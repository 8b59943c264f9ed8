import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest


class Recorder(BaseHTTPRequestHandler):
    """Keeps each request, and refuses it unless the server was given a stream to send."""

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(self)
        self.send_response(200 if self.server.stream else 400)
        self.end_headers()
        for chunk in self.server.stream:
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


@pytest.fixture
def recorder():
    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.stream = [], []
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()
