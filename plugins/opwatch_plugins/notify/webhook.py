"""Posts to the webhook. Its address is a secret, so no error's own text is ever passed on."""

from __future__ import annotations

import json
import math
import os
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from opwatch import ConfigError
from opwatch_plugins.notify.config import Format

TIMEOUT_S = 10.0
_CHATS: dict[str, Format] = {
    r"hooks\.slack(-gov)?\.com": "slack",
    r"(\w+\.)?discord(app)?\.com": "discord",
}


class Failure(NamedTuple):
    why: str
    is_passing: bool = True
    retry_after: float = 0.0


class _NoRedirects(HTTPRedirectHandler):
    """urllib would follow one with a GET, which loses the message and looks like success."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


class Webhook:
    def __init__(self, plugin: str, variable: str) -> None:
        if not re.fullmatch(r"[A-Za-z_]\w*", variable):
            raise ConfigError(
                f"{plugin}: url_env is the name of an environment variable that holds the "
                "webhook's address. The address itself would be logged with the config"
            )
        self._url = os.environ.get(variable, "").strip()
        if not self._url:
            raise ConfigError(f"{plugin}: set the variable {variable} to the webhook's address")
        if (host := _host(self._url)) is None:
            raise ConfigError(
                f"{plugin}: the variable {variable} should hold an address that starts with "
                "https:// or http://, in ASCII, without spaces and without user:password@"
            )
        chats = (form for pattern, form in _CHATS.items() if re.fullmatch(pattern, host))
        self.format: Format = next(chats, "json")

    def post(self, body: Any) -> Failure | None:
        # Discord refuses urllib's own name.
        headers = {"Content-Type": "application/json", "User-Agent": "opwatch"}
        request = Request(self._url, json.dumps(body).encode(), headers)
        try:
            build_opener(_NoRedirects).open(request, timeout=TIMEOUT_S).close()
        except HTTPError as error:
            with error:
                is_passing = error.code in (408, 429) or error.code >= 500
                wait = _seconds(error.headers.get("Retry-After", ""))
                return Failure(f"it answered with status {error.code}", is_passing, wait)
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            return Failure(type(cause if isinstance(cause, Exception) else error).__name__)
        return None


def _host(url: str) -> str | None:
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = re.fullmatch(r"[!-~]+", url) and "@" not in parts.netloc and parts.port != 0
        if is_plain and parts.scheme in ("http", "https"):
            return parts.hostname
    return None


def _seconds(retry_after: str) -> float:
    """The header has a number of seconds or a date."""
    with suppress(ValueError):
        return max(seconds, 0) if math.isfinite(seconds := float(retry_after)) else 0
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    return 0
