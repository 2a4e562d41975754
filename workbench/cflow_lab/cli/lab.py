"""Opening JupyterLab on the user's own copy of the notebooks."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from cflow.host.files import as_path
from cflow_lab.cli.common import Arguments, command
from cflow_lab.cli.output import show
from cflow_lab.course.notebooks import Outcome, copy_notebooks
from cflow_lab.session.live import warm_up

FIRST_NOTEBOOK = "00_workbench.ipynb"
_EXTENSIONS = Path(__file__).parent / "labextensions"  # ours runs that notebook's first cell


def add_commands(commands: Any) -> None:
    parser = command(commands, "lab", lab)
    parser.add_argument(
        "--folder", help="for your copy of the notebooks (default: ~/cflow-lab-notebooks)"
    )
    parser.add_argument(
        "--copy-only", action="store_true", help="copy the notebooks, and do not start JupyterLab"
    )
    parser.add_argument(
        "jupyter",
        nargs="*",
        metavar="-- OPTION",
        help="passed on to JupyterLab, such as -- --no-browser",
    )


def lab(given: Arguments) -> int:
    """Open the workbench in JupyterLab."""
    folder = as_path(given.folder or "~/cflow-lab-notebooks").resolve()
    outcome = copy_notebooks(folder)
    show(given, _describe(outcome, folder), {"folder": folder} | dataclasses.asdict(outcome))
    sys.stdout.flush()  # before another program takes this one's place
    if given.copy_only:
        return 0
    options = [f"--ServerApp.root_dir={folder}", f"--LabApp.default_url=/lab/tree/{FIRST_NOTEBOOK}"]
    options.append(f"--LabApp.extra_labextensions_path={_EXTENSIONS}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # as in most containers
        options.append("--allow-root")
    # The kernel called "python" has to be this Python, even if its environment is not activated.
    os.environ["PATH"] = os.pathsep.join(
        [str(Path(sys.executable).parent), os.environ.get("PATH", "")]
    )
    os.environ.setdefault("JUPYTER_PREFER_ENV_PATH", "1")
    warm_up.start()
    arguments = [sys.executable, "-m", "jupyterlab", *options, *given.jupyter]
    if sys.platform != "win32":
        os.execv(sys.executable, arguments)  # JupyterLab takes this process's place
    return subprocess.call(arguments)


def _describe(outcome: Outcome, folder: Path) -> str:
    lines = [
        f"Your notebooks are in {folder}.",
        *(f"Updated {name} to its new edition." for name in outcome.updated),
        *(f"Cleared away {name}: its lesson was renamed or merged." for name in outcome.retired),
        *(f"Your earlier copy, with any outputs, is now {path}." for path in outcome.set_aside),
        *(f"Kept {name} as it is, because {reason}." for name, reason in outcome.kept.items()),
        *(
            f"Kept {name} as it is, because {reason}. It is no longer part of the course, since "
            "its lesson was renamed or merged. Move or rename it when you are done with it."
            for name, reason in outcome.left_over.items()
        ),
        "To get a fresh copy of a notebook, rename or delete yours and run this command again.",
    ]
    return "\n".join(lines)
