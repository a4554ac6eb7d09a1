"""`python -m tests.benchmarks [NAME ...]`: the figures of training's cost, each beside its peer and its target.

The store, the commands, the viewer and the GPU have modules of their own, such as `python -m tests.benchmarks.store`.
"""

import sys

import tests.conftest  # noqa: F401
from tests.benchmarks import attribution, calls, fsdp, padding_free, recording, trainers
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


def smollm(method):
    found, name = trainers.compare(f"smollm-{method}", 1, windows=2, launches=2, pinned=False), method.upper()
    detail = f"{found['ours']:.1f} s against {found['peer']:.1f} s; total {found['total']:.3f}"
    show(f"SmolLM2-135M {name}: time", detail, found["ratio"], 1.01)
    detail = f"{found['ours_mib']:.0f} MiB against {found['peer_mib']:.0f} MiB"
    show(f"SmolLM2-135M {name}: peak memory", detail, found["ours_mib"] / found["peer_mib"], 1.02)


def parts():
    found = on(1, attribution.smollm)
    detail = f"{found['other']:.3f} s of {found['step']:.2f} s in other"
    show("SmolLM2-135M GRPO: share in named parts", detail, 1 - found["other"] / found["step"], at_least=0.95)
    for ranks, keys in ((1, ("data", "rewards/vowels", "optimizer")), (2, ("wait",))):
        usual = on(ranks, attribution.planted, None)
        for key in keys:
            rise = on(ranks, attribution.planted, key)[key] - usual[key]
            detail = f"rose by {rise:.3f} s of {attribution.DELAY:g} s"
            show(f"a planted delay in time/{key}: error", detail, abs(rise / attribution.DELAY - 1), 0.1)


def packed():
    found = on(1, padding_free.measure)
    detail = f"{found['ours']:.2f}/s against {found['peer']:.2f}/s, {found['padding_share']:.0%} pad"
    show("bundled padding-free DPO: pairs a second", detail, found["ratio"], at_least=1.5)


def sharded():
    for way, found in fsdp.measure().items():
        show(f"FSDP2, {way}: bytes a rank over DDP", "", found["ratio"], 0.6)


def scale():
    few, many = (1e3 * value for value in on(1, recording.merging).values())
    show("merging 1,024 ranks: time over 128", f"{many:.1f} ms against {few:.1f} ms", many / few, 8)
    show("merging 1,024 ranks: milliseconds", "", many, 100)
    short, long = (on(1, recording.window_memory, count) / 2**10 for count in (10_000, 100_000))
    show("100,000 microbatches: memory over 10,000", f"{long:.0f} KiB against {short:.0f} KiB", long / short, 1.05)
    (few, _), (many, mib) = (on(1, recording.histograms, keys) for keys in (500, 5_000))
    show("5,000 histogram keys: time over 500", f"{many:.2f} s against {few:.2f} s; {mib:.0f} MiB", many / few, 11)


BENCHMARKS = {
    "recorder": recorder,
    # On 2 ranks DPO can gain less when pinned, so both are shown.
    "dpo": lambda: (small("dpo", 2, 0.8, pinned=False), small("dpo", 2, 0.8), small("dpo", 1, 1.06)),
    "grpo": lambda: (small("grpo", 2, 1.08), small("grpo", 1, 1.06)),
    "calls": calls.main,
    "control": control,
    "smollm": lambda: (smollm("dpo"), smollm("grpo")),
    "time": parts,
    "padding-free": packed,
    "fsdp": sharded,
    "scale": scale,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(BENCHMARKS)}")
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
