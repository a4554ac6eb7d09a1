"""The commands' advice in the page's words."""

import re

_PLACES = {
    "metricsbus explain": "“What it is learning”",
    "metricsbus compare": "the Compare tab",
    "metricsbus prompts": "the Prompts tab",
    "--split": "the Split menu",
    "--metric": "the Metric menu",
    "import --correct": "the import command",
}
_MENTION = re.compile(f"`?({'|'.join(_PLACES)})\\b`?")


def for_page(sentences: str) -> str:
    """Names the part of the page that does a command's or a flag's job."""
    return _MENTION.sub(lambda mention: _PLACES[mention[1]], sentences)
