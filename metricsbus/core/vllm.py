"""Rollouts from a vLLM server over HTTP. The vllm package is not needed here."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from metricsbus.core import parts, sharding
from metricsbus.core.ranks import together
from metricsbus.core.reporting import timed
from metricsbus.core.rollouts import Rollout, Sampling, requested, reshapes
from metricsbus.core.server import RolloutError, Server
from metricsbus.core.weights import Communicator, Weights, served_weights, sync_by_folder

#: Requests in flight from one rank.
CONCURRENCY = 64
#: vLLM sends this in place of a log-prob that is not finite.
_NO_LOGPROB = -9999.0


class VLLMSampler:
    """Samples from the server at ``url``, and sends it new weights. It connects on first use.

    With ``accelerator``, every rank must make the same calls, and a failure on one raises on all.
    """

    def __init__(
        self,
        url: str,
        sampling: Sampling,
        *,
        sync_dir: str | os.PathLike[str] | None = None,
        group_port: int = 51216,
        timeout: float = 240.0,
        retries: int = 3,
        require_logprobs: bool = False,
        accelerator: Any = None,
    ) -> None:
        self._server, self._sampling, self._accelerator = Server(url, timeout, retries), sampling, accelerator
        self._sync_dir = None if sync_dir is None else Path(sync_dir)
        self._communicator = Communicator(self._server, group_port)
        self._require_logprobs, self._true_logprobs = require_logprobs, False
        self._model: str | None = None

    @timed("generate")
    def generate(self, prompts: Sequence[Sequence[int]], *, n: int = 1, seed: int | None = None) -> list[Rollout]:
        """``n`` completions of each prompt in turn. Completion ``i`` is drawn with ``seed + i``."""
        with self._connected():
            rows, seed = requested(prompts, n, seed)
            # One request for each run of equal prompts, which then share their prefill.
            runs = [list(run) for _, run in itertools.groupby(range(len(rows)), rows.__getitem__)]
            pool = ThreadPoolExecutor(CONCURRENCY)
            try:
                replies = [pool.submit(self._complete, rows[run[0]], run, n, seed) for run in runs]
                rollouts = [rollout for reply in replies for rollout in reply.result()]
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
        parts.offer_completions(rollouts, n)
        return rollouts

    def sync(self, model: Any) -> None:
        """Have the server sample from ``model`` from now on. The main process sends, and the others wait for it."""
        is_sharded = sharding.is_sharded(model)
        if is_sharded and self._accelerator is None:
            raise ValueError("all ranks gather a sharded model's weights and one sends them, so pass accelerator=.")
        with self._connected():  # a rank that cannot connect must say so before the others start to gather
            weights = served_weights(model)
        with self._connected():
            try:
                if self._accelerator is None or self._accelerator.is_main_process:
                    self._send(model, weights)
            finally:
                # Every rank takes part in every gather, even once the sending has failed.
                for _ in weights if is_sharded else ():
                    pass

    def _send(self, model: Any, weights: Weights) -> None:
        if self._sync_dir is None:
            self._communicator.sync(model, weights)
        else:
            sync_by_folder(self._server, model, weights, self._sync_dir)

    def close(self) -> None:
        """Let go of the server. Closing twice is harmless, and a later call connects again."""
        self._model = None
        self._communicator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            with together(self._accelerator, RolloutError):
                if self._model is None:
                    self._connect()
                yield
        except BaseException:
            self.close()
            raise

    def _connect(self) -> None:
        self._server.wait()
        model = _at(self._server.call("/v1/models"), "data", 0, "id")
        if not isinstance(model, str):
            raise RolloutError(f"{self._server.url}/v1/models lists no model; is it a vLLM server?")
        info = self._server.call("/server_info?config_format=json", optional=True)
        mode = _at(info, "vllm_config", "model_config", "logprobs_mode") or "raw_logprobs"
        untouched = self._sampling.temperature == 1 and not reshapes(self._sampling)
        self._true_logprobs = mode == "processed_logprobs" or (mode == "raw_logprobs" and untouched)
        if self._require_logprobs and not self._true_logprobs:
            raise RolloutError(
                f"the server gives {mode}, which at these sampling settings are not the log-probs that it samples "
                "from. Start it with --logprobs-mode processed_logprobs and VLLM_SERVER_DEV_MODE=1, or turn the "
                "sampler correction off."
            )
        self._model = model

    def _complete(self, prompt: list[int], numbers: list[int], n: int, seed: int) -> list[Rollout]:
        sampling = self._sampling
        request = {
            "model": self._model,
            "prompt": prompt,
            "n": len(numbers),
            "seed": (seed + numbers[0]) % 2**62,  # the server adds each choice's index
            "max_tokens": sampling.max_new_tokens,
            "stop_token_ids": list(sampling.end_token_ids),
            "logprobs": 0,
            "return_token_ids": True,
        }
        # Every setting is sent, since one that is left out comes from the model's generation config.
        for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty"):
            request[name] = getattr(sampling, name)
        try:
            choices = _at(self._server.call("/v1/completions", request), "choices")
        except RolloutError as error:
            raise RolloutError(f"prompt {numbers[0] // n}: {error}") from None
        if not isinstance(choices, list) or len(choices) > len(numbers):
            raise RolloutError(f"prompt {numbers[0] // n}: expected {len(numbers)} choices, got {choices!r:.200}.")
        by_index = {index: choice for choice in choices if isinstance(index := _at(choice, "index"), int)}
        rollouts = []
        for index, number in enumerate(numbers):
            choice = by_index.get(index)
            missing = f"it is missing from a reply with {len(choices)} of {len(numbers)} choices"
            if fault := missing if choice is None else self._fault(choice, prompt):
                raise RolloutError(f"prompt {number // n}, sample {number % n}: {fault}.")
            logprobs = _at(choice, "logprobs", "token_logprobs") if self._true_logprobs else None
            ids, reason = _at(choice, "token_ids"), _at(choice, "finish_reason")
            rollouts.append(Rollout(list(prompt), ids, logprobs, reason, number // n))
        return rollouts

    def _fault(self, choice: dict[str, Any], prompt: list[int]) -> str | None:
        """Why this choice cannot be trained on, if so."""
        ids, logprobs = choice.get("token_ids"), _at(choice, "logprobs", "token_logprobs")
        if choice.get("finish_reason") not in ("stop", "length"):
            return f"the server did not finish it (finish_reason {choice.get('finish_reason')!r})"
        if not isinstance(ids, list) or not ids or not all(type(token) is int and token >= 0 for token in ids):
            return f"its token_ids are {ids!r:.80}; the server must support return_token_ids"
        if choice.get("prompt_token_ids") != prompt:
            return "it answers another prompt than the one that was sent"
        if len(ids) > self._sampling.max_new_tokens:
            return f"it has {len(ids)} tokens, over the limit of {self._sampling.max_new_tokens}"
        if not isinstance(logprobs, list) or len(logprobs) != len(ids):
            return f"it has {len(logprobs) if isinstance(logprobs, list) else 'no'} log-probs for {len(ids)} tokens"
        for position, value in enumerate(logprobs):
            if type(value) not in (float, int) or not math.isfinite(value) or value <= _NO_LOGPROB:
                return f"the log-prob of token {position} is {'null' if value is None else repr(value)}"
        return None


def _at(data: Any, *path: str | int) -> Any:
    """The item at ``path`` in a reply, or None if the reply has another shape."""
    for step in path:
        try:
            data = data[step]
        except (LookupError, TypeError):
            return None
    return data
