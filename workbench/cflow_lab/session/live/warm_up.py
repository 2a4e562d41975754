"""A process that fills the kernel cache while JupyterLab starts and the user reads the notebook.

It has the lowest priority, and it ends as soon as any other process wants a kernel, so that it is
never beside something that is timed. Binder starts it by running this module.
"""

import hashlib
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

import cflow
from cflow.host import processes
from cflow.simd import cache


def start(server_id: int | None = None) -> None:
    """Start the warm-up, unless an earlier one has finished. It does not outlive the process
    `server_id`, which is this one by default."""
    with suppress(OSError):  # then the kernels are compiled when they are needed
        if not cache.is_writable() or _receipt().exists():
            return
        cache.WarmUp.permit().touch()
        command = processes.python_command(__spec__.name, str(server_id or os.getpid()))
        processes.start(command, {"OPENBLAS_NUM_THREADS": "1"}, idle=True)


def _receipt() -> Path:
    """A file that says that this installation has been warmed up on this computer. The exact test
    would need Numba, which takes a second to import. A wrong guess only loses the head start."""
    edited = max(path.stat().st_mtime for path in Path(cflow.__file__).parent.rglob("*.py"))
    facts = sys.executable, sys.version, platform.node(), cflow.__file__, edited
    return cache.root() / f"warm-up.{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.done"


def _work(server_id: int) -> None:
    cache.WarmUp.is_this_process = True
    # Ending at once is safe, because a half-written file in the cache fails its checksum.
    processes.end_with(server_id, cache.WarmUp.permit().exists)
    _compile_first_screens()
    _receipt().touch()
    cache.WarmUp.permit().unlink(missing_ok=True)


def _compile_first_screens() -> None:
    """Compile in the order of use. Plans need no weights, and a tiny model does for the rest."""
    from cflow.runtime.precompile import instrument_kernels, planned_kernels, warm
    from cflow_lab.session.live.knob_kernels import warm_knobs
    from cflow_lab.session.scenarios import FIRST_SCENARIO, NO_SCENARIO, SCENARIOS
    from cflow_lab.session.settings import Settings
    from cflow_lab.session.shelf import Shelf

    scenarios = SCENARIOS[FIRST_SCENARIO], NO_SCENARIO
    subjects = [Shelf().subject(Settings(**scenario.settings)) for scenario in scenarios]
    for subject in subjects:
        options = subject.engine_options
        list(warm([*planned_kernels(subject.model, options), *instrument_kernels()]))
        tiny = cflow.random_model(cflow.preset("standard", size="tiny"), quant=subject.main_quant)
        cflow.Engine(tiny, **options).close()  # makes random weights, and rounds them
        cflow.misses(tiny, **options)
        if subject.writer:
            with cflow.Engine(subject.writer.model, activations=options["activations"]) as engine:
                next(engine.generate(subject.settings.prompt))
    for subject in subjects:
        list(warm_knobs(subject))


if __name__ == "__main__":
    if sys.argv[1:]:  # this is the child that `start` started
        _work(int(sys.argv[1]))
    else:
        start(os.getppid())
