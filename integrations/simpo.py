"""SimPO (Meng et al., 2024): a preference loss with no reference model. The data has prompt, chosen and rejected."""

from dataclasses import dataclass

from datasets import Dataset
from torch.nn.functional import logsigmoid
from trl import TrlParser

from metricsbus import MetricsBus, current
from metricsbus.trainers import DPOConfig, DPOTrainer


@dataclass
class Inputs:
    model: str
    data: str
    #: The margin by which the chosen completion should win.
    gamma: float = 1.0


def simpo(beta, gamma):
    def objective(chosen, rejected):
        margin = beta * (chosen.logprob / chosen.length - rejected.logprob / rejected.length)
        current().mean("past_target", margin > gamma)
        return -logsigmoid(margin - gamma)

    return objective


def main():
    parser = TrlParser((Inputs, DPOConfig))
    parser.set_defaults(beta=2.0, reference_free=True, padding_free=True)
    inputs, args = parser.parse_args_and_config()
    train, test = Dataset.from_json(inputs.data).train_test_split(0.1, seed=args.seed).values()
    trainer = DPOTrainer(
        inputs.model,
        args=args,
        train_dataset=train,
        eval_dataset=test,
        objective=simpo(args.beta, inputs.gamma),
        callbacks=[MetricsBus()],
    )
    trainer.train(args.resume_from_checkpoint)
    trainer.evaluate()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
