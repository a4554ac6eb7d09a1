import re
import sys
from unittest import mock

import pytest

from metricsbus.measures import declared
from metricsbus.observations.online import PolicyUpdate
from metricsbus.sinks.dashboard import build_workspace, save_workspace


def charts(kind):
    """The line charts in the specification that would be sent."""
    spec = build_workspace("team/project", kind)._to_model().spec.model_dump(by_alias=True, exclude_none=True)
    configs = [panel["config"] for part in spec["section"]["panelBankConfig"]["sections"] for panel in part["panels"]]
    return {config["chartTitle"]: config for config in configs if "xAxis" in config}


@pytest.mark.parametrize(("kind", "key"), [("dpo", "rewards/margins"), ("grpo", "reward")])
def test_a_chart_draws_train_beside_every_eval_set_on_the_trainers_axis(kind, key):
    found = charts(kind)
    assert {chart["xAxis"] for chart in found.values()} == {"train/global_step"}
    drawn = [f"train/{key}", f"eval/{key}", f"eval/a_{key}"]
    sliced = [f"eval/{key}/by_source/openai/gsm8k"]
    keys = [*drawn, *sliced, f"eval/{key}/stderr", f"train/stock/{key}", f"train/{key}_std"]
    assert [name for name in keys if re.search(found[key]["metricRegex"], name)] == drawn
    assert [name for name in keys if re.search(found[f"{key}/by_*"]["metricRegex"], name)] == sliced


def drawn_by(kind, key):
    return [title for title, chart in charts(kind).items() if re.search(chart.get("metricRegex", "^$"), key)]


def test_a_newly_declared_metric_gets_its_charts_in_its_own_kind_of_run(monkeypatch):
    metrics = [declared.Metric("policy/len>3+{}", PolicyUpdate, chart="Mine: together")]
    metrics += [declared.Metric("policy/b", PolicyUpdate, "max", chart="Mine: together")]
    metrics += [declared.Metric("~feeds_another", PolicyUpdate, chart="Mine")]
    monkeypatch.setitem(declared.FORMULAS, print, metrics)
    assert drawn_by("grpo", "train/policy/len>3+x") == drawn_by("grpo", "eval/policy/b") == ["together"]
    assert drawn_by("grpo", "train/policy/len>3+x/by_source/a") == ["policy/len>3+*/by_*"]
    assert drawn_by("dpo", "train/policy/b") == []
    sections = {section.name: section for section in build_workspace("team/project", "grpo").sections}
    assert [panel.title for panel in sections["Mine"].panels] == ["together"]
    assert next(iter(sections)) == "Reward" and list(sections)[-1] == "More"


@pytest.mark.parametrize(
    ("kind", "key", "title"),
    [
        ("dpo", "train/pairs/margin/p50", "pairs/margin/p*"),
        ("dpo", "train/time/backward", "parts of a step"),
        ("grpo", "train/rewards/format/mean", "rewards/*/mean"),
        ("grpo", "train/nonfinite/rewards/format/mean", "nonfinite/*"),
        ("grpo", "train/grad_norm", "grad_norm"),
    ],
)
def test_a_key_has_one_chart(kind, key, title):
    assert drawn_by(kind, key) == [title]


def test_saving_sends_one_view_to_the_project_and_returns_its_url(monkeypatch):
    from wandb_workspaces import workspaces

    sent = []

    def upsert(view):
        sent.append((view.entity, view.project, view.display_name))
        return {"upsertView": {"view": {"id": "1", "name": "nw-abc-v"}}}

    if hasattr(workspaces, "_api"):
        monkeypatch.setattr("wandb_workspaces.workspaces._api.upsert_view2", upsert)
        monkeypatch.setattr("wandb_workspaces.workspaces._api.app_url", lambda: "http://127.0.0.1")
    else:  # older releases
        monkeypatch.setattr("wandb_workspaces.workspaces.internal.upsert_view2", upsert)
        monkeypatch.setattr("wandb.Api", lambda: mock.Mock(client=mock.Mock(app_url="http://127.0.0.1")))
    assert save_workspace("team/project", "grpo") == "http://127.0.0.1/team/project?nw=abc"
    assert sent == [("team", "project", "metricsbus GRPO")]


@pytest.mark.parametrize("target", ["", "project", "/project", "team/", "a/b/c", "team/what?", "my team/p"])
def test_a_bad_target_shows_the_form(target):
    with pytest.raises(ValueError, match="ENTITY/PROJECT"):
        build_workspace(target, "dpo")


def test_a_bad_kind_lists_the_known_ones():
    with pytest.raises(ValueError, match="dpo or grpo; got 'ppo'"):
        build_workspace("team/project", "ppo")


def test_a_missing_package_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb_workspaces.workspaces", None)
    with pytest.raises(ImportError, match="pip install wandb-workspaces"):
        build_workspace("team/project", "dpo")
