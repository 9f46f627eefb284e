"""A webhook on loopback, for the tests of `notify`."""

import json
import os
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

SECRET = "T0KEN-s3cret"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.times.append(time.monotonic())
        server.may_answer.wait(60)
        status, headers = server.answers.pop(0) if server.answers else (200, {})
        self.send_response(status, self.path)  # a server may echo the address
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *args):
        pass


@contextmanager
def webhook():
    """Its `answers` are the next statuses with their headers, and `bodies` what was posted."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.times, server.answers = [], [], []
        server.may_answer = threading.Event()
        server.may_answer.set()
        server.url = f"http://127.0.0.1:{server.server_port}/{SECRET}"
        server.variables = {"OPWATCH_WEBHOOK_URL": server.url, "no_proxy": "127.0.0.1"}
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            with mock.patch.dict(os.environ, server.variables):
                yield server
        finally:
            server.may_answer.set()
            server.shutdown()
            thread.join()


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result
