"""What the two online trainers share: rewards, and a sampler that has the current weights and is always let go."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from transformers import AutoModelForSequenceClassification, AutoTokenizer

from metricsbus.core import LocalSampler, Rewards, Rollout, VLLMSampler
from metricsbus.core.ranks import together
from metricsbus.core.reporting import timed
from metricsbus.core.rewards import is_reward_model
from metricsbus.core.rollouts import requested
from metricsbus.core.weights import DIRECT_DEVICES
from metricsbus.trainers.base import CoreTrainer
from metricsbus.trainers.configs import sampling_of
from metricsbus.trainers.data import encode, require_columns


class SamplingTrainer(CoreTrainer):
    """Its batches are lists of dataset rows, each with a ``prompt``."""

    #: Of the next completion on rank 0.
    _seed: int

    def __init__(self, *given: Any, reward_funcs: Any, reward_processing_classes: Any, **rest: Any) -> None:
        evals = rest["eval_dataset"]
        for dataset in [rest["train_dataset"], *(evals.values() if isinstance(evals, Mapping) else [evals])]:
            if dataset is not None:
                require_columns(dataset, "prompt")
        super().__init__(*given, data_collator=list, **rest)
        args, tokenizer = self.args, self.processing_class
        self._signature_columns = ["prompt"]
        self._rewards = self._loaded_rewards(reward_funcs, reward_processing_classes)
        self._sampler: LocalSampler | VLLMSampler
        sampling = sampling_of(args, [tokenizer.eos_token_id])
        if not args.use_vllm:
            self._sampler = LocalSampler(self.model, sampling)
        elif args.vllm_sync_dir is None and args.device.type not in DIRECT_DEVICES:
            raise ValueError(f"on {args.device.type}, weights reach the server through a folder: set vllm_sync_dir.")
        else:
            self._sampler = VLLMSampler(
                args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}",
                sampling,
                sync_dir=args.vllm_sync_dir,
                group_port=args.vllm_group_port,
                timeout=args.vllm_server_timeout,
                require_logprobs=getattr(args, "vllm_importance_sampling_correction", False),
                accelerator=self.accelerator,
            )
        self._synced_step: int | None = None
        self._in_use = False
        self._restart_seeds("eval")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._using_sampler():
            return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        # Every evaluation has the same seeds, so that two of them differ by the weights alone.
        outer = self._seed
        self._restart_seeds("eval")
        try:
            with self._using_sampler():
                return super().evaluation_loop(*args, **kwargs)
        finally:
            self._seed = outer

    @contextmanager
    def _using_sampler(self) -> Iterator[None]:
        nested, self._in_use = self._in_use, True
        try:
            yield
        finally:
            self._in_use = nested
            if not nested and isinstance(self._sampler, VLLMSampler):
                self._synced_step = None  # another trainer may use the server next
                self._sampler.close()

    def _restart_seeds(self, moment: int | str) -> None:
        digest = hashlib.sha256(f"{self.args.seed}/{moment}".encode()).digest()
        self._seed = int.from_bytes(digest[:7])

    def _generate(self, rows: Sequence[Mapping[str, Any]], n: int) -> list[Rollout]:
        """A completion's seed follows from its step and its index in it, whatever the batch size and the ranks."""
        args, count = self.args, len(rows) * n
        seed, self._seed = self._seed + args.process_index * count, self._seed + args.world_size * count
        if isinstance(self._sampler, VLLMSampler) and self._synced_step != self.state.global_step:
            with timed("weight_sync"):
                self._sampler.sync(self.model)
            self._synced_step = self.state.global_step
        options = getattr(args, "chat_template_kwargs", None) or {}
        with together(self.accelerator):
            prompts = [encode(self.processing_class, row.get("prompt"), True, options) for row in rows]
            requested(prompts, n, seed)  # a bad prompt must stop all ranks before any runs a sharded model
        if isinstance(self._sampler, VLLMSampler):
            return self._sampler.generate(prompts, n=n, seed=seed)
        with together(self.accelerator), self.accelerator.autocast():
            return self._sampler.generate(prompts, n=n, seed=seed)

    def _loaded_rewards(self, functions: Any, readers: Any) -> Rewards:
        functions = list(functions) if isinstance(functions, list | tuple) else [functions]
        if not isinstance(readers, list | tuple):
            readers = [None] * len(functions) if readers is None else [readers]
        readers, remote = list(readers), {"trust_remote_code": self.args.trust_remote_code}
        for index, function in enumerate(functions[: len(readers)]):
            if isinstance(function, str):
                function = AutoModelForSequenceClassification.from_pretrained(function, num_labels=1, **remote)
            if is_reward_model(function):
                reader = readers[index] or AutoTokenizer.from_pretrained(function.config.name_or_path, **remote)
                reader.pad_token = reader.pad_token or reader.eos_token
                function.config.pad_token_id = reader.pad_token_id  # by which it finds a row's last token
                functions[index], readers[index] = function.to(self.args.device), reader
        return Rewards(
            functions,
            self.processing_class,
            weights=self.args.reward_weights,
            processing_classes=readers,
            accelerator=self.accelerator,
        )
