"""A process that fills the kernel cache while JupyterLab starts and the user reads the notebook.

It has the lowest priority, and it ends as soon as any other process wants a kernel, so that it is
never beside something that is timed. Binder starts it by running this module.
"""

import hashlib
import os
import platform
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import cflow
from cflow.simd import cache

_WATCH_SECONDS = 0.02


def start(server_id: int | None = None) -> None:
    """Start it, unless an earlier one has finished. It does not outlive the process `server_id`,
    which is this one by default."""
    with suppress(OSError):  # then the kernels are compiled when they are needed
        if not cache.is_writable() or _receipt().exists():
            return
        cache.WarmUp.permit().touch()
        program = f"from {__spec__.name} import work; work({server_id or os.getpid()})"
        subprocess.Popen(
            [sys.executable, "-P", "-c", program],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            creationflags=getattr(subprocess, "IDLE_PRIORITY_CLASS", 0),
        )


def _receipt() -> Path:
    """A file that says that this installation has been warmed up on this computer. The exact test
    would need Numba, which takes a second to import. A wrong guess only loses the head start."""
    edited = max(path.stat().st_mtime for path in Path(cflow.__file__).parent.rglob("*.py"))
    facts = sys.executable, sys.version, platform.node(), cflow.__file__, edited
    return cache.root() / f"warm-up.{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.done"


def work(server_id: int) -> None:
    if hasattr(os, "nice"):
        os.nice(19)
    cache.WarmUp.is_this_process = True
    threading.Thread(target=_end_when_unwanted, args=(server_id,), daemon=True).start()
    _compile_first_screens()
    _receipt().touch()
    cache.WarmUp.permit().unlink(missing_ok=True)


def _end_when_unwanted(server_id: int) -> None:
    """Ending at once is safe, because a half-written file in the cache fails its checksum."""
    import psutil

    with suppress(psutil.Error, OSError):
        server = psutil.Process(server_id)
        while cache.WarmUp.permit().exists() and server.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_WATCH_SECONDS)
    os._exit(0)


def _compile_first_screens() -> None:
    """In the order of their use. Plans need no weights, and a tiny model does for the rest."""
    from cflow.kernels.probes import read_memory
    from cflow.runtime.interpreter import ticks
    from cflow.simd.jit import callback
    from cflow_lab.session.live.knob_kernels import planned_kernels, warm_knobs
    from cflow_lab.session.scenarios import FIRST_SCENARIO, NO_SCENARIO, SCENARIOS
    from cflow_lab.session.settings import Settings
    from cflow_lab.session.shelf import Shelf

    scenarios = SCENARIOS[FIRST_SCENARIO], NO_SCENARIO
    subjects = [Shelf().subject(Settings(**scenario.settings)) for scenario in scenarios]
    for subject in subjects:
        options = subject.engine_options
        for kernel in (*planned_kernels(subject.model, options), ticks, read_memory):
            callback(kernel)
        tiny = cflow.random_model(cflow.preset("standard", size="tiny"), quant=subject.main_quant)
        cflow.Engine(tiny, **options).close()  # makes random weights, and rounds them
        cflow.misses(tiny, **options)
        if subject.writer:
            with cflow.Engine(subject.writer.model, activations=options["activations"]) as engine:
                next(engine.generate(subject.settings.prompt))
    for subject in subjects:
        list(warm_knobs(subject))


if __name__ == "__main__":
    start(os.getppid())
