"""Serves a run's page, and its new content, to this machine alone."""

from __future__ import annotations

import re
import secrets
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from opwatch.analysis.folder import Folder
from opwatch.analysis.live.follower import Follower
from opwatch.analysis.report import page, verdict
from opwatch.analysis.report.charts import Charts
from opwatch.analysis.state import RunState, state_of
from opwatch.analysis.wording import one_line
from opwatch.errors import OpwatchError

ADDRESS = "127.0.0.1"
# Any port, since a tunnel may have another. Any other name may be a web site's, pointed at us.
_OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class LivePage:
    """The page's content. It is brought up to date only when somebody asks."""

    def __init__(self, path: str) -> None:
        self.name = path
        self._follower = Follower(path, page.UNNEEDED)
        self._lock = threading.Lock()
        self._drawn: tuple[Folder, Charts, RunState] | None = None
        self._content = "", ""

    def current(self) -> tuple[str, str]:
        """A version, and the HTML that has it."""
        with self._lock, self._follower.look() as (folder, grown):
            state = state_of(folder)
            drawn, charts, drawn_state = self._drawn or (None, None, None)
            if charts is None or drawn is not folder:
                charts = Charts(folder)
            if grown or state != drawn_state:
                folder.check(["stats"])
                found = verdict.reach(folder)
                if grown:
                    charts.update(found)
                self._content = (
                    secrets.token_hex(8),
                    page.body(folder, found, charts, compression=0),
                )
                self._drawn = folder, charts, state
            return self._content

    def close(self) -> None:
        with self._lock:
            self._follower.close()


class Server(ThreadingHTTPServer):
    def __init__(self, live: LivePage, port: int) -> None:
        self.live = live
        try:
            super().__init__((ADDRESS, port), _Handler)
        except OSError as error:
            raise OpwatchError(
                f"cannot listen on port {port}: {error.strerror}; choose another with --port"
            ) from None
        self.url = f"http://{ADDRESS}:{self.server_port}/"


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 60

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        hosts = self.headers.get_all("Host", [])
        if len(hosts) != 1 or not _OWN_HOST.fullmatch(hosts[0]):
            return self._answer(HTTPStatus.FORBIDDEN, f"open {self.server.url} instead")
        if path not in ("/", "/data"):
            return self._answer(HTTPStatus.NOT_FOUND, "only the page and its data are served")
        trouble = None
        try:
            version, content = self.server.live.current()
        except OpwatchError as error:
            version, content, trouble = "none", "", one_line(error, 500)
        if path == "/":  # even an empty page goes on asking, and says what is wrong
            self._answer(
                HTTPStatus.OK, page.document(self.server.live.name, content, version), version
            )
        elif trouble:
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE, trouble)
        elif query == f"after={version}":
            self._answer(HTTPStatus.NO_CONTENT, "")
        else:
            self._answer(HTTPStatus.OK, content, version)

    def handle(self) -> None:
        with suppress(ConnectionError):  # the reader has closed the tab
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """A page asks every second, which would flood the terminal."""

    def _answer(self, status: HTTPStatus, text: str, version: str | None = None) -> None:
        data = text.encode()
        self.send_response(status)
        headers = {"Content-Type": f"text/{'html' if version else 'plain'}; charset=utf-8"}
        headers |= {"Content-Length": str(len(data)), "Opwatch-Version": version or ""}
        for name, value in (_HEADERS | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)
