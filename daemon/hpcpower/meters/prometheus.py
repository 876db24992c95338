"""Instant queries over Prometheus's HTTP API, which Thanos, Mimir and VictoriaMetrics also serve."""

import base64
import contextlib
import http.client
import json
import math
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

from hpcpower.domain.errors import InputError, UnavailableError
from hpcpower.domain.job import clean_text

MAX_REPLY_BYTES = 128 * 2**20


class Series(NamedTuple):
    labels: Mapping[str, str]
    value: float


class Prometheus:
    """Follows no redirect and uses no proxy, so the token goes to `url` alone."""

    def __init__(self, url: str, timeout_s: float, token_file: Path | None = None, ca_file: Path | None = None) -> None:
        self._url, self._timeout_s, self._token_file, self._ca_file = url, timeout_s, token_file, ca_file

    def query(self, promql: str, time_s: float) -> list[Series]:
        """Leaves out values that are not numbers."""
        status, body = self._post(urlencode({"query": promql, "time": time_s}))
        try:
            reply: dict[str, Any] = json.loads(body)
            if reply["status"] != "success":
                kind = InputError if reply.get("errorType") == "bad_data" else UnavailableError
                raise kind(f"{self._url} refused the query: {clean_text(str(reply['error']))}")
            if reply["data"]["resultType"] != "vector":
                raise InputError("the query must give one value a series (an instant vector)")
            found = [Series(each["metric"], float(each["value"][1])) for each in reply["data"]["result"]]
        except (ValueError, LookupError, TypeError) as error:
            advice = "prometheus.token_file" if status in (401, 403) else "prometheus.url"
            raise UnavailableError(f"{self._url} gave no query result (HTTP {status}); check {advice}") from error
        return [series for series in found if math.isfinite(series.value)]

    def _post(self, form: str) -> tuple[int, bytes]:
        path = urlsplit(self._url).path.rstrip("/") + "/api/v1/query"
        headers = {"Content-Type": "application/x-www-form-urlencoded", **self._authorization()}
        try:
            with contextlib.closing(self._connection()) as connection:
                connection.request("POST", path, form, headers)
                response = connection.getresponse()
                body = response.read(MAX_REPLY_BYTES + 1)
        except (OSError, http.client.HTTPException) as error:
            raise UnavailableError(f"cannot reach {self._url}: {clean_text(str(error))}") from error
        if len(body) > MAX_REPLY_BYTES:
            raise InputError(f"the answer is over {MAX_REPLY_BYTES >> 20} MiB; select fewer series")
        return response.status, body

    def _connection(self) -> http.client.HTTPConnection:
        parts = urlsplit(self._url)
        if parts.scheme == "http":
            return http.client.HTTPConnection(parts.netloc, timeout=self._timeout_s)
        try:
            context = ssl.create_default_context(cafile=self._ca_file)
        except OSError as error:
            raise InputError(f"cannot use prometheus.ca_file {self._ca_file}: {error.strerror}") from error
        return http.client.HTTPSConnection(parts.netloc, timeout=self._timeout_s, context=context)

    def _authorization(self) -> dict[str, str]:
        """Read for each query, since tokens are rotated. A bearer token has no colon."""
        if self._token_file is None:
            return {}
        try:
            secret = self._token_file.read_bytes().strip()
        except OSError as error:
            raise InputError(f"cannot read prometheus.token_file {self._token_file}: {error.strerror}") from error
        if b":" in secret:
            return {"Authorization": f"Basic {base64.b64encode(secret).decode()}"}
        if not (secret.isascii() and secret.decode().isprintable()):
            raise InputError(f"prometheus.token_file {self._token_file} must hold one line: a token, or USER:PASSWORD")
        return {"Authorization": f"Bearer {secret.decode()}"}
