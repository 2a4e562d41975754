"""binder/postBuild, in a Python of its own, against two stand-in indexes of empty packages."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PINNED = dict(re.findall(r"(?m)^(\S+)==(\S+)$", (ROOT / "constraints.txt").read_text("utf-8")))
# In place of the project, a package whose "build" hands over a wheel that is already there.
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import glob, os, shutil

def build_wheel(folder, *_, **__):
    return os.path.basename(shutil.copy(glob.glob("project/*.whl")[0], folder))
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux's torch brings CUDA"),
]


def publish(index, name, version, needs=()):
    (folder := index / name).mkdir(parents=True)
    wheel, info = f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {need}" for need in needs]
    with zipfile.ZipFile(folder / wheel, "w") as archive:
        archive.writestr(f"{info}/METADATA", "\n".join(lines))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    (folder / "index.html").write_text(f'<!DOCTYPE html><a href="{wheel}">{wheel}</a>')


@pytest.mark.parametrize("has_cpu_build", ["pypi", "pytorch", "neither"])
def test_binder_gets_the_cpu_build_and_the_pinned_filelock_or_fails(tmp_path, has_cpu_build):
    cpu_build, work = f"{PINNED['torch']}+cpu", tmp_path / "work"
    publish(tmp_path / "pypi", "filelock", PINNED["filelock"])
    publish(tmp_path / "pypi", "cuda", "1")
    publish(tmp_path / "pytorch", "filelock", "3.13.1")
    if has_cpu_build != "pypi":
        publish(tmp_path / "pypi", "torch", PINNED["torch"], ["filelock", "cuda"])
    publish(tmp_path / has_cpu_build, "torch", cpu_build, ["filelock"])

    publish(work, "project", "1")
    (work / "pyproject.toml").write_text(PROJECT)
    (work / "backend.py").write_text(BACKEND)
    shutil.copy(ROOT / "constraints.txt", work)
    shutil.copytree(ROOT / "scripts", work / "scripts")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    variables = {
        "PATH": f"{tmp_path / 'venv' / 'bin'}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_INDEX_URL": (tmp_path / "pypi").as_uri(),
        "TORCH_INDEX_URL": (tmp_path / "pytorch").as_uri(),
    }
    command = ["bash", ROOT / "binder" / "postBuild"]
    done = subprocess.run(command, cwd=work, env=variables, capture_output=True, text=True)

    records = (tmp_path / "venv").glob("lib/*/site-packages/*.dist-info")
    installed = {path.stem for path in records if not path.name.startswith(("pip", "setuptools"))}
    if has_cpu_build == "neither":
        assert (done.returncode, installed) == (1, set())
        assert "set TORCH_INDEX_URL" in done.stderr
    else:
        assert done.returncode == 0, done.stderr
        assert installed == {f"torch-{cpu_build}", f"filelock-{PINNED['filelock']}", "project-1"}
