"""What ``metricsbus import`` prints: what it read, and what it decided that the files do not say."""

import shlex
from pathlib import Path

from metricsbus.analysis.importing.convert import Imported
from metricsbus.analysis.importing.forms import Form
from metricsbus.analysis.text import counted, safe


def lines_of(found: Imported, output: Path) -> list[str]:
    rewards, form = found.rewards, found.form
    paid = {name: weight for name, weight in rewards.weights.items() if weight}
    total = " + ".join(name if weight == 1 else f"{weight:g} x {name}" for name, weight in paid.items()) or "0"
    if rewards.total is not None and rewards.total not in paid:
        total = f"{rewards.total}, which is {total} up to a constant"
    counts = f"{counted(found.completions, 'completion')} in {counted(found.groups, 'group')}"
    lines = [
        f"Imported {counts} from {counted(found.steps, 'step')} of {form.program}, as the split {found.split}.",
        _columns(form, found.split),
        f"The total reward is {total}. Change that with --rewards.",
        f"A completion is right if {rewards.correct or 'the total reward'} is above 0. Change that with --correct.",
    ]
    if unpaid := [name for name in rewards.weights if name not in paid]:
        lines.append(f"These are kept as rewards with a weight of 0: {', '.join(unpaid)}.")
    lines += [f"Warning: a column was not taken as a reward. {sentence}" for sentence in found.passed_over]
    if found.no_rewards:
        lines.append(
            f"The advantages show that these are no rewards, so they are columns: {', '.join(found.no_rewards)}."
        )
    if found.padding:
        lines.append(f"Left out {counted(found.padding, 'row')} that only padded a batch.")
    if found.earlier_outputs:
        lines.append(f"Left out {counted(found.earlier_outputs, 'row')} that came before a session's last output.")
    if found.unscored:
        lines.append(f"No finite reward was found for {counted(found.unscored, 'completion')}.")
    if form.advantage is None:
        lines.append("The files hold no advantages, so they were worked out from the total reward as GRPO does.")
    if found.contradictions:
        lines.append(
            f"Warning: in {counted(found.contradictions, 'group')} the files' advantages do not follow this total. "
            "If the run had weights, or a column is no reward, import again with --rewards NAME=WEIGHT ..."
        )
    if found.repeats:
        lines.append(f"Left out {counted(found.repeats, 'step')} that only repeated the rollouts of the step before.")
    if form.program == "TRL":
        lines.append("TRL saves only the last batch before each log, which after an evaluation is the evaluation's.")
    return [*map(safe, lines), f"Next: metricsbus check {safe(shlex.quote(str(output)))}"]


def _columns(form: Form, split: str) -> str:
    texts = f"The prompt is {form.prompt}, and the completion is {form.completion}."
    if form.prompt == form.completion:
        texts = f"The prompt is what {form.prompt} holds before the model's first turn, and the completion is the rest."
    step = f"The step is {form.step}." if form.step else "There is no step; name its column with --step."
    if form.step is None and split != "train":
        step += " All rows are one evaluation, which check reads only with --split train."
    if form.step is None and form.steps_in_names:
        step = "The step is the number in each file's name."
    return f"{texts} {step} A group is a step's rows of one {form.group or 'prompt'}."
