"""Any `llama-bench` program as a peer. It is the benchmark of llama.cpp and of its forks, such as
ik_llama.cpp. Their flags differ, so its --help decides which of them it is given."""

import dataclasses
import json
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from cflow.errors import CflowError, require
from cflow.host.cpu import cpu_features
from cflow.measure.peers import fairness
from cflow.measure.peers.program import Finished, run_program
from cflow.measure.workload import Workload

Flags = dict[str, str]
_HELP_SECONDS = 60
_ON_THE_CPU = {"--n-gpu-layers": "0", "--no-op-offload": "1"}
# Repacking lays the weights out anew at load, as our tiles do. Its flag has two names.
_REPACKING = ("--run-time-repack", "--repack")
# These lay the same work out otherwise. Flags that would skip work, or round more, are not tried.
_CHANGES = {"--merge-qkv": "1", "--rope-cache": "1", "--poll": "100"}
_CHANGES_FOR_DENSE = {"--no-fused-up-gate": "1"}
_CHANGES_FOR_EXPERTS = {"--fused-moe": "0", "--merge-up-gate-experts": "1"}
# ik_llama.cpp lists this flag in its help, but accepts only the short form.
_SPELLINGS = {"--merge-up-gate-experts": "-muge"}
_SMALLER_UBATCH = 128  # tokens of a prompt that go through the layers together; its default is 512
# ggml has a function for each flag, such as ggml_cpu_has_avx2. A child process calls them, so that
# a library that crashes cannot take this process with it.
_ASK_LIBRARY = """
import ctypes, json, sys
library = ctypes.CDLL(sys.argv[1])
getattr(library, "ggml_cpu_init", int)()
asked = {flag: getattr(library, "ggml_cpu_has_" + flag.lower(), None) for flag in sys.argv[2:]}
print(json.dumps({flag: bool(has()) for flag, has in asked.items() if has}))
"""


class BenchProgram:
    """A `llama-bench`, and the flags that it knows."""

    def __init__(self, path: Path) -> None:
        require(
            os.path.isfile(path),  # noqa: PTH113 (Path.is_file raises for a name that is too long)
            "against must be 'llama.cpp', 'transformers' or the path of a llama-bench program, "
            f"and {path} is not a file.",
        )
        self.path = path.absolute()
        answer = run_program(self.path, ["--help"], most_seconds=_HELP_SECONDS)
        self._help = answer.output + answer.log
        self.tuned: dict[object, tuple[Flags, list[Flags]]] = {}  # what each trial has found
        self.sample: tuple[Finished, dict[str, Any]] | None = None  # its first good run
        require(
            self.knows("--n-prompt") and self.knows("--n-gen") and self.knows("--repetitions"),
            f"{path} is not a llama-bench: its --help lists other flags. Give the program of that "
            "name from a build of llama.cpp or ik_llama.cpp.",
        )

    def knows(self, flag: str) -> bool:
        return re.search(rf"\s{flag}[\s,]", self._help) is not None

    def known(self, flags: Flags) -> Flags:
        return {flag: value for flag, value in flags.items() if self.knows(flag)}

    def flash_attention(self, on: bool) -> Flags:
        in_words = re.search(r"--flash-attn\s+<on\|", self._help)
        return {"--flash-attn": (("off", "on") if in_words else ("0", "1"))[on]}

    def work_flags(self, work: Workload) -> tuple[Flags, dict[str, int]]:
        """The flags that ask for `work`, and what its report must then say that it did."""
        prompt, decoded = (work.tokens, 0) if work.prefill else (0, work.tokens)
        flags = {"--n-prompt": str(prompt), "--n-gen": str(decoded)}
        done = {"n_prompt": prompt, "n_gen": decoded}
        if not work.depth:
            return flags, done
        if self.knows("--n-depth"):
            return flags | {"--n-depth": str(work.depth)}, done | {"n_depth": work.depth}
        require(
            self.knows("-gp") and not work.prefill,
            f"{self.path} cannot time a {work}: it has no flag for that depth. Leave out depth.",
        )
        # This reads a prompt, and times only the tokens that it decodes after that.
        flags |= {"--n-gen": "0", "-gp": f"{work.depth},{work.tokens}"}
        return flags, done | {"n_prompt": work.depth}


class LlamaBench:
    """A `llama-bench` as a peer. A call starts the program, which runs the workload, and gives
    tokens a second."""

    def __init__(
        self, program: BenchProgram, file: Path, work: Workload, threads: int, *, has_experts: bool
    ) -> None:
        self._program, self._file, self._work, self._threads = program, file, work, threads
        self._copied = fairness.can_copy(file.stat().st_size)
        trial = fairness.trial_work(work, file.stat().st_size)
        # Every run of a program fills the depth anew, so a great depth takes the settings of none.
        # Of those, only flash attention has to do with the depth, and it gains with it.
        is_deep = work.depth > fairness.DEEPEST_TRIAL
        trial = dataclasses.replace(trial, depth=0) if is_deep else trial
        likely, changes = self._choices(trial, has_experts)
        if (key := (file, trial, threads)) not in program.tuned:
            program.tuned[key] = fairness.best_settings(
                likely, changes, lambda settings: self._speed(trial, settings)
            )
        self._settings, failed = program.tuned[key]
        if is_deep:
            self._settings = self._settings | program.known(program.flash_attention(True))
        self.about = self._about(changes, failed)
        self.peak_bytes = 0

    def __call__(self) -> float:
        time.sleep(fairness.SETTLE_SECONDS)
        speed, finished, _ = self._run(self._work, self._settings)
        time.sleep(fairness.SETTLE_SECONDS)
        self.peak_bytes = max(self.peak_bytes, finished.peak_bytes)
        return speed

    def _choices(self, trial: Workload, has_experts: bool) -> tuple[Flags, Flags]:
        """The settings that are likely to be best, and the changes to them that are worth a try."""
        program = self._program
        likely, changes = program.flash_attention(True), program.flash_attention(False)
        likely |= dict.fromkeys(_REPACKING, "1" if self._copied else "0")
        if self._copied:
            changes |= dict.fromkeys(_REPACKING, "0")
            likely |= {"--load-mode": "none"} if program.knows("--load-mode") else {"--mmap": "0"}
        changes |= _CHANGES | (_CHANGES_FOR_EXPERTS if has_experts else _CHANGES_FOR_DENSE)
        if trial.prefill and trial.tokens > _SMALLER_UBATCH:
            changes["--ubatch-size"] = str(_SMALLER_UBATCH)
        return program.known(likely), program.known(changes)

    def _speed(self, work: Workload, settings: Flags) -> float:
        speed, finished, report = self._run(work, settings)
        self._program.sample = self._program.sample or (finished, report)
        return speed

    def _run(self, work: Workload, settings: Flags) -> tuple[float, Finished, dict[str, Any]]:
        """One run's speed, output and report. The work is done twice, and the second time counts:
        ours is warm as well. Filling a great depth warms it enough."""
        program = self._program
        flags, expected = program.work_flags(work)
        flags |= {"--model": str(self._file), "--threads": str(self._threads)}
        flags["--repetitions"] = "1" if work.depth > fairness.DEEPEST_TRIAL else "2"
        flags |= {"--output": "json"} | program.known(_ON_THE_CPU) | settings
        arguments = _words(flags) + ["--no-warmup"] * program.knows("--no-warmup")
        finished = run_program(program.path, arguments, list_libraries=not program.sample)
        try:
            # Some builds print lines of their own around the report.
            start = re.search(r"^\[\s*\{", finished.output, re.MULTILINE)
            (report,), _ = json.JSONDecoder().raw_decode(
                finished.output, start.start() if start else 0
            )
            speed = work.tokens * 1e9 / report["samples_ns"][-1]
        except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
            raise CflowError(
                f"{program.path} did not report one timing as JSON, as a llama-bench does. It "
                f"printed: {finished.output[-300:]!r}"
            ) from error
        expected["n_threads"] = self._threads
        done = {key: report.get(key) for key in expected}
        require(done == expected, f"{program.path} was asked for {expected}, but timed {done}.")
        return speed, finished, report

    def _about(self, changes: Flags, failed: list[Flags]) -> dict[str, Any]:
        assert self._program.sample
        finished, report = self._program.sample
        chosen = self._settings
        notes = [" ".join(_words(chosen)), fairness.memory_text(self._copied)]
        if declined := {
            flag: value for flag, value in changes.items() if chosen.get(flag) != value
        }:
            notes.append(f"also tried {' '.join(_words(declined))}")
        for settings in failed:
            unlike = {flag: value for flag, value in settings.items() if chosen.get(flag) != value}
            notes.append(f"it failed with {' '.join(_words(unlike or settings))}")
        notes += ["f16 KV cache", check_program_build(finished, cpu_features())]
        name = "ik_llama.cpp" if self._program.knows("--run-time-repack") else "llama-bench"
        commit = report.get("build_commit", "unknown")
        version = name if commit == "unknown" else f"{name} {commit}"
        return {"version": version, "settings": "; ".join(filter(None, notes)), "kv_value_bytes": 2}


def _words(flags: Flags) -> list[str]:
    return [word for flag, value in flags.items() for word in (_SPELLINGS.get(flag, flag), value)]


def check_program_build(finished: Finished, features: frozenset[str]) -> str:
    """Refuse a slow build, or else describe it. The program does not say which vector instructions
    it uses, but the ggml library that it loaded does, if that is a file of its own."""
    remedy = "Build it on this computer, as a release build for the native CPU."
    require(
        "debug build" not in finished.log,
        f"This llama-bench is a debug build, so beating it would mean nothing. {remedy}",
    )
    built_with: dict[str, bool] = {}
    for library in finished.libraries:
        if re.match(r"(lib)?ggml(-cpu[\w.-]*)?\.(so|dll)", library.name):
            question = ["-I", "-c", _ASK_LIBRARY, str(library), *fairness.VECTOR_FLAGS.values()]
            with suppress(CflowError, ValueError):
                built_with |= json.loads(run_program(Path(sys.executable), question).output)
    fairness.require_vectors(
        [flag for flag, has in built_with.items() if not has], features, remedy
    )
    if not built_with:
        return "its vector instructions could not be checked"
    return (
        f"built with {', '.join(flag for flag, has in built_with.items() if has) or 'no vectors'}"
    )
