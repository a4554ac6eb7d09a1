"""What the three trainers share: a policy and its reference, and a loss that is normalised over the whole step."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from accelerate.utils import DistributedType, fsdp2_prepare_model
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase, Trainer, set_seed
from trl.trainer.utils import create_model_from_path, disable_dropout_in_model

from metricsbus.core import models, sharding, token_logprobs
from metricsbus.observations.tokens import Scored
from metricsbus.trainers.reference import InitialWeights, frozen_copy, sharded_like


def refuse(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is not implemented by the bundled trainer; use TRL's trainer for it.")


def _check_tied_embeddings(model: Any, shards: int) -> None:
    """``DistributedConfig`` gives a tied weight to two FSDP groups. If they pad it, one never sees its updates."""
    weight = getattr(model.get_input_embeddings(), "weight", None)
    is_tied = weight is not None and weight is getattr(model.get_output_embeddings(), "weight", None)
    if weight is not None and is_tied and weight.requires_grad and len(weight) % shards:
        raise ValueError(
            f"with DistributedConfig, tied embeddings only train correctly if fsdp_size ({shards}) divides the "
            f"vocabulary ({len(weight)}). Change either one, or shard the model with the fsdp options."
        )


class CoreTrainer(Trainer):
    """``compute_loss`` gives a microbatch's share of its step, from the counts that ``get_batch_samples`` makes."""

    loss_is_scaled_for_ga = True
    _config: ClassVar[Any]
    model: Any

    def __init__(
        self, model: Any, ref_model: Any, args: Any, tokenizer: Any, peft_config: Any, *, reference: bool, **rest: Any
    ) -> None:
        loading = args.accelerator_config
        if loading.dispatch_batches or loading.split_batches or not loading.even_batches:
            raise ValueError("dispatch_batches, split_batches and even_batches=False are not implemented.")
        loading.dispatch_batches = False  # a pack or a list of rows cannot be cut up between ranks
        if ref_model is model:
            raise ValueError("ref_model is the model itself; leave it out to have a frozen copy made.")
        if args.model_init_kwargs and not isinstance(model, str):
            raise ValueError("model_init_kwargs is for a model given by name, and this one is already built.")
        set_seed(args.seed)
        model = self._loaded(model, args)
        text_config = model.config.get_text_config()
        if getattr(text_config, "router_aux_loss_coef", 0) and getattr(args, "router_aux_loss_coef", 0) is None:
            raise ValueError("this model's router loss is not implemented; set router_aux_loss_coef=0 to do without.")
        if peft_config is not None:
            if hasattr(model, "peft_config"):
                raise ValueError("peft_config was given for a model that has an adapter already.")
            from peft import get_peft_model

            model = get_peft_model(model, peft_config)
        if args.disable_dropout:
            disable_dropout_in_model(model)
        adapted = hasattr(model, "peft_config")
        if reference and ref_model is None and not adapted:
            ref_model = frozen_copy(model)
        super().__init__(model=model, args=args, processing_class=tokenizer, **rest)
        self._check_parallelism()
        if self.is_fsdp_enabled and not sharding.is_sharded(self.model):
            # The Trainer would only shard it in train(), and the checks below already run it.
            self.model = self.model_wrapped = self.accelerator.prepare(self.model)
        else:
            # With no model prepared yet, evaluate() would mark the policy as prepared, and train() then go without DDP.
            self.accelerator.prepare_model(torch.nn.Identity(), evaluation_mode=True)

        self.ref_model: Any = None if ref_model is None else self._placed_reference(self._loaded(ref_model, args))
        # An adapted model is its own reference, with the trainable weights as they are now.
        self._initial = InitialWeights(self.model) if reference and ref_model is None else None
        for packed in (self.model, self.ref_model) if args.padding_free else ():
            if packed is not None:
                models.require_isolation(packed, sharding.compute_device(packed))

    def _check_parallelism(self) -> None:
        accelerator, args = self.accelerator, self.args
        if accelerator.distributed_type in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
            raise ValueError("the bundled trainers implement DDP and FSDP2; use TRL's for DeepSpeed or Megatron.")
        loaded_with = getattr(self.model.config, "distributed_config", None)
        sizes = [getattr(loaded_with, f"{kind}_size", None) or 1 for kind in ("tp", "pp", "ep")]
        sizes += [getattr(accelerator.parallelism_config, "non_data_parallel_size", 1), self.get_tp_size(), args.n_gpu]
        if max(sizes) > 1:
            raise ValueError(
                "the bundled trainers implement one device, DDP or FSDP2, with one process for each device."
            )
        if args.fsdp and not self.is_fsdp_enabled:
            raise ValueError(
                f"Accelerate ignores the fsdp options on {args.device.type}, and would not shard the model. "
                "Load the model with distributed_config=DistributedConfig(fsdp_size=...) instead."
            )
        if self.is_fsdp_enabled and not accelerator.is_fsdp2:
            raise ValueError("FSDP1 is not implemented; set the FSDP config's version to 2.")
        if loaded_with is not None and not self.is_fsdp_enabled:
            _check_tied_embeddings(self.model, loaded_with.fsdp_size or 1)
        if args.torch_compile and (self.is_fsdp_enabled or sharding.is_sharded(self.model)):
            raise ValueError("torch_compile is not implemented for a sharded model.")

    def _placed_reference(self, reference: Any) -> Any:
        """Frozen, and on the policy's device or sharded as the policy is."""
        reference.eval().requires_grad_(False)
        if sharding.is_sharded(reference):
            return reference
        if self.is_fsdp_enabled:
            return fsdp2_prepare_model(self.accelerator, reference)
        if sharding.is_sharded(self.model):
            return sharded_like(self.model, reference)
        if self.place_model_on_device:
            self._move_model_to_device(reference, self.args.device)
        return reference

    @classmethod
    def _settings(cls, model: Any, args: Any, tokenizer: Any) -> tuple[Any, Any]:
        """The config and the tokenizer, made if they were not given."""
        name = model if isinstance(model, str) else model.config.name_or_path
        if args is None:
            args = cls._config(f"{name.rstrip('/').rpartition('/')[2]}-{cls._config.__name__.removesuffix('Config')}")
        if not issubclass(kind := type(args), cls._config):
            raise TypeError(
                f"args must be a metricsbus.trainers.{cls._config.__name__}, got {kind.__module__}.{kind.__name__}."
            )
        if tokenizer is None and not name:
            raise ValueError("the model has no name to load a tokenizer by; pass processing_class.")
        if tokenizer is None:
            revision = (args.model_init_kwargs or {}).get("revision")
            tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=args.trust_remote_code)
        if not isinstance(tokenizer, PreTrainedTokenizerBase) or tokenizer.eos_token is None:
            raise TypeError(f"processing_class must be a tokenizer with an end token, got {type(tokenizer).__name__}.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        return args, tokenizer

    @staticmethod
    def _loaded(model: Any, args: Any) -> Any:
        options = {"trust_remote_code": args.trust_remote_code, "device_map": None, "dtype": "float32"}
        return (
            create_model_from_path(model, **options | (args.model_init_kwargs or {}))
            if isinstance(model, str)
            else model
        )

    @staticmethod
    def _pad_multiple(args: Any) -> int | None:
        multiple = getattr(args, "pad_to_multiple_of", None)
        return None if multiple == "auto" else multiple

    def _scores(
        self, model: Any, batch: Mapping[str, Tensor], temperature: float = 1.0, entropy_grad: bool = False
    ) -> Scored:
        with self.accelerator.autocast():
            return token_logprobs(model, batch, temperature=temperature, entropy_grad=entropy_grad)

    def _reference_scores(self, batch: Mapping[str, Tensor], temperature: float = 1.0) -> Scored:
        if self._initial is None:
            with models.evaluating(self.ref_model):
                return self._scores(self.ref_model, batch, temperature)
        with self._initial.restored(), models.evaluating(self.model):
            return self._scores(self.model, batch, temperature)

    def _fetch(self, iterator: Iterator[Any], count: int, rows_in: Any) -> tuple[list[Any], list[Tensor]]:
        """A step's microbatches, and for each which rows are real. The rest only fill the loader's last batch."""
        batches, masks = [], []
        for _, batch in zip(range(count), iterator, strict=False):
            rows, loader = rows_in(batch), self._running_loader()
            last = self.args.world_size > 1 and loader.end_of_dataloader and loader.remainder > 0
            batches.append(batch)
            masks.append(torch.arange(rows) < (loader.remainder - self.args.process_index * rows if last else rows))
        return batches, masks

    def _running_loader(self) -> Any:
        """Not simply the last one that Accelerate saw: a callback may have begun another, and left it."""
        dataset, begun = self.callback_handler.train_dataloader.dataset, self.accelerator.gradient_state
        ours = (one for one in reversed(begun.dataloader_references) if one is not None and one.dataset is dataset)
        return next(ours, begun)

    def _per_rank(self, *counts: Any) -> Tensor:
        """Each count over all ranks, divided by their number, since DDP and FSDP average the ranks' gradients."""
        mine = torch.tensor([int(count) for count in counts], device=self.args.device)
        return self.accelerator.reduce(mine, "sum") / self.args.world_size

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        # On several ranks, the loader that skips batches no longer tells its sampler the epoch.
        dataloader.set_epoch(int(self.state.epoch))
        return super().get_resumed_dataloader(dataloader, num_batches)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Tensor, None, None]:
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, self._prepare_inputs(inputs)), None, None
