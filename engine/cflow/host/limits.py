"""How many cores and how much memory this process may really use.

On Binder and in containers `os.cpu_count()` shows the whole host, and passing the memory limit
kills the Jupyter kernel without a word. Both limits are in the process's control group.
"""

import math
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cflow.errors import CflowError, require
from cflow.host.units import size_text

CGROUP_ROOT = Path("/sys/fs/cgroup")
CPU_ROOT = Path("/sys/devices/system/cpu")
_INTEL_PERFORMANCE_CPUS = Path("/sys/devices/cpu_core/cpus")  # only a hybrid CPU has this file
# Arm's little cores have about half of the fastest core's capacity, or less. Where a chip has three
# kinds of core, the middle ones are usually close to the fastest, and worth using.
_BIG_CORE_SHARE = 2 / 3
_SPARE_BYTES = 100_000_000  # left for Python itself, and for what a caller does next
_BUDGET_SPARE_BYTES = 20_000_000  # less is enough, since no other program takes from a budget


def read_setting(path: Path) -> str:
    """A small file of the kernel's, or "" where it does not exist."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def sysctl(name: str) -> str:
    """A setting of macOS, or "" where it does not exist."""
    if sys.platform != "darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def allowed_cpus() -> list[int]:
    affinity = getattr(os, "sched_getaffinity", None)
    return sorted(affinity(0)) if affinity else list(range(os.cpu_count() or 1))


@contextmanager
def pinned_to(cpus: Sequence[int], index: int) -> Iterator[None]:
    """Hold the calling thread on one of `cpus`, where there are some and the system allows it."""
    if sys.platform != "linux" or not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    with suppress(OSError):
        os.sched_setaffinity(0, {cpus[index % len(cpus)]})
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, before)


@contextmanager
def starting_threads(give_up: Callable[[], None]) -> Iterator[None]:
    """Turn a failure to start a thread into a CflowError. A shared server limits each user's
    threads. `give_up` releases those that did start."""
    try:
        yield
    except BaseException as error:
        give_up()
        if isinstance(error, RuntimeError):
            raise CflowError(
                "The system would not start another thread. Use fewer threads, or close other "
                "engines and notebooks."
            ) from error
        raise


def fast_cpus() -> list[int]:
    """The allowed CPUs, less a hybrid chip's efficiency cores, which would hold the rest up.

    A process that is allowed only efficiency cores gets those.
    """
    allowed = allowed_cpus()
    if performance := cpu_list(read_setting(_INTEL_PERFORMANCE_CPUS)):
        return [cpu for cpu in allowed if cpu in performance] or allowed
    capacity = {n: int(read_setting(CPU_ROOT / f"cpu{n}/cpu_capacity") or 0) for n in allowed}
    enough = _BIG_CORE_SHARE * max(capacity.values())
    return [cpu for cpu in allowed if capacity[cpu] >= enough]


def hardware_threads(cpu: int) -> list[int]:
    """The CPUs that share a core with this one, itself included."""
    return cpu_list(read_setting(CPU_ROOT / f"cpu{cpu}/topology/thread_siblings_list")) or [cpu]


def one_cpu_per_core() -> list[int]:
    """The allowed CPUs, best first: the fast cores, the others, and then each core's second
    hardware thread."""
    fast = fast_cpus()

    def rank(cpu: int) -> tuple[int, bool]:
        return sum(other < cpu for other in hardware_threads(cpu)), cpu not in fast

    return sorted(allowed_cpus(), key=rank)


def cpu_list(text: str) -> list[int]:
    """Linux's way to list CPUs: "0-2,5" is [0, 1, 2, 5]."""
    spans = [[int(end) for end in span.split("-")] for span in text.split(",") if span]
    return [cpu for span in spans for cpu in range(span[0], span[-1] + 1)]


def usable_cores() -> int:
    """The least of the affinity mask, the control group's quota and the performance cores."""
    limits = [len(allowed_cpus()), _performance_cores()]
    for folder in _control_groups("cpu"):
        quota, _, period = read_setting(folder / "cpu.max").partition(" ")
        quota = quota or read_setting(folder / "cpu.cfs_quota_us")
        period = period or read_setting(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            limits.append(int(quota) // int(period))
    if declared := _number_in("CPU_LIMIT"):  # JupyterHub's way of saying so
        limits.append(math.floor(declared))
    return max(1, min(limits))


def total_bytes() -> int:
    """What this process could have if nothing else ran: the least of the RAM and each limit."""
    import psutil

    limits = [int(psutil.virtual_memory().total)]
    limits += [limit for _, limit in _memory_limits()]
    if declared := _number_in("MEM_LIMIT"):
        limits.append(int(declared))
    return min(limits)


def _memory_limits() -> Iterator[tuple[Path, int]]:
    for folder in _control_groups("memory"):
        # Above memory.high a process is not killed, but it is slowed almost to a halt.
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := read_setting(folder / name)).isdigit():
                yield folder, int(limit)
        # Version 1 also tells of the limit of a parent group that a container cannot see.
        if inherited := _memory_counters(folder).get("hierarchical_memory_limit"):
            yield folder, inherited


def _memory_counters(folder: Path) -> Counter[str]:
    lines = read_setting(folder / "memory.stat").splitlines()
    return Counter({name: int(value) for name, value in map(str.split, lines)})


def _held_bytes(folder: Path) -> int:
    """What a group and those below it use, less the caches that the kernel can drop on demand.

    Shared memory and the files of a tmpfs are counted as cache, but there is no disk to read them
    back from. So only the pages on the two lists of file pages are taken as free.
    """
    counters = _memory_counters(folder)
    if current := read_setting(folder / "memory.current"):  # version 2
        used, caches = int(current), ["active_file", "inactive_file", "slab_reclaimable"]
    else:
        used = counters["total_rss"] + counters["total_cache"]
        caches = ["total_active_file", "total_inactive_file"]
    return max(0, used - sum(counters[name] for name in caches))


def available_bytes() -> int:
    """What can still be allocated: the least of free memory and each limit's headroom."""
    import psutil

    limits = [int(psutil.virtual_memory().available)]
    limits += [limit - _held_bytes(folder) for folder, limit in _memory_limits()]
    if declared := _number_in("MEM_LIMIT"):
        limits.append(int(declared) - process_bytes())
    return max(0, min(limits))


def process_bytes() -> int:
    """The RAM that this process holds now: its resident set size, or RSS."""
    import psutil

    return int(psutil.Process().memory_info().rss)


def peak_resident_bytes(pid: int | None = None) -> int:
    """The most RAM that this process has held, its mapped files included. Only Linux can be asked
    about another process, and Windows cannot be asked at all."""
    if sys.platform == "darwin" and pid is None:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would give the parent's peak if that was higher.
    status = Path(f"/proc/{pid or 'self'}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def room_bytes() -> int:
    """What can be allocated and still leave some to spare."""
    return max(available_bytes() - _SPARE_BYTES, 0)


def room_within(budget_bytes: int) -> int:
    """`room_bytes`, if the whole process also has to stay within a budget."""
    return min(room_bytes(), budget_bytes - process_bytes() - _BUDGET_SPARE_BYTES)


def require_memory(needed_bytes: int, what: str, remedy: str) -> None:
    available = room_bytes()
    require(
        needed_bytes <= available,
        f"{what} needs {size_text(needed_bytes)} of memory, and only {size_text(available)} "
        f"is available. {remedy}",
    )


def _number_in(variable: str) -> float | None:
    text = os.environ.get(variable)
    if not text:
        return None
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise CflowError(f"The variable {variable} must be a plain number, not {text!r}.")


def _performance_cores() -> int:
    """Physical cores, less the efficiency cores of a hybrid CPU."""
    import psutil

    if apple := sysctl("hw.perflevel0.physicalcpu"):
        return int(apple)
    if (fast := fast_cpus()) != allowed_cpus() or _INTEL_PERFORMANCE_CPUS.exists():
        return len({hardware_threads(cpu)[0] for cpu in fast})
    return int(psutil.cpu_count(logical=False) or os.cpu_count() or 1)


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's group and its parents, in version 2's layout and in version 1's."""
    yield from (CGROUP_ROOT, CGROUP_ROOT / controller)
    for line in read_setting(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            yield from (root / part for part in (group, *group.parents))
