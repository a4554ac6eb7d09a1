"""A real ``metricsbus view`` process, asked over HTTP."""

import http.client
import json
import shutil
import socket
from urllib.parse import urlencode, urlsplit

import pytest

from metricsbus.cli import main
from tests.viewer.pages import served
from tests.viewer.runs import exact, example, record


def run_in(folder):
    examples = [example(1, prompt=f"prompt {n}", completion="100% _sure_", reward=float(n)) for n in range(3)]
    return record(folder, [(1, "train", exact(3, reward=1.0))], examples)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "private.txt").write_text("not part of a run")
    runs = [run_in(folder / name) for name in ("kept", "changing")]
    before = files_of(runs[0])
    with served(*runs) as process:
        process.runs = runs
        yield process
    assert files_of(runs[0]) == before and process.returncode == 130


def get(server, target, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", urlsplit(server.url).port, timeout=60)
    connection.request(method, target, headers=headers)
    response = connection.getresponse()
    status, text = response.status, response.read().decode()
    connection.close()
    return status, text


def ask(server, question, **details):
    return get(server, f"/api/{question}?{urlsplit(server.url).query}&{urlencode({'details': json.dumps(details)})}")


def total(server, **query):
    status, text = ask(server, "examples", run=0, table="examples", **query)
    assert status == 200, text
    return json.loads(text)["total"]


def test_it_prints_a_loopback_address_with_a_token_and_the_ssh_line(server):
    url = urlsplit(server.url)
    assert url.hostname == "127.0.0.1" and len(url.query.removeprefix("token=")) >= 32
    assert f"ssh -L {url.port}:127.0.0.1:{url.port} " in server.printed


def test_it_refuses_a_request_without_the_token_or_for_another_host(server):
    query = urlsplit(server.url).query
    for path in ("/", "/plotly.js", "/api/runs"):
        assert [get(server, f"{path}?{given}")[0] for given in ("", "token=", "token=%C3%A9", query[:-1])] == [403] * 4
        assert get(server, f"{path}?{query}")[0] == get(server, f"{path}?{query}", Host="localhost:1")[0] == 200
        assert get(server, f"{path}?{query}", Host="viewer.example")[0] == 400
        assert get(server, f"{path}?{query}", "POST")[0] == 405


def test_it_serves_nothing_but_its_runs(server):
    query = urlsplit(server.url).query
    for path in ("/private.txt", "/../private.txt", "/api/../private.txt", "/api/%2e%2e%2fprivate.txt", "/page.html"):
        assert get(server, f"{path}?{query}")[0] == 404
    assert [ask(server, "summary", run=run)[0] for run in (0, 2, -1, str(server.runs[0]))] == [200, 400, 400, 400]
    assert ask(server, "summary", path="..")[0] == ask(server, "_run")[0] == 400


def test_what_looks_like_sql_or_a_pattern_is_only_a_value(server):
    for text in ("' OR 1=1 --", '" OR true --', "$v0", "?", ".*", "\0", "\ud800"):
        assert total(server, search=text, within=["completion", text]) == 0
        assert total(server, where=[[text, "=", "1"]]) == total(server, where=[["prompt", "=", text]]) == 0
        assert (
            total(server, splits=[text]) == total(server, id=text) == total(server, where=[["reward", "<", text]]) == 0
        )
        assert total(server, sort=text) == 3
    assert total(server, search="0% _S", within=["completion"]) == 3
    for query in ({"where": [["reward", "> 0 OR", "1"]]}, {"sql": "SELECT 1"}, {"limit": 10**6}, {"finding": "true"}):
        assert ask(server, "examples", run=0, table="examples", **query)[0] == 400


def test_a_run_that_is_damaged_or_removed_while_it_is_served_is_named(server):
    [part] = (server.runs[1] / "metricsbus/examples").iterdir()
    part.write_bytes(part.read_bytes()[:-50])
    assert ask(server, "examples", run=1, table="examples")[0] == 200
    assert f"{part} is damaged" in str(ask(server, "summary", run=1)[1])
    shutil.rmtree(server.runs[1])
    assert "no metricsbus record" in ask(server, "summary", run=1)[1]
    assert ask(server, "runs")[0] == 200 and total(server) == 3


def test_a_taken_port_and_a_missing_run_are_named(tmp_path, capsys):
    run = run_in(tmp_path / "run")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert main(["view", str(run), "--port", port]) == 1
    assert f"port {port} is taken" in capsys.readouterr().err
    assert main(["view", str(tmp_path / "nowhere")]) == 1
    assert "no metricsbus record in" in capsys.readouterr().err
