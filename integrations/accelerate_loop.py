"""A plain Accelerate loop with a Recorder. It fits a line to 101 points, which no number of ranks divides."""

import json

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

from metricsbus import Recorder


def main() -> None:
    accelerator = Accelerator()
    torch.manual_seed(0)
    x = torch.linspace(-1, 1, 101)[:, None]
    model = torch.nn.Linear(1, 1)
    loader = DataLoader(TensorDataset(x, 3 * x + 1), batch_size=8, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.2), loader)

    metrics = Recorder(accelerator)
    for _ in range(5):
        for inputs, targets in metrics.track(loader):
            errors = (model(inputs) - targets).square()
            accelerator.backward(errors.mean())
            optimizer.step()
            optimizer.zero_grad()
            metrics.mean("error", errors)
            metrics.max("worst_error", errors)
        logs = metrics.flush()  # on every rank; hand it to accelerator.log() if you have trackers
        accelerator.print(json.dumps({**logs, "examples": logs.counts["error"]}))
    accelerator.end_training()


if __name__ == "__main__":
    main()
