"""TRL's own DPOTrainer with one line added. The data has prompt, chosen and rejected; see README.md beside this."""

from dataclasses import dataclass

from datasets import Dataset
from trl import DPOConfig, DPOTrainer, TrlParser

from metricsbus import MetricsBus


@dataclass
class Inputs:
    model: str
    data: str
    slice_by: str | None = None


def main() -> None:
    inputs, args = TrlParser((Inputs, DPOConfig)).parse_args_and_config()
    data = Dataset.from_json(inputs.data).train_test_split(0.1, seed=args.seed)
    trainer = DPOTrainer(inputs.model, args=args, train_dataset=data["train"], eval_dataset=data["test"])
    trainer.add_callback(MetricsBus(slice_by=inputs.slice_by))
    trainer.train(args.resume_from_checkpoint)
    trainer.evaluate()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
