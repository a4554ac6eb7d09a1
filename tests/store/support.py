"""A stand-in for a training process, which drives the store as the bus does."""

import itertools
import json
import pickle
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

from metricsbus.common.entry import Entry, Example
from metricsbus.common.notices import Notices
from metricsbus.reader import open_run
from metricsbus.store.record import Record, Resume
from metricsbus.store.writer import ExampleWriter
from metricsbus.text.content import Content

AWKWARD = "<think>|`\n</pre><script>![](x) =1+1 \ud800 \u2028\x85\x00 é\\ud800 '\"; DROP TABLE examples"
_TAGS = itertools.count()


def entry(step, split="train", **fields):
    return Entry(step=step, split=split, time=float(step), **fields)


def example(step=1, split="train", from_dataset=("prompt",), **cells):
    return Example(step=step, split=split, cells=cells, from_dataset=frozenset(from_dataset))


def add(writer, *examples, size=0):
    def make(with_text):
        if with_text:
            return examples
        numbers = [{k: v for k, v in one.cells.items() if not isinstance(v, Content)} for one in examples]
        return [example(one.step, one.split, **cells) for one, cells in zip(examples, numbers, strict=True)]

    writer.add(make, len(examples), size)


def new_writer(folder, budget_bytes=10**12):
    record = Record(folder, Notices())
    attempt = record.begin_training({}, None)
    record.close()
    return ExampleWriter(attempt, 0, 1, budget_bytes=budget_bytes, notices=Notices())


def file_lines(folder, name="metrics"):
    def refuse(constant):
        raise ValueError(constant)

    path = Path(folder, f"{name}.jsonl")
    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()] if path.exists() else []


def query(run, sql):
    return ask(open_run(run).examples(), sql)


def ask(examples, sql):
    """In `sql`, `examples` has its dataset text."""
    table = examples.table(f"WITH examples AS {examples.with_text()} FROM ({sql})")
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


@contextmanager
def file_size_limit(size):
    """As on a full disk, writes past it fail halfway."""
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


class Process:
    """Each log and each example has a `tag` of its own. `logs` and `examples` hold those of the surviving run."""

    def __init__(self, *nodes, ranks=1):
        self.nodes, self.ranks, self.notices = nodes, ranks, Notices()
        self.record = Record(nodes[0], self.notices)
        self.step, self.logs, self.examples, self.writers = 0, [], [], []

    def _open(self, attempt):
        for writer in self.writers:
            writer.close()
        attempt = pickle.loads(pickle.dumps(attempt))
        self.writers = [
            ExampleWriter(attempt.at(node), rank, self.ranks, budget_bytes=10**12, notices=self.notices)
            for rank, node in zip(range(self.ranks), itertools.cycle(self.nodes))
        ]
        return self

    def train(self, checkpoint=None):
        resume = None
        if checkpoint is not None:
            self.step, self.logs, self.examples = (checkpoint[name] for name in ("step", "logs", "examples"))
            resume = Resume(self.step, checkpoint["ancestry"], None)
        return self._open(self.record.begin_training({"keep": "text"}, resume))

    def evaluate(self):
        self._open(self.record.begin_evaluation({"keep": "text"})).log("eval")
        return self.close()

    def log(self, split="train"):
        self.step += split == "train"
        for writer in self.writers:
            tag = next(_TAGS)
            add(writer, example(self.step, split, tag=tag, prompt=Content(f"prompt {tag % 5}")))
            self.examples = [*self.examples, tag]
        tag = next(_TAGS)
        key = "tag" if split == "train" else f"{split}_tag"
        self.record.write(entry(self.step, split, metrics={key: tag}, samples=[{"tag": tag}] * 2))
        self.logs = [*self.logs, tag]
        return self

    def steps(self, count):
        for _ in range(count):
            self.log()
        return self

    def save(self):
        for writer in self.writers:
            writer.checkpoint(self.step)
        ancestry = json.loads(json.dumps(self.record.ancestry()))
        return {"step": self.step, "ancestry": ancestry, "logs": self.logs, "examples": self.examples}

    def close(self):
        for writer in self.writers:
            writer.close()
        self.record.close()
        return self
