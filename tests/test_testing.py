import pytest

from metricsbus.testing import assert_split_invariant

EXAMPLES = [{"x": float(n * n)} for n in range(7)]


def test_a_sound_metric_passes_and_gives_its_values():
    assert assert_split_invariant(lambda m, batch: m.mean("x", batch["x"]), EXAMPLES) == {"x": 13}


def test_each_key_that_depends_on_the_split_is_named():
    def record(metrics, batch):
        x = batch["x"]
        metrics.max("sound", x)
        metrics.mean("centred", (x - x.mean()).abs())
        metrics.sum("with_filler", x, per_example=False)

    with pytest.raises(AssertionError) as caught:
        assert_split_invariant(record, EXAMPLES)
    named = {line.split(":")[0].strip(): line for line in str(caught.value).splitlines()[1:-1]}
    assert named.keys() == {"centred", "with_filler"}
    assert "on 1 rank" in named["centred"] and "on 2 ranks" in named["with_filler"]


def test_recording_nothing_does_not_pass():
    with pytest.raises(AssertionError, match="recorded nothing"):
        assert_split_invariant(lambda metrics, batch: None, EXAMPLES)
