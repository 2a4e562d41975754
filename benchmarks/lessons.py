"""The seconds and the peak memory of each core lesson on a small computer, such as Binder's.

Each lesson runs in a Jupyter kernel of its own, confined to one CPU, and starts with no compiled
kernels. The engine is told that it has 2 GB, as JupyterHub would tell it. Nothing enforces that
limit, so read the peak. It needs Linux.
"""

import argparse
import os
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import nbformat
import psutil
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

from cflow_lab.course.notebooks import shipped_notebooks

LIMIT_SECONDS, LIMIT_BYTES = 180, 2_000_000_000
_SAMPLE_SECONDS = 0.2
# A view shows its error and does not raise it, as when it is refused the memory that it needs.
_LAST_CELL = """
import ipywidgets
from cflow.host.limits import peak_resident_bytes
made = list(ipywidgets.widgets.widget._instances.values())
pages = [widget.value for widget in made if type(widget) is ipywidgets.HTML]
assert not any('class="cf-error"' in page for page in pages), "A view shows an error."
print(peak_resident_bytes())
"""


class MemoryWatch(threading.Thread):
    """Samples the resident memory of the Jupyter kernel and of all that it starts."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.peak_bytes = 0
        self.done = threading.Event()

    def run(self) -> None:
        while not self.done.wait(_SAMPLE_SECONDS):
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process().children(recursive=True)
                total = sum(child.memory_info().rss for child in children)
                self.peak_bytes = max(self.peak_bytes, total)


def is_core(path: Path) -> bool:
    return "*Core path" in nbformat.read(path, as_version=4).cells[0].source


def run_lesson(path: Path) -> tuple[float, int, str]:
    """Its seconds from the start of Python, its peak in bytes, and its error if it had one."""
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(_LAST_CELL))
    client = NotebookClient(notebook, timeout=3 * LIMIT_SECONDS, store_widget_state=False)
    watch = MemoryWatch()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        told = {"MEM_LIMIT": str(LIMIT_BYTES), "NUMBA_CACHE_DIR": f"{folder}/kernels"}
        watch.start()
        started = time.perf_counter()
        try:
            client.execute(cwd=folder, env=os.environ | told | {"HF_HUB_OFFLINE": "1"})
            # Samples can miss a short peak, which the system's own record cannot.
            own_peak, error = int(notebook.cells[-1].outputs[-1].text), ""
        except CellExecutionError as failure:
            own_peak, error = 0, f"{failure.ename}: {failure.evalue}"
        except (CellTimeoutError, DeadKernelError) as failure:
            own_peak, error = 0, type(failure).__name__
        finally:
            watch.done.set()
        return time.perf_counter() - started, max(watch.peak_bytes, own_peak), error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lessons", nargs="*", type=int, help="numbers (default: the core path)")
    numbers = parser.parse_args().lessons
    notebooks = {int(path.name[:2]): path for path in shipped_notebooks()}
    if unknown := set(numbers) - notebooks.keys():
        parser.error(f"There is no lesson {min(unknown)}.")
    if sys.platform != "linux":
        parser.error("Only Linux can confine a process to one CPU.")
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # children inherit it

    print(f"Measured. The limits are {LIMIT_SECONDS} s and {LIMIT_BYTES / 1e6:,.0f} MB.")
    all_fit = True
    for path in [notebooks[n] for n in numbers] or filter(is_core, notebooks.values()):
        seconds, peak_bytes, error = run_lesson(path)
        is_over = seconds > LIMIT_SECONDS or peak_bytes > LIMIT_BYTES
        remark = error or ("over a limit" if is_over else "")
        print(f"{path.stem:<28}{seconds:6.0f} s{peak_bytes / 1e6:8,.0f} MB  {remark}", flush=True)
        all_fit = all_fit and not remark
    return 0 if all_fit else 1


if __name__ == "__main__":
    sys.exit(main())
