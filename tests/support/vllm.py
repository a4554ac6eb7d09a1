"""Rollout servers on loopback: a scripted one for faults, and a real vLLM one."""

import json
import os
import signal
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from safetensors.torch import load_file

from tests.support.ranks import free_port


class ScriptedServer(ThreadingHTTPServer):
    """Speaks vLLM's routes. Choice `i` repeats the prompt's last token `i + 1` times and ends.

    `tamper(path, body, reply)` may change the reply in place, or return `(status, payload)` to send instead.
    """

    daemon_threads = True

    def __init__(self, tamper=None, mode="raw_logprobs"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.tamper, self.mode = tamper, mode
        #: `(path, body)` of each request, and the weights in each folder that it was told to load.
        self.requests, self.loaded = [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def bodies(self, path):
        return [body for asked, body in self.requests if asked == path]

    def answer(self, path, body):
        self.requests.append((path, body))
        reply = {}
        if path == "/v1/models":
            reply = {"data": [{"id": "policy"}]}
        elif path == "/server_info":
            reply = {"vllm_config": {"model_config": {"logprobs_mode": self.mode}}}
        elif path == "/collective_rpc":
            self.loaded.append(load_file(os.path.join(body["kwargs"]["weights_path"], "model.safetensors")))
        elif path == "/v1/completions":
            reply = {"choices": [_choice(index, body["prompt"]) for index in range(body["n"])]}
        return (self.tamper and self.tamper(path, body, reply)) or (200, reply)


def _choice(index, prompt):
    ids = [prompt[-1]] * (index + 1) + [1]
    logprobs = {"token_logprobs": [-2.5] * len(ids)}
    return {"index": index, "token_ids": ids, "prompt_token_ids": prompt, "logprobs": logprobs, "finish_reason": "stop"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, payload = self.server.answer(self.path.partition("?")[0], json.loads(sent) if sent else None)
        data = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        with suppress(ConnectionError):  # the client may have given up
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *args):
        pass


@contextmanager
def real_server(model, log, *flags):
    """The URL of a vLLM server for `model`, started by the script that METRICSBUS_VLLM_SERVE names."""
    script = os.environ.get("METRICSBUS_VLLM_SERVE")
    if not script:
        pytest.skip("no vLLM server: set METRICSBUS_VLLM_SERVE to a script that takes MODEL PORT [vllm serve flags]")
    port = free_port()
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 400
    with log.open("w") as output:
        command = [os.path.abspath(script), str(model), str(port), *flags]
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True)
    try:
        while not _healthy(url):
            running = process.poll() is None and time.monotonic() < deadline
            assert running, f"the vLLM server did not start:\n{log.read_text()[-4000:]}"
            time.sleep(1)
        yield url
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _healthy(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False
