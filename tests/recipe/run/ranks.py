"""Running a module's checks on two real processes, which are costly to start."""

import datetime
import importlib
import os
import runpy
import shutil
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

WORLD = 2


def launch(module, folder, timeout=600):
    """Run each of ``module.CHECKS`` on both ranks. Returns its faults by name, if it ran."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(WORLD)}
    shared |= {"LOCAL_WORLD_SIZE": str(WORLD), "GROUP_RANK": "0", "OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        shared["GLOO_SOCKET_IFNAME"] = "lo"
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, module, str(folder)],
            cwd=Path(__file__).parents[3],
            env={**os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(WORLD)
    ]
    try:
        for process in processes:
            process.wait(timeout)
    finally:
        for process in processes:
            process.kill()
    reports = [torch.load(folder / f"rank{rank}.pt") for rank in range(WORLD)]
    return {
        name: [r.get(name, "not run") for r in reports if r.get(name, 1)] for name in reports[0]
    }


def assert_passed(faults, name):
    assert name in faults, "an earlier check stopped the processes"
    assert not faults[name], faults[name][0]


def of_all_ranks(value):
    values = [None] * WORLD
    dist.all_gather_object(values, value)
    return values


def run_example(folder, shard):
    train = runpy.run_path("integrations/distributed/train.py")["train"]
    report = train(folder, shard)
    assert report.quantized
    assert round(report.sparsity, 3) == 0.8
    shutil.rmtree(folder / "epoch-6", ignore_errors=True)
    dist.barrier()
    assert train(folder, shard).to_dict() == report.to_dict()


def _main(module, folder):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    report = {}
    for number, (name, check) in enumerate(importlib.import_module(module).CHECKS.items()):
        try:
            check(folder / str(number))
            report[name] = None
        except (Exception, pytest.fail.Exception):
            report[name] = traceback.format_exc()
        torch.save(report, folder / f"rank{dist.get_rank()}.pt")
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(sys.argv[1], Path(sys.argv[2]))
