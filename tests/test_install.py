"""recipemgr works outside the checkout, with only the packages that it declares.

Those are linked from this environment into a new one, so nothing is downloaded.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
TRAIN = "train --recipe prune-quantize --dataset digits --arch-key small_cnn"

CORE_ONLY = """
import importlib.util, torch, recipemgr
from recipemgr import *

assert "site-packages" in recipemgr.__file__
assert not any(map(importlib.util.find_spec, ["torchvision", "onnx", "matplotlib", "sklearn"]))
model = torch.nn.Linear(10, 10)
manager = ScheduledModifierManager.from_yaml("prune-quantize")
optimizer = manager.modify(model, torch.optim.SGD(model.parameters(), lr=0.1), steps_per_epoch=2)
for _ in range(2 * manager.max_epochs):
    optimizer.zero_grad()
    model(torch.randn(4, 10)).square().mean().backward()
    optimizer.step()
manager.finalize(model)
save_checkpoint("model.pth", model, manager)
print(sparsity_report(model).sparsity)
"""


def run(folder, *command, status=0):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout if status == 0 else done.stderr


def needed(requirements, extra="", found=None):
    """The installed distributions that meet ``requirements``, and all that they need."""
    found = {} if found is None else found
    for wanted in map(Requirement, requirements or ()):
        if wanted.marker is None or wanted.marker.evaluate({"extra": extra}):
            distribution = metadata.distribution(wanted.name)
            for own in ("", *wanted.extras):
                if (wanted.name, own) not in found:
                    found[wanted.name, own] = distribution
                    needed(distribution.requires, own, found)
    return found.values()


def environment(folder, source, *more):
    """A new environment with ``source`` installed. Returns the folder of its commands."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in needed([*PROJECT["dependencies"], *more]):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).is_symlink():
                (site / top).symlink_to(distribution.locate_file(top))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install"]
    run(folder, *pip, "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", source)
    return folder / "bin"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy, since building leaves files beside the sources."""
    copy = tmp_path_factory.mktemp("project")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    unwanted = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "recipemgr", copy / "recipemgr", ignore=unwanted)
    run(copy, "git", "init")
    run(copy, "git", "add", ".")
    author = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run(copy, "git", *author, "commit", "-m", "Copy")
    return copy


@pytest.fixture(scope="module")
def wheel(project):
    run(project, sys.executable, "-m", "build", "--no-isolation")  # by way of the sdist
    return next((project / "dist").glob("*.whl"))


def test_the_wheel_holds_every_module_and_recipe(project, wheel):
    files = [*project.glob("recipemgr/**/*.py"), project / "recipemgr" / "py.typed"]
    wanted = {file.relative_to(project).as_posix() for file in files}
    wanted |= {f"recipemgr/recipes/{file.name}" for file in project.glob("recipemgr/recipes/*.*")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted


def test_the_core_needs_no_extra(wheel, tmp_path):
    commands = environment(tmp_path / "env", wheel)
    assert run(tmp_path, commands / "python", "-c", CORE_ONLY) == "0.9\n"
    assert "pruned_quantized" in run(tmp_path, commands / "recipemgr", "inspect", "model.pth")
    assert '".[vision]"' in run(tmp_path, commands / "recipemgr", *TRAIN.split(), status=2)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_trains_once_installed(origin, project, wheel, tmp_path):
    source = wheel if origin == "wheel" else f"git+{project.as_uri()}"
    vision = PROJECT["optional-dependencies"]["vision"]
    commands = environment(tmp_path / "env", source, "setuptools", *vision)
    run(tmp_path, commands / "recipemgr", *TRAIN.split(), "--rescale-epochs", "3")
    report = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))
    assert (report["sparsity"], report["quantized"]) == (pytest.approx(0.9, abs=1e-3), True)
    assert report["top1"] > 80
