"""The recipe's notebook in a real kernel, and its report in a real browser."""

import copy
import json
import pickle
from pathlib import Path

import pytest

import metricsbus
from metricsbus.viewer import notebook
from tests.analysis.made import group, printed, run_of
from tests.viewer.pages import settle

NOTEBOOK = Path(__file__).parents[2] / "integrations/check_a_run.ipynb"


@pytest.mark.slow
def test_the_notebook_names_its_fault_and_shows_a_page_that_works_inside_a_sandbox(browser, tmp_path):
    import nbclient
    import nbformat

    book = nbformat.read(NOTEBOOK, 4)
    nbclient.execute(book, cwd=str(tmp_path), timeout=300)
    verdict, names, _, report = (cell.outputs[-1].data for cell in book.cells[4:] if cell.cell_type == "code")
    assert "1. truncation, from step 1" in verdict["text/plain"] and names["text/plain"] == "['truncation']"

    (host := tmp_path / "host.html").write_text(f"<!doctype html><meta charset=utf-8>{report['text/html']}")
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.goto(host.as_uri())
    frame = settle(page.frames[1])
    assert "step 10, finished" in frame.locator("header").text_content()
    problem = frame.locator(".problem")
    assert problem.text_content().startswith("truncation, from step 1")
    problem.locator("a").first.click()
    frame.wait_for_function("location.hash.startsWith('#example?')")
    assert " = " in f"{settle(frame).locator('main').inner_text()} ".replace("\n", " ")
    assert frame.evaluate("() => { try { return parent.document.title } catch { return 'sandboxed' } }") == "sandboxed"
    assert page.url == host.as_uri() and errors == []
    page.close()


def test_results_print_as_their_commands_screens_and_are_plain_data(tmp_path, capsys):
    run_of(run := tmp_path / "run", [group(f"p{n}", step, [0.0, 1.0]) for n in range(4) for step in (1, 2)])
    results = {
        ("check", run): metricsbus.check(run),
        ("explain", run): metricsbus.explain(run),
        ("compare", f"{run}@1", run): metricsbus.compare(f"{run}@1", run),
    }
    for command, result in results.items():
        assert f"{result}\n" == printed(capsys, *command)
        assert json.loads(json.dumps(result)) == json.loads(printed(capsys, *command, "--json"))
        assert type(pickle.loads(pickle.dumps(result))) is dict and copy.deepcopy(result) == result


def test_a_report_too_large_for_a_cell_says_what_to_do(tmp_path, monkeypatch):
    run_of(tmp_path, [group("p", 1, [0.0, 1.0])])
    report = metricsbus.report(tmp_path)
    assert report._repr_html_().startswith("<iframe") and report["html"].startswith("<!doctype html>")
    monkeypatch.setattr(notebook, "MAX_BYTES", 2**20)
    assert "a cell shows 1 at most" in report._repr_html_()
