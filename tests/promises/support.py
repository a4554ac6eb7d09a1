"""What several of these files need."""

import json

from transformers import TrainerCallback

from tests.support import stock, tiny
from tests.support.runs import lines


def reward(name, rule):
    """A reward function called `name`. `rule` takes a completion's token ids and the step, counted from 1."""

    def function(completion_ids, trainer_state, **_):
        return [rule(ids, trainer_state.global_step + 1) for ids in completion_ids]

    function.__name__ = name
    return function


def constant(name, value):
    return reward(name, lambda ids, step: value)


def chat(*texts):
    return [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(texts)]


class AfterStep(TrainerCallback):
    """Calls `act` with each step's number, before that step is logged or saved."""

    def __init__(self, act):
        self.act = act

    def on_step_end(self, args, state, control, **_):
        self.act(state.global_step)


class Keeping:
    """A sink that keeps its entries."""

    def __init__(self):
        self.entries = []

    def write(self, entry):
        self.entries.append(entry)

    def close(self):
        pass


def spelling_grpo(out, bus, data, rewards, rollout, tokenizer=None, **config):
    """GRPO over all 256 bytes, whose one batch of 4 completions comes from `rollout`."""
    import trl

    from metricsbus import MetricsBus

    tokenizer = tokenizer or tiny.tokenizer(None)
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "num_generations": 2}
    args = tiny.arguments(trl.GRPOConfig, out, **sizes | {"max_steps": 1, "logging_steps": 1} | config)
    parts = {"processing_class": tokenizer, "rollout_func": rollout, "callbacks": [MetricsBus(**bus)]}
    return trl.GRPOTrainer(tiny.model(vocab_size=len(tokenizer)), rewards, args, data, data, **parts)


def saying(*texts, **fields):
    """A rollout function whose completions are these texts in turn."""

    def rollout(prompts, trainer):
        tokenizer = trainer.processing_class
        said = [tokenizer(texts[n % len(texts)])["input_ids"] + [tiny.EOS] for n in range(len(prompts))]
        prompt_ids = [stock.encoded(tokenizer, prompt) for prompt in prompts]
        more = {name: [value] * len(prompts) for name, value in fields.items()}
        return {"prompt_ids": prompt_ids, "completion_ids": said, "logprobs": None} | more

    return rollout


def recorded(out):
    """The record's logs, in the form of `log_history`."""
    return [line["metrics"] | {"step": line["step"]} for line in lines(out)]


def as_json(history):
    return json.loads(json.dumps(history), parse_constant=lambda _: None)


def alerts(out):
    """Each alert's step and message, by name."""
    return {alert["name"]: (line["step"], alert["message"]) for line in lines(out) for alert in line["alerts"]}
