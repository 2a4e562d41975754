"""A stand-in for llama-bench, with the flags of mainline or of ik_llama.cpp. It runs no model: its
speed follows from its flags. It reads how to behave from behaviour.json beside it, and adds each
call to calls.jsonl."""

import argparse
import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

FOLDER = Path(sys.argv[0]).parent
COMMON = ["model", "n-prompt", "n-gen", "threads", "repetitions", "output", "n-gpu-layers"]
FLAGS = {
    "old": {"--flash-attn": "0|1", "--mmap": "0|1"},
    "mainline": {
        "--flash-attn": "on|off|auto",
        "--load-mode": "auto|none|mmap",
        "--repack": "0|1",
        "--n-depth": "",
    },
    "ik": {
        "--flash-attn": "0|1",
        "--mmap": "0|1",
        "--run-time-repack": "0|1",
        "--merge-qkv": "0|1",
        "-gp": "",
    },
}


def main():
    behaviour = json.loads((FOLDER / "behaviour.json").read_text())
    flags = {f"--{name}": "" for name in COMMON} | FLAGS[behaviour["kind"]]
    if sys.argv[1:] == ["--help"]:
        print("options:", *(f"  {flag} <{to or 'n'}>" for flag, to in flags.items()), sep="\n")
        return
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag, values in flags.items():
        parser.add_argument(flag, choices=values.split("|") if values else None)
    given, line = parser.parse_args(), " ".join(sys.argv[1:])
    assert Path(given.model).read_bytes()[:4] == b"GGUF"
    with (FOLDER / "calls.jsonl").open("a") as calls:
        call = {"line": line, "pid": os.getpid(), "tunables": os.environ.get("GLIBC_TUNABLES")}
        print(json.dumps(call), file=calls)
    print(behaviour.get("log", ""), file=sys.stderr, flush=True)
    if behaviour.get("crash_with", "\0") in line:
        os.kill(os.getpid(), behaviour.get("signal", signal.SIGTERM))
    if behaviour.get("interrupt"):
        time.sleep(0.1)
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(60)
    if "library" in behaviour:
        ctypes.CDLL(behaviour["library"])
        time.sleep(0.6)
    print(behaviour.get("output") or json.dumps([report(given, line, behaviour)], indent=2))


def report(given, line, behaviour):
    prompt, decoded = int(given.n_prompt), int(given.n_gen)
    timed = prompt + decoded
    if getattr(given, "gp", None):
        assert not timed, "a real one would run a second test"
        prompt, decoded = map(int, given.gp.split(","))
        timed = decoded
    speed = 100
    for words, factor in behaviour.get("gains", {}).items():
        speed *= factor if words in line else 1
    warm = round(timed / speed * 1e9)
    return {
        "build_commit": "abc1234",
        "n_threads": int(given.threads),
        "n_prompt": prompt,
        "n_gen": decoded,
        "n_depth": int(getattr(given, "n_depth", None) or 0),
        "samples_ns": [3 * warm] + [warm] * (int(given.repetitions) - 1),
    } | behaviour.get("report", {})


if __name__ == "__main__":
    main()
