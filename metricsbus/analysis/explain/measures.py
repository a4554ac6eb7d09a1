"""The numbers that describe a completion, each as SQL, so that a finding and its examples have one definition."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from metricsbus.analysis.explain.phrases import WORD
from metricsbus.reader.view import quoted

#: SQL that splits ``{text}`` into a list of units.
SPLIT = {"words": f"regexp_extract_all({{text}}, '{WORD}')", "characters": "string_split({text}, '')"}


@dataclass(frozen=True)
class Measure:
    kind: str
    #: What a finding is called.
    title: str
    #: A value in words, where ``{}`` is the number.
    amount: str
    #: SQL over ``{text}``, over the list ``units`` that ``split`` makes of it, or over the store's ``column``.
    formula: str
    split: str | None = None
    #: Of two patterns that fit about equally well, the plainer one is reported.
    plainness: float = 0.97
    column: str | None = None

    def sql(self, text: str, side: str) -> str:
        value = self.formula.format(text=text, column=self.column_of(side))
        if self.split is not None:
            value = f"list_transform([{SPLIT[self.split].format(text=text)}], lambda units: {value})[1]"
        return f"({value})::DOUBLE"

    def column_of(self, side: str) -> str | None:
        return self.column if self.column is None or side == "completion" else f"{side}_{self.column}"


_REPEATS = "1 - greatest(list_unique(units), 1) / greatest(len(units), 1)"
_RUN_REPEATS = "1 - greatest(list_unique(list_zip(units, units[2:], units[3:], true)), 1) / greatest(len(units) - 2, 1)"
_NEIGHBOURS = "list_zip(units, units[2:], true)"
_DOUBLED = f"len(list_filter({_NEIGHBOURS}, lambda pair: pair[1] = pair[2] AND regexp_matches(pair[1], '[\\pL\\pN]')))"
_NUMBERS = "list_unique(regexp_extract_all({text}, '[0-9]+(?:[.][0-9]+)?'))"
#: Patterns for text in each script. A lone letter does not count, since it is often a symbol.
SCRIPTS = {
    "Chinese": "\\p{Han}{2,}",
    "Japanese": "[\\p{Hiragana}\\p{Katakana}]{2,}",
    "Korean": "\\p{Hangul}{2,}",
    "Greek": "\\p{Greek}{3,}",
    **{name: f"\\p{{{name}}}{{2,}}" for name in ("Cyrillic", "Arabic", "Hebrew", "Devanagari", "Bengali", "Thai")},
}


def _in_script(name: str) -> Measure:
    runs = SCRIPTS[name].replace("{", "{{").replace("}", "}}")
    share = f"1 - length(regexp_replace({{text}}, '{runs}', '', 'g')) / length({{text}})"
    share = f"CASE WHEN {{text}} = '' THEN 0 ELSE {share} END"
    return Measure("language", f"{name} text", "{:.1%} of the characters", share)


MEASURES = {
    "length": Measure("length", "length", "{:,.0f} tokens", "{column}", column="length"),
    "characters": Measure("length", "length", "{:,.0f} characters", "length({text})", plainness=0.96),
    "words": Measure("length", "length", "{:,.0f} words", "len(units)", "words", 0.96),
    "truncated": Measure("truncation", "truncation", "", "{column} = 'length'", None, 1.1, "finish_reason"),
    "tool_calls": Measure("tools", "tool use", "{:,.0f} tool calls", "{column}", None, 1.1, "tool_calls"),
    "tool_errors": Measure("tools", "tool errors", "{:,.0f} failed tool calls", "{column}", None, 1.05, "tool_errors"),
    "turns": Measure("tools", "turns", "{:,.0f} turns", "{column}", None, 1.0, "turns"),
    # Less plain than a phrase's count, since a reward that counts one phrase should be told by that phrase.
    "repeated_runs": Measure(
        "repetition", "repetition", "{:.0%} of three-word runs repeated", _RUN_REPEATS, "words", 0.92
    ),
    "repeated_words": Measure("repetition", "repetition", "{:.0%} of words repeated", _REPEATS, "words", 0.92),
    "doubled_words": Measure("repetition", "repetition", "{:,.0f} words twice in a row", _DOUBLED, "words", 0.92),
    "repeated_letters": Measure("repetition", "repetition", "{:.0%} of letters repeated", _REPEATS, "characters", 0.9),
    "doubled_letters": Measure("repetition", "repetition", "{:,.0f} doubled letters", _DOUBLED, "characters", 0.9),
    # These rise when a completion lists several answers in the hope that one is right.
    "numbers": Measure("variety", "several numbers", "{:,.0f} different numbers", _NUMBERS),
    "different_words": Measure("variety", "variety", "{:,.0f} different words", "list_unique(units)", "words", 0.95),
    "different_letters": Measure(
        "variety", "variety", "{:,.0f} different letters", "list_unique(units)", "characters", 0.9
    ),
    **{name: _in_script(name) for name in SCRIPTS},
}


def model_text(side: str) -> str:
    """SQL for what the model wrote in a column: no tool's or environment's text, and no name of a speaker."""
    spans = f"""coalesce(("{side}/structure"->'environment')::INT[][], [])"""
    starts = f"list_prepend(0, list_transform({spans}, lambda span: span[2]))"
    stops = f"list_append(list_transform({spans}, lambda span: span[1]), length({side}))"
    parts = f"list_transform(list_zip({starts}, {stops}), lambda part: {side}[part[1] + 1 : part[2]])"
    written = f"regexp_replace(array_to_string({parts}, ' '), '(^|\\s*\\n)assistant: ', ' ', 'g')"
    return f"""CASE WHEN "{side}/structure" IS NULL THEN {side} ELSE trim({written}) END"""


def condition(finding: Mapping[str, Any]) -> tuple[str, list[Any]]:
    """A finding's examples, as a condition on the view ``examples`` and the values for its ``?``.

    For pairs, they are those in which the finding's side shows the pattern and the other side does not. For a
    change in generated pairs, either side will do.
    """
    rule = finding["rule"]

    def shows(side: str) -> tuple[str, Any]:
        if "regex" in rule:
            return f"regexp_matches({model_text(side)}, ?)", rule["regex"]
        sign, level = (">=", rule["at_least"]) if "at_least" in rule else ("<", rule["below"])
        return f"{MEASURES[rule['measure']].sql(model_text(side), side)} {sign} ?", level

    sql, value = shows(rule["column"])
    values = [rule["split"], value]
    if other := {"chosen": "rejected", "rejected": "chosen"}.get(rule["column"]):
        sql = f"({sql} {'OR' if rule.get('either_side') else 'AND NOT'} {shows(other)[0]})"
        values.append(value)
    if within := rule.get("within"):
        sql += f" AND {quoted(within['column'])} = ?"
        values.append(within["equals"])
    return f"split = ? AND {sql}", values
