"""One run with a stock TRL trainer: what to train, and what was seen of it without asking metricsbus."""

import copy
import random
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

import torch
import trl
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback

from metricsbus import MetricsBus
from tests.evidence.tasks import text_of
from tests.support import tiny


class Rollout(NamedTuple):
    step: int
    prompt: str
    text: str
    answer: str
    #: By the task's own parser, whatever the rewards say.
    right: bool
    #: One for each function; NaN for None.
    rewards: list[float]
    total: float
    cut: bool


@dataclass
class Witness:
    training: list[Rollout] = field(default_factory=list)
    evaluation: list[Rollout] = field(default_factory=list)
    #: The trainer's history of logs, the last step that it finished, and what it raised.
    logs: list[dict] = field(default_factory=list)
    step: int = 0
    error: str | None = None
    #: The mean absolute change of the trainable weights, and the share of them that changed.
    distance: float = 0.0
    moved: float = 0.0
    #: The task's accuracy on prompts of its own, at a few steps.
    accuracies: list[float] = field(default_factory=list)

    def mean(self, name, first=0, last=10**9):
        """Of a field of the training rollouts, over these steps."""
        return fmean(getattr(rollout, name) for rollout in self.training if first <= rollout.step <= last)

    def groups(self):
        return [list(group) for _, group in groupby(self.training, lambda rollout: (rollout.step, rollout.prompt))]

    def logged(self, key, first=0):
        return [log[key] for log in self.logs if key in log and log["step"] >= first]


def named(name, function):
    function.__name__ = name
    return function


class Plan:
    """A sound run, with the settings that should not matter drawn at random. A scenario then changes it."""

    def __init__(self, task, model, folder, seed, method="grpo", steps=20, shape=None, **config):
        """`shape` is the prompts in a step and the completions of each; in DPO, the pairs in a step."""
        self.task, self.folder, self.method, self.steps = task, folder, method, steps
        self.rng = rng = random.Random(seed)
        self.model, self.reference, self.tokenizer = copy.deepcopy(model), copy.deepcopy(model), task.tokenizer()
        self.config = {
            "max_steps": steps,
            "learning_rate": task.learning_rate,
            "lr_scheduler_type": rng.choice(["constant", "linear"]),
            "logging_steps": rng.choice([1, 2, 5, 10]),
            "seed": rng.randrange(2**31),
        }
        self.bus, self.trainer_options, self.evals = {}, {}, None
        if method == "grpo":
            self.prompts, group = shape or rng.choice([(4, 8), (8, 4), (6, 4), (12, 2)])
            self.config |= {
                "per_device_train_batch_size": self.prompts * group,
                "num_generations": group,
                "max_completion_length": task.cap,
                "beta": rng.choice([0.0, 0.0, 0.02]),
                "shuffle_dataset": False,
            }
            self.rewards = [self.paying()]
            self.bus = rng.choice([{}, {"correct": task.reward_name}])
        else:
            self.prompts = shape or rng.choice([4, 8, 16])
            self.config |= {"per_device_train_batch_size": self.prompts}
        self.config |= config
        self.questions = task.questions(rng, min(steps * self.prompts, 2000))
        self.rows = self.examples(self.questions)
        #: The questions that `accuracy` asks.
        self.probed = task.questions(random.Random("accuracy"), 128)
        #: Each is called with the trainer and the number of the step that is about to be taken.
        self.before_step = []
        #: Each is called with a new trainer.
        self.on_trainer = []
        self.witness, self.trainer = Witness(), None

    def examples(self, questions):
        return questions if self.method == "grpo" else [self.task.pair(self.rng, row) for row in questions]

    def accuracy(self):
        return self.task.accuracy(self.model, self.probed)

    def paying(self, right=1.0, wrong=0.0, misses=lambda answer: False):
        """The task's reward function. Its parser fails on the answers that it `misses`."""

        def score(completion, answer):
            return right if self.task.read(completion) == answer and not misses(answer) else wrong

        return named(self.task.reward_name, self.task.reward(score))

    def judge(self, alter=lambda score, step: score):
        """A noisy score from 0.1 to 1 that likes short answers."""

        def judge(completions, trainer_state, **_):
            scores = (0.85 - 0.04 * len(text_of(c).split()) + self.rng.gauss(0, 0.1) for c in completions)
            return [alter(min(max(score, 0.1), 1.0), trainer_state.global_step + 1) for score in scores]

        return judge

    def well_formed(self):
        return named("format", lambda completions, **_: [0.2 * bool(self.task.read(c)) for c in completions])

    def evaluate(self, every, prompts=32, attempts=2, at_start=True):
        self.evals = self.examples(self.task.questions(self.rng, prompts, taken=self.rows))
        self.config |= {"eval_strategy": "steps", "eval_steps": every, "eval_on_start": at_start}
        self.config["per_device_eval_batch_size"] = prompts * (attempts if self.method == "grpo" else 1)
        if self.method == "grpo":
            self.config["num_generations_eval"] = attempts

    def save(self, every):
        self.config |= {"save_strategy": "steps", "save_steps": every}

    def use_lora(self):
        import peft

        torch.manual_seed(self.config["seed"])
        self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear"))
        self.reference = None

    def use_dtype(self, dtype):
        self.model, self.reference = self.model.to(dtype), self.reference.to(dtype)

    def build(self):
        evals = self.evals
        if evals is not None:
            is_several = isinstance(evals, dict)
            evals = {k: Dataset.from_list(v) for k, v in evals.items()} if is_several else Dataset.from_list(evals)
        parts = {"train_dataset": Dataset.from_list(self.rows), "eval_dataset": evals} | self.trainer_options
        parts |= {"processing_class": self.tokenizer, "callbacks": [MetricsBus(**self.bus)]}
        if self.method == "grpo":
            tools = {"tools": list(self.task.tools)} if self.task.tools else {}
            limit = {"max_tool_calling_iterations": 2} if tools else {}
            args = tiny.arguments(trl.GRPOConfig, self.folder, **self.config, **limit)
            trainer = trl.GRPOTrainer(self.model, self.rewards, args, **parts, **tools)
            self._watch_rewards(trainer)
        else:
            args = tiny.arguments(trl.DPOConfig, self.folder, **self.config)
            trainer = trl.DPOTrainer(self.model, self.reference, args, **parts)
            # In order, so that a scenario knows which step has which pairs.
            trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(trainer.train_dataset)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_BeforeStep(trainer, self.before_step))
        for change in self.on_trainer:
            change(trainer)
        self.trainer = trainer
        return trainer

    def train(self):
        """A scenario may replace this, to resume or to evaluate as well."""
        self.build().train()

    def run(self):
        witness, before = self.witness, self._weights()
        try:
            self.train()
        except RuntimeError as error:
            witness.error = repr(error)
        change = (self._weights() - before).abs()
        witness.distance, witness.moved = change.mean().item(), (change > 0).float().mean().item()
        if self.trainer is not None:
            witness.logs, witness.step = self.trainer.state.log_history, self.trainer.state.global_step
        return witness

    def _weights(self):
        return torch.cat(
            [weight.detach().flatten().double() for weight in self.model.parameters() if weight.requires_grad]
        )

    def _watch_rewards(self, trainer):
        calculate = trainer._calculate_rewards

        def watched(inputs, prompts, completions, completion_ids_list):
            rewards = calculate(inputs, prompts, completions, completion_ids_list)
            totals, is_training = (rewards * trainer.reward_weights).nansum(1).tolist(), trainer.model.training
            step = trainer.state.global_step + is_training
            ends = getattr(trainer, "eos_token_ids", [self.tokenizer.eos_token_id])
            for n, (row, completion, ids) in enumerate(zip(inputs, completions, completion_ids_list, strict=True)):
                answer = row.get(self.task.column)
                right, cut = self.task.read(completion) == answer, ids[-1] not in ends
                seen = Rollout(
                    step, str(row["prompt"]), str(completion), answer, right, rewards[n].tolist(), totals[n], cut
                )
                (self.witness.training if is_training else self.witness.evaluation).append(seen)
            return rewards

        trainer._calculate_rewards = watched


class _BeforeStep(TrainerCallback):
    def __init__(self, trainer, actions):
        self.trainer, self.actions = trainer, actions

    def on_step_begin(self, args, state, control, **_):
        for action in self.actions:
            action(self.trainer, state.global_step + 1)
