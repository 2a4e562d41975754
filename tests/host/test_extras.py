"""A message about a missing package names the Python that is running, and the right package."""

import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from cflow import CflowError
from cflow.host import extras
from cflow.host.extras import require_torch
from cflow.measure.peers.rivals import find_peer
from cflow.measure.workload import Workload

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(sys.platform == "win32", reason="it splits the command as a POSIX shell does")
@pytest.mark.parametrize(
    ("module", "package", "use"),
    [
        ("torch", "torch", require_torch),
        ("llama_cpp", "llama-cpp-python", lambda: find_peer("llama.cpp", Workload(1))),
        ("transformers", "transformers", lambda: find_peer("transformers", Workload(1))),
    ],
)
def test_the_command_runs_this_pythons_pip(module, package, use, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(sys, "executable", "/my course/.venv/bin/python")
    with pytest.raises(CflowError) as failure:
        use()
    words = shlex.split(str(failure.value).partition("terminal: ")[2])
    assert words[:4] == ["/my course/.venv/bin/python", "-m", "pip", "install"]
    assert words[-1].startswith(f"{package}>=")


@pytest.mark.parametrize("name", ["torch", "transformers"])
@pytest.mark.parametrize("system", ["linux", "darwin"])
def test_torch_comes_without_cuda(monkeypatch, name, system):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        commands = extras.how_to_install(name).partition("terminal: ")[2].split(" && ")
    arguments = [shlex.split(command)[4:] for command in commands]
    expected = [list(extras.REQUIREMENTS[name])]
    if system == "linux":  # PyTorch's index has no transformers
        expected = [["--index-url", "https://download.pytorch.org/whl/cpu", "torch>=2.6"]]
        expected += [["transformers>=5"]] * (name == "transformers")
    assert arguments == expected


def test_windows_gets_double_quotes(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(sys, "executable", r"C:\my course\python.exe")
        command = extras.pip_install("torch>=2.6")
    assert command == r'"C:\my course\python.exe" -m pip install "torch>=2.6"'


def test_the_requirements_are_those_of_the_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = project["optional-dependencies"]
    named = {one for group in extras.REQUIREMENTS.values() for one in group}
    assert named == {*declared["train"], *declared["bench"], *declared["cluster"]}


def test_no_message_names_a_bare_pip():
    sources = [*(ROOT / "engine").rglob("*.py"), *(ROOT / "workbench").rglob("*.py")]
    assert sources
    assert [path for path in sources if "pip install" in path.read_text(encoding="utf-8")] == []
