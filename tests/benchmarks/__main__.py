"""`python -m tests.benchmarks [NAME ...]`: each figure of docs/performance.md, beside its peer and its target."""

import sys

import tests.conftest  # noqa: F401
from tests.benchmarks import padding_free, recording, report, trainers
from tests.support.ranks import run_ranks


def on(ranks, function, *args):
    return run_ranks(ranks, function, *args, timeout=3600)[0]


def show(work, detail, figure, at_most=None, at_least=None):
    met = figure <= at_most if at_least is None else figure >= at_least
    target = f"<= {at_most}" if at_least is None else f">= {at_least}"
    print(f"{work:<46} {detail:<36} {figure:>8.3f}  {target:<8} {'met' if met else 'MISSED'}", flush=True)


def recorder():
    times = {name: 1e6 * value for name, value in on(2, recording.per_microbatch).items()}
    for peer, target in (("gathered", 50), ("torchmetrics", 10)):
        detail = f"{times['ours']:.0f} us against {times[peer]:.0f} us"
        show(f"16 metrics, 2 ranks: speed over {peer}", detail, times[peer] / times["ours"], at_least=target)
    recorded, logged = on(2, recording.counts)
    show("collectives and reads while recording", "", recorded, 0)
    show("collectives in a log of 200 keys and a table", "", logged, 2)


def small(method, ranks, target, pinned=True):
    found = trainers.compare(method, ranks, pinned=pinned)
    detail = f"{found['ours']:.2f} s against {found['peer']:.2f} s; total {found['total']:.3f}"
    where = f"{ranks} rank{'s' * (ranks > 1)}{', not pinned' * (not pinned)}"
    show(f"stock {method.upper()}, {where}: time", detail, found["ratio"], target)


def control():
    found = trainers.compare("grpo", 1, control=True)
    print(f"stock GRPO against itself, 1 rank: {found['ratio']:.3f}; total {found['total']:.3f}", flush=True)


def smollm():
    found = trainers.compare("smollm", 1, windows=2, launches=2, pinned=False)
    show("SmolLM2-135M DPO: time", f"{found['ours']:.1f} s against {found['peer']:.1f} s", found["ratio"], 1.01)
    detail = f"{found['ours_mib']:.0f} MiB against {found['peer_mib']:.0f} MiB"
    show("SmolLM2-135M DPO: peak memory", detail, found["ours_mib"] / found["peer_mib"], 1.02)


def packed():
    found = on(1, padding_free.measure)
    detail = f"{found['ours']:.2f}/s against {found['peer']:.2f}/s, {found['padding_share']:.0%} pad"
    show("bundled padding-free DPO: pairs a second", detail, found["ratio"], at_least=1.5)


def scale():
    few, many = (1e3 * value for value in on(1, recording.merging).values())
    show("merging 1,024 ranks: time over 128", f"{many:.1f} ms against {few:.1f} ms", many / few, 8)
    show("merging 1,024 ranks: milliseconds", "", many, 100)
    short, long = (on(1, recording.window_memory, count) / 2**10 for count in (10_000, 100_000))
    show("100,000 microbatches: memory over 10,000", f"{long:.0f} KiB against {short:.0f} KiB", long / short, 1.05)


def opening():
    found = report.measure()
    show("a report of 10,000 steps: seconds to open", "", found["open_seconds"], 3)
    print(found)


BENCHMARKS = {
    "recorder": recorder,
    # On 2 ranks DPO gains less when pinned, so both are shown.
    "dpo": lambda: (small("dpo", 2, 0.75, pinned=False), small("dpo", 2, 0.75), small("dpo", 1, 1.03)),
    "grpo": lambda: (small("grpo", 2, 1.03), small("grpo", 1, 1.03)),
    "control": control,
    "smollm": smollm,
    "padding-free": packed,
    "scale": scale,
    "report": opening,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(BENCHMARKS)}")
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
