"""The command in a process of its own, to which something happens at a chosen moment."""

import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from recipemgr.cli import main


def exit_status(mishap, *args):
    """The process is forked from one that has already imported torch."""
    context = multiprocessing.get_context("forkserver")
    slow = [
        "recipemgr.tasks.images.training.train",
        "sklearn.datasets",
        "torch.utils.tensorboard",
    ]
    context.set_forkserver_preload(slow)
    process = context.Process(target=_run, args=(mishap, [str(arg) for arg in args]))
    process.start()
    process.join()
    return process.exitcode


def _run(mishap, args):
    prepare, *details = mishap
    prepare(*details)
    main(args)


def signal_at_step(number, step):
    def hook(optimizer, args, kwargs):
        if optimizer.wrapped_steps == step:
            os.kill(os.getpid(), number)

    register_optimizer_step_post_hook(hook)


def kill_while_writing(name):
    def hook(event, args):
        if event == "os.rename" and Path(args[1]).name == name:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def full_disk(log):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
