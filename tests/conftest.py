import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import cflow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A program that hangs, even while Python exits, ends with the stack of each of its threads.
_WATCHDOG = "import faulthandler; faulthandler.dump_traceback_later(300, exit=True)\n"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` needs no network and no browser."""
    for item in items:
        if {"hub_model", "page"} & set(item.fixturenames):
            item.add_marker("slow")


@pytest.fixture(scope="session")
def story():
    return (Path(__file__).parent / "fixtures" / "story.txt").read_text(encoding="utf-8")


@pytest.fixture(scope="session")
def story_file():
    return Path(__file__).parent / "fixtures" / "story.txt"


@pytest.fixture(scope="session")
def shipped():
    return cflow.load("arch2_4_combined")


@pytest.fixture(scope="session")
def hub_model():
    """Loads a real model. Without a network these tests are skipped, but never in CI."""

    def load(name=SMOLLM2):
        try:
            return cflow.load(name)
        except cflow.CflowError as error:
            if os.environ.get("CI") or "could not be downloaded" not in str(error):
                raise
            pytest.skip(str(error))

    return load


@pytest.fixture
def run_python(tmp_path):
    """Runs a program in a fresh process, outside the checkout, and returns what it printed."""

    def run(program, **variables):
        paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | variables
        command = [sys.executable, "-c", _WATCHDOG + textwrap.dedent(program)]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
