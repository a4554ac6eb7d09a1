"""SFT in TRL 0.22 to 0.24."""

from dataclasses import replace
from typing import Any

from metricsbus.adapters.offline import SFT
from metricsbus.observations.offline import HiddenSupervised, Supervised


class LegacySFT(SFT):
    needs = ("_metrics", "completion_only_loss")

    def _seen(self, inputs: dict[str, Any], outputs: list[Any]) -> Supervised | HiddenSupervised:
        # The trainer's entropy takes in the prompt, and what follows the last token. So its own value stands.
        seen = super()._seen(inputs, outputs)
        return replace(seen, tokens=replace(seen.tokens, entropy=None))
