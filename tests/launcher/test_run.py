import json
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from metricsbus.cli import main
from tests.support import oracle, stock, tiny
from tests.support.ranks import free_port
from tests.support.runs import assert_has, lines

RUN = [sys.executable, "-m", "metricsbus", "run"]
SCRIPT, BIN = str(Path(__file__).with_name("script.py")), Path(sysconfig.get_path("scripts"))


def run(folder, *arguments, status=0, stdin=None, **variables):
    options = {"cwd": folder, "env": os.environ | variables, "input": stdin, "timeout": 400}
    done = subprocess.run([*RUN, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    return done


def means(folder):
    [log] = lines(folder, split="eval")
    return {key: value for key, value in log["metrics"].items() if key.startswith("eval_x")}


BY_SOURCE = {"eval_x": 7, "eval_x/by_source/odd": 7, "eval_x/by_source/even": 7}


def test_every_trainer_gets_the_options_and_one_with_a_bus_keeps_its_own(tmp_path):
    run(tmp_path, "--slice-by", "source", "--", sys.executable, SCRIPT, "own")
    for name in ("first", "second", "mixin"):
        assert means(tmp_path / name) == pytest.approx(BY_SOURCE)
    for name in ("given", "added", "mixin added"):
        assert sorted(means(tmp_path / name).values()) == pytest.approx([3.5, 7, 10])


def test_arguments_input_and_exit_status_pass_through(tmp_path):
    program = "import sys; print(sys.argv[1:], input()); sys.exit(42)"
    done = run(tmp_path, "--", sys.executable, "-c", program, "--", "--audit", "a b", "$HOME", status=42, stdin="typed")
    assert done.stdout == "['--', '--audit', 'a b', '$HOME'] typed\n" and done.stderr == ""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_reaches_the_command(number):
    program = f"import signal, sys, time; signal.signal({int(number)}, lambda *_: sys.exit(7)); print(); time.sleep(60)"
    with subprocess.Popen([*RUN, "--", sys.executable, "-uc", program], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == 7


@pytest.mark.parametrize("name", ["TERM", "PIPE"])
def test_a_command_that_dies_of_a_signal_is_seen_to(name, tmp_path):
    run(tmp_path, "sh", "-c", f"kill -{name} $$", status=-signal.Signals[f"SIG{name}"])


@pytest.mark.parametrize("nested", [[], [*RUN, "--"]])
def test_the_users_sitecustomize_runs_once_and_nothing_heavy_is_loaded(nested, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; MINE = True; sys.runs = getattr(sys, 'runs', 0) + 1")
    program = (
        "import sitecustomize, sys; print(sitecustomize.MINE, sys.runs, {'torch', 'numpy'} & set(sys.modules), "
        "[path for path in sys.path if 'launcher' in path])"
    )
    paths = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    done = run(tmp_path, "--", *nested, sys.executable, "-c", program, PYTHONPATH=paths)
    assert (done.stdout, done.stderr) == ("True 1 set() []\n", "")


def stand_in_transformers(folder):
    """A program that says whether its Trainer was changed, without the seconds that the real import takes."""
    (folder / "transformers").mkdir()
    (folder / "transformers/__init__.py").touch()
    (folder / "transformers/trainer.py").write_text("class Trainer:\n    def __init__(self): pass")
    return "from transformers.trainer import Trainer; print(hasattr(Trainer.__init__, '__wrapped__'))"


def test_a_script_that_sets_pythonpath_anew_is_reached_and_without_the_command_nothing_is(tmp_path):
    command = [sys.executable, "-c", stand_in_transformers(tmp_path)]
    assert run(tmp_path, "--", "env", "PYTHONPATH=.", *command).stdout == "True\n"
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "False\n"


def test_a_python_without_metricsbus_says_so_and_runs(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    program = "import sys; sys.path[:] = [p for p in sys.path if p not in sys.argv]; " + stand_in_transformers(tmp_path)
    given = os.environ.get("PYTHONPATH", "-").split(os.pathsep)
    done = run(tmp_path, "--", tmp_path / "other/bin/python", "-c", program, *given)
    assert done.stdout == "False\n" and f"not installed for {tmp_path}/other/bin/python" in done.stderr


@pytest.mark.parametrize(
    ("name", "status", "said"), [("train.py", 127, "Put python before"), ("./data", 126, "denied")]
)
def test_a_command_that_cannot_start_gets_a_shells_status(name, status, said, tmp_path):
    (tmp_path / "data").touch()
    assert said in run(tmp_path, "--", name, status=status).stderr


@pytest.fixture
def started(monkeypatch):
    """The options of each command that would have been started."""
    found = []
    monkeypatch.setattr(signal, "signal", lambda *args: None)
    monkeypatch.setattr(os, "execvpe", lambda _, command, env: found.append(json.loads(env["METRICSBUS_RUN"])))
    return found


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", {}),
        ("--keep none --disk-budget-gb 0.5", {"keep": None, "disk_budget_gb": 0.5}),
        ("--directory run7", {"directory": os.path.abspath("run7")}),
        ("--keep numbers --audit --console", {"keep": "numbers", "audit": True, "console": True}),
        ("--max-samples 0 --max-chars 9 --no-resume", {"max_samples": 0, "max_chars": 9, "resume": False}),
        ("--columns a,b c --columns d --correct e", {"columns": ["a", "b", "c", "d"], "correct": "e"}),
        ("--diagnostics none --alerts none", {"diagnostics": False, "alerts": False}),
        ("--diagnostics groups --stop-on nonfinite", {"diagnostics": ["groups"], "stop_on": ["nonfinite"]}),
        ("--alerts kl_spike=20 no_signal=off", {"alerts": {"kl_spike": 20, "no_signal": None}}),
    ],
)
def test_flags_are_the_buss_options(given, expected, started):
    main(["run", *given.split(), "--", "true"])
    assert started == [expected]


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ("--max-samples -1 -- true", "max_samples"),
        ("--disk-budget-gb -1 -- true", "disk_budget_gb"),
        ("--diagnostics grups -- true", "grups"),
        ("--stop-on never -- true", "never"),
        ("--alerts kl_spike -- true", "NAME=NUMBER"),
        ("--audit --", "give a command"),
        ("--columns a python train.py", "give a command after --"),
    ],
)
def test_a_bad_option_is_refused_before_the_command_starts(given, named, started, capsys):
    assert main(["run", *given.split()]) == 1
    assert named in capsys.readouterr().err and not started


@pytest.mark.parametrize(
    ("command", "is_told"),
    [
        ("/opt/bin/mpirun -H a,b python train.py", True),
        ("ray job submit -- python train.py", True),
        ("srun --export=NONE python train.py", True),
        ("srun --export ALL,A=1 python train.py", False),
        ("mpirun -H a,b metricsbus run -- python train.py", False),
        ("deepspeed --hostfile hosts train.py", False),
    ],
)
def test_a_launcher_that_may_lose_the_bus_is_named_with_the_way_out(command, is_told, started, capsys):
    main(["run", "--", *command.split()])
    assert started == [{}] and ("... metricsbus run -- python" in capsys.readouterr().err) == is_told


#: Runs pdsh's command here, as ssh would elsewhere: in a shell that has none of our variables.
FAKE_PDSH = """#!/bin/sh
shift 5
exec env -i PATH="$PATH" DS_ACCELERATOR=cpu GLOO_SOCKET_IFNAME=lo sh -c "$(echo "$*" | sed s/%n/0/)"
"""


@pytest.mark.slow
@pytest.mark.trl_latest
def test_the_ranks_that_deepspeed_starts_through_pdsh_get_the_bus(tmp_path):
    overlay = Path(sys.prefix, "overlays", "deepspeed")
    if not overlay.exists():
        pytest.skip("DeepSpeed is not installed: run make test-slow")
    (tmp_path / "pdsh").write_text(FAKE_PDSH)
    (tmp_path / "pdsh").chmod(0o755)
    (tmp_path / "hosts").write_text("127.0.0.1 slots=1\n")
    elsewhere = tmp_path / 'it\'s 100% "odd"; $HOME'
    options = f"--hostfile hosts --force_multi --no_ssh_check --master_addr 127.0.0.1 --master_port {free_port()}"
    run(
        tmp_path,
        *("--slice-by", "source", "--directory", elsewhere, "--"),
        *(sys.executable, "-m", "deepspeed.launcher.runner", *options.split(), "--no_local_rank", SCRIPT),
        PATH=os.pathsep.join([str(tmp_path), os.environ["PATH"]]),
        PYTHONPATH=os.pathsep.join([str(overlay), *filter(None, [os.environ.get("PYTHONPATH")])]),
        DS_ACCELERATOR="cpu",
    )
    assert [log["metrics"]["eval_x/by_source/odd"] for log in lines(elsewhere, split="eval")] == [7, 7]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_the_ranks_of_a_launcher_all_get_the_bus(launcher, tmp_path):
    port = free_port()
    command = {
        "torchrun": f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
        # Its --cpu starts one process, unless MPI is there. This starts two, which the script keeps on the CPU.
        "accelerate": f"launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}",
    }[launcher]
    run(tmp_path, "--slice-by", "source", "--", BIN / launcher, *command.split(), SCRIPT)
    for name in ("first", "second"):
        assert means(tmp_path / name) == pytest.approx(BY_SOURCE)
        [log] = lines(tmp_path / name, split="eval")
        assert log["counts"]["eval_x"] == 13
        steps = log["metrics"]["eval_steps_per_second"] / log["metrics"]["eval_samples_per_second"] * 13
        assert round(steps) == 4  # 13 rows in batches of 2 take 7 steps on one rank


@pytest.mark.slow
def test_trl_dpo_from_a_yaml_file_is_exact(tmp_path):
    tiny.model().save_pretrained(tmp_path / "model"), tiny.tokenizer().save_pretrained(tmp_path / "model")
    for split in ("train", "test"):
        tiny.pairs().to_json(tmp_path / "data" / f"{split}.jsonl")
    (tmp_path / "dpo.yaml").write_text(
        "model_name_or_path: model\ndataset_name: data\noutput_dir: out\nuse_cpu: true\nbf16: false\n"
        "learning_rate: 0.0\nnum_train_epochs: 1\neval_strategy: epoch\nper_device_eval_batch_size: 4\n"
    )
    run(tmp_path, "--", BIN / "trl", "dpo", "--config", "dpo.yaml", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "hub"))
    ends = {"prompt": "", "chosen": "<eos>", "rejected": "<eos>"}
    rows = [
        {f"{k}_ids": stock.encoded(tiny.tokenizer(), row[k] + end) for k, end in ends.items()} for row in tiny.pairs()
    ]
    expected = oracle.dpo(tiny.model(), tiny.model(), rows)
    [log] = lines(tmp_path / "out", split="eval")
    assert_has(log["metrics"], {key: expected[key] for key in ("logps/chosen", "entropy", "loss")}, "eval_")
    assert log["exactness"]["eval_loss"] == "exact" and len(lines(tmp_path / "out", "samples", "eval")) == 13
