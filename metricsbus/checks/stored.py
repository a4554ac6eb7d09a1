"""The training examples of a record, summed up for each prompt and step."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from metricsbus.checks.evidence import LOST, beta_in
from metricsbus.checks.falls import Scale
from metricsbus.checks.series import FIRST_STEPS, Series
from metricsbus.store.facts import Evaluation

if TYPE_CHECKING:
    from metricsbus.reader import Examples

TRAIN = "split = 'train'"
EVALUATION = "(split || ' ' || coalesce(evaluation, step::VARCHAR))"
_SHOWN, _QUOTED_LETTERS = 3, 70
#: Totals that differ by less than this share of their size differ only by rounding.
_ROUNDING = 1e-6
#: The columns of ``units`` that are no series.
_LABELS = ("step", "prompt", "slice", "size")


class StoredExamples:
    def __init__(self, examples: "Examples", kind: str) -> None:
        self.examples, self.kind, self.run = examples, kind, examples.run
        names = (cell for cell in examples.columns if cell.startswith("rewards/") and examples.ours(cell))
        #: SQL for the value of each reward function.
        self.functions = {cell.removeprefix("rewards/"): examples.number(cell) for cell in names}

    @cached_property
    def scores(self) -> dict[str, str]:
        """SQL for an example's ``reward``, and for whether it is ``right`` if that says something else."""
        number = self.examples.our_number
        if self.kind == "pairs" and self.examples.ours("chosen_score"):
            return {"reward": f"({number('chosen_score')} + {number('rejected_score')}) / 2"}
        if self.kind == "pairs":
            return {"reward": f"(sign({number('margin')}) + 1) / 2"}
        if self.kind != "rollouts":
            return {}
        rule, scores = self.run.correct, {"reward": number("reward")}
        if len(self.functions) > 1 and rule.function in self.functions:
            scores["right"] = self.functions[rule.function]
        elif len(self.functions) > 1 and rule.chosen:
            scores["right"] = self.examples.is_right
        return scores

    @cached_property
    def scales(self) -> dict[str, Scale]:
        """Without the highest and lowest half percent, so that a rare huge penalty does not set the scale."""
        scales = {}
        for name, value in self.scores.items():
            values = self.arrays(f"SELECT {value} AS value FROM examples WHERE {TRAIN} AND value IS NOT NULL")["value"]
            if len(values):
                low, high = np.quantile(values, [0.005, 0.995], method="nearest")
                low, high = (low, high) if high > low else (values.min(), values.max())
                scales[name] = Scale(float(low), float(high), float(values.clip(low, high).std()))
        return scales

    @cached_property
    def units(self) -> dict[str, np.ndarray]:
        """An item for each group or pair. A group that accumulation spreads over several steps has the first."""
        values = {
            name: f"CASE WHEN {self.scores[name]} IS NOT NULL THEN least(greatest({self.scores[name]}, "
            f"{scale.low!r}::DOUBLE), {scale.high!r}::DOUBLE) END"
            for name, scale in self.scales.items()
        }
        values |= {name: self.examples.our_number(name) for name in ("entropy", "kl")}
        labels = {"prompt": "hash(prompt_id)", "slice": f"hash({self.examples.identity('slice')})", "step": "step"}
        if self.kind == "rollouts":
            selected = {name: f"min({sql})" for name, sql in labels.items()} | self._of_groups(values)
        else:
            selected = labels | values | (self._of_pairs() if self.kind == "pairs" else {})
        listed = ", ".join(f"{sql} AS c{number}" for number, sql in enumerate(selected.values()))
        grouping = f"GROUP BY {self.examples.group}" if self.kind == "rollouts" else ""
        found = self.arrays(f"SELECT {listed} FROM examples WHERE {TRAIN} {grouping}")
        units = dict(zip(selected, found.values(), strict=True))
        for function in self.functions if self.kind == "rollouts" else ():
            units[LOST + function] = _lost(units, units[f"unscored/{function}"])
        return units

    @cached_property
    def evaluations(self) -> dict[str, Evaluation]:
        """Those that have examples, in order, by their value of ``EVALUATION``. An import knows only their steps."""
        found = self.examples.rows(f"""
            SELECT {EVALUATION} AS key, split, evaluation, min(step) AS step FROM examples WHERE NOT {TRAIN}
            GROUP BY ALL ORDER BY step, min(example_id)
        """)
        known = self.run.evaluations
        return {
            row["key"]: known.get(row["evaluation"]) or Evaluation(row["split"], row["step"], row["step"])
            for row in found
            # One that has no log yet is still running, or was cut short.
            if row["evaluation"] in known or not known
        }

    def series(self) -> dict[str, Series]:
        steps = self.units["step"]
        series = {name: Series.of_units(steps, values) for name, values in self.units.items() if name not in _LABELS}
        if self.kind == "rollouts" and len(steps):
            series |= self._sameness(np.sort(steps))
        return {name: one for name, one in series.items() if len(one)}

    def arrays(self, query: str, **values: Any) -> dict[str, np.ndarray]:
        """NULL is NaN."""
        table = self.examples.table(query, **values)
        return {name: table[name].to_numpy() for name in table.column_names}

    def pick(self, where: str, first: int, last: int | None, order: str) -> list[dict[str, Any]]:
        """Examples of different prompts. In the SQL, ``{cell}`` stands for one of our numbers."""
        cells = _OurNumbers(self.examples)
        steps = f"step >= {first}" + ("" if last is None else f" AND step <= {last}")
        found = self.examples.rows(f"""
            SELECT example_id, step, prompt_id FROM examples WHERE {TRAIN} AND {steps} AND ({where.format_map(cells)})
            ORDER BY {order.format_map(cells)}, example_id LIMIT 64
        """)
        by_prompt = {row["prompt_id"] or row["example_id"]: row for row in reversed(found)}
        return self.with_notes([row for row in found if row in by_prompt.values()][:_SHOWN])

    def with_notes(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Adds the end of each one's text, where the run kept that."""
        cell = "chosen" if self.kind == "pairs" else "completion"
        texts = self.examples.texts([cell], [row["example_id"] for row in rows])
        for row in rows:
            if (text := texts.get(row["example_id"], {}).get(cell)) is not None:
                row["note"] = f"{cell} {quote(text)}"
        return rows

    def _of_groups(self, values: Mapping[str, str]) -> dict[str, str]:
        number = self.examples.our_number
        reward, advantage = number("reward"), number("advantage")
        means = {**values, "length": number("length")}
        if self.examples.ours("finish_reason"):
            means["cut"] = f"({self.examples.text('finish_reason')} = 'length')::DOUBLE"
        for name, value in self.functions.items():
            weight = self.run.rewards[name].weight if name in self.run.rewards else 1.0
            means |= {
                f"unscored/{name}": f"({value} IS NULL)::DOUBLE",
                f"paid/{name}": f"{weight!r} * coalesce({value}, 0)",
            }
        selected = {name: f"avg({value})" for name, value in means.items()} | {"size": "count(*)"}
        if self.examples.ours("reward"):
            # Where each function is normalised by itself, equal totals can have different advantages.
            differ = f"max({reward}) - min({reward}) > {_ROUNDING} * max(abs({reward}))"
            selected["varies"] = f"coalesce({differ} OR max({advantage}) - min({advantage}) > 0.1, false)::DOUBLE"
            selected["unscored"] = f"avg(({reward} IS NULL)::DOUBLE)"
        return selected

    def _of_pairs(self) -> dict[str, str]:
        number = self.examples.our_number
        chosen, rejected, margin = number("chosen_reward"), number("rejected_reward"), number("margin")
        lengths = number("chosen_length"), number("rejected_length")
        gap = f"CASE WHEN {margin} IS NOT NULL THEN {lengths[0]} - {lengths[1]} END"
        selected = {
            "chosen_reward": chosen,
            "rejected_reward": rejected,
            "chosen_below": f"({chosen} < 0)::DOUBLE",
            "margin": margin,
            "length_gap": gap,
            "margin_plus_gap": f"{margin} + {gap}",
            "length": f"({lengths[0]} + {lengths[1]}) / 2",
            "sides_cut": f"({self.sides_cut})::DOUBLE",
        }
        if beta := beta_in(self.run.config.get("args") or {}):
            gaps = [
                f"abs({reward}) / sqrt(greatest({length}, 1))"
                for reward, length in zip((chosen, rejected), lengths, strict=True)
            ]
            selected["reference_gap"] = f"CASE WHEN step = 1 THEN ({' + '.join(gaps)}) / {2 * beta!r} END"
        return selected

    @property
    def sides_cut(self) -> str:
        """SQL for whether ``max_length`` has left the two sides of a pair the same."""
        number = self.examples.our_number
        if self.examples.ours("same_tokens"):
            return f"{number('same_tokens')} * {number('truncated')} > 0"
        if not self.run.config.get("args", {}).get("max_length"):
            return "NULL"
        # Without those cells, the same tokens show as rewards that are equal and not 0.
        length = number("chosen_length")
        is_tied = f"CASE WHEN {number('chosen_reward')} != 0 OR {length} = 0 THEN {number('margin')} = 0 END"
        return f"({is_tied}) AND CASE WHEN ({is_tied}) IS NOT NULL THEN {length} = {number('rejected_length')} END"

    def _sameness(self, steps: np.ndarray) -> dict[str, Series]:
        """``same_text`` in the first steps, and ``one_text`` in the last."""
        number = self.examples.our_number
        # Without text, completions with the same length and the same entropy are taken to be the same.
        text = (
            f"coalesce({self.examples.text('completion')}, {number('length')} || ' ' || round({number('entropy')}, 5))"
        )
        copies = f"""
            SELECT {self.examples.group} AS unit, min(step) AS step, hash({text}) AS text, count(*) AS copies
            FROM examples WHERE {TRAIN} AND step BETWEEN $first AND $last AND {text} IS NOT NULL GROUP BY ALL
        """
        early = self.arrays(
            f"""
            SELECT min(step) AS step, sum(copies * (copies - 1)) / (sum(copies) * (sum(copies) - 1)) AS same
            FROM ({copies}) GROUP BY unit HAVING sum(copies) > 1
            """,
            first=int(steps[0]),
            last=int(steps[0]) + FIRST_STEPS - 1,
        )
        late = self.arrays(
            f"SELECT sum(copies)::DOUBLE AS copies FROM ({copies}) GROUP BY text",
            first=int(steps[-16:][0]),
            last=int(steps[-1]),
        )["copies"]
        series = {"same_text": Series.of_units(early["step"], early["same"].astype(float))}
        if len(late) and len(steps) >= 4:
            series["one_text"] = Series.of_units(steps[-1:], np.array([(late**2).sum() / late.sum() ** 2]))
        return series


class _OurNumbers(dict[str, str]):
    def __init__(self, examples: "Examples") -> None:
        self._examples = examples

    def __missing__(self, cell: str) -> str:
        return f"({self._examples.our_number(cell)})"


def literal(sql: str) -> str:
    """For SQL with a user's names in it, on its way to :meth:`StoredExamples.pick`."""
    return sql.replace("{", "{{").replace("}", "}}")


def quote(text: str) -> str:
    """Its end, where the answer is."""
    return repr(text) if len(text) <= _QUOTED_LETTERS else f"...{text[-_QUOTED_LETTERS:]!r}"


def _lost(units: Mapping[str, np.ndarray], unscored: np.ndarray) -> np.ndarray:
    """A function that is meant for one source skips the same prompts every time, and leaves them to another."""
    is_meant = np.isin(units["prompt"], units["prompt"][unscored < 1])
    return np.where(is_meant, unscored, units.get("unscored", 0.0))
