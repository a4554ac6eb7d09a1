"""Runs a function on real gloo process groups. Ranks fork from a server that has the slow imports already."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.conftest", "tests.support.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(function, args, kwargs, rank, ranks, port, result):
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["ACCELERATE_USE_CPU"] = "true"
    os.chdir(result.parent)
    try:
        value = function(*args, **kwargs)
    except BaseException:
        result.write_text(traceback.format_exc())
        os._exit(1)
    result.write_bytes(pickle.dumps(value))
    import torch.distributed as dist

    if dist.is_initialized():
        dist.barrier()
        os._exit(0)  # gloo's threads can abort an orderly exit


def run_ranks(ranks, function, *args, timeout=240, **kwargs):
    """Each rank's result of `function(*args, **kwargs)`, a top-level function. A hang or an error fails the test."""
    with tempfile.TemporaryDirectory() as folder:
        port, results = free_port(), [Path(folder, f"rank{rank}") for rank in range(ranks)]
        processes = [
            context.Process(target=_rank, args=(function, args, kwargs, rank, ranks, port, results[rank]))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        try:
            while running := [process.sentinel for process in processes if process.exitcode is None]:
                assert wait(running, deadline - time.monotonic()), f"{function.__name__} hung on {ranks} ranks"
                if any(process.exitcode for process in processes):
                    break
            failures = [
                result.read_text(errors="replace") if result.exists() else f"{result.name}: status {process.exitcode}"
                for process, result in zip(processes, results, strict=True)
                if process.exitcode
            ]
            assert not failures, "\n".join(failures)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                process.join()
        return [pickle.loads(result.read_bytes()) for result in results]
