"""What this CPU is called, and which vector instructions it has."""

import platform
from pathlib import Path

from cflow.host.limits import read_setting, sysctl


def cpu_features() -> frozenset[str]:
    """The vector instructions that the CPU has, whatever Numba is told to use."""
    flags = set(_cpu_info("flags").split() + _cpu_info("Features").split())
    names = {"avx512_vnni": "avx512vnni", "asimd": "neon", "asimddp": "dotprod"}
    if flags:
        return frozenset(names.get(flag, flag) for flag in flags)
    return frozenset({"neon", "dotprod"} if platform.machine() == "arm64" else {"avx2"})


def cpu_name() -> str:
    name = _cpu_info("model name") or sysctl("machdep.cpu.brand_string") or platform.processor()
    if name and not any(map(str.isdigit, name)) and _cpu_info("cpu family"):  # hidden by a VM
        name += f" (family {_cpu_info('cpu family')}, model {_cpu_info('model')})"
    return name or platform.machine()


def _cpu_info(key: str) -> str:
    lines = (line.partition(":") for line in read_setting(Path("/proc/cpuinfo")).splitlines())
    return next((value.strip() for name, _, value in lines if name.strip() == key), "")
