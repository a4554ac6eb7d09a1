"""HTTP calls to a vLLM server, with a time limit and a bounded number of retries."""

import time
from typing import Any

#: Statuses that say "not now". A 500 from vLLM means a broken engine, which another try does not mend.
_TRANSIENT = (408, 429, 502, 503, 504)
#: Seconds before the first retry; each later pause is twice as long.
PAUSE = 0.5


class RolloutError(RuntimeError):
    """The server failed, or its reply cannot be trained on."""


class Server:
    def __init__(self, url: str, timeout: float, retries: int) -> None:
        import requests

        if not url.startswith(("http://", "https://")):
            raise ValueError(f"the server's URL must start with http:// or https://, got {url!r}.")
        if not timeout > 0 or retries < 0:
            raise ValueError(f"timeout must be above 0 and retries at least 0; got {timeout} and {retries}.")
        self.url, self.timeout, self._retries = url.rstrip("/").removesuffix("/v1"), timeout, retries
        self._requests = requests

    def wait(self) -> None:
        """Give a server that is still starting ``timeout`` seconds."""
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                return self.call("/health", retry=False)
            except RolloutError as error:
                if time.monotonic() >= deadline:
                    raise RolloutError(f"no healthy server after {self.timeout:g} seconds: {error}") from None
                time.sleep(PAUSE)

    def call(self, path: str, body: Any = None, *, retry: bool = True, optional: bool = False) -> Any:
        """GET, or POST the ``body``. An empty reply is None, and so is a 404 on an ``optional`` path."""
        tries = 1 + self._retries * retry
        for attempt in range(tries):
            time.sleep(PAUSE * 2 ** (attempt - 1) if attempt else 0)
            try:
                # No session is kept, so no connection is ever left open.
                method = "GET" if body is None else "POST"
                reply = self._requests.request(method, self.url + path, json=body, timeout=self.timeout)
            except self._requests.Timeout:
                problem = f"no answer within {self.timeout:g} seconds"
                continue
            except self._requests.RequestException as error:
                problem = f"the connection failed ({error})"
                continue
            if optional and reply.status_code == 404:
                return None
            if reply.ok:
                try:
                    return reply.json() if reply.content else None
                except ValueError:
                    raise RolloutError(f"{self.url}{path}: the reply is not JSON: {reply.text[:200]!r}") from None
            problem = f"status {reply.status_code}, {_message(reply)}"
            if reply.status_code not in _TRANSIENT:
                break
        raise RolloutError(f"{self.url}{path}: {problem}" + f", on the last of {attempt + 1} tries" * (attempt > 0))


def _message(reply: Any) -> str:
    try:
        return str(reply.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return reply.text[:500]
