"""Racing a llama-bench program, which is a stand-in here, and the trial of a peer's settings."""

import json
import math
import random
import signal
import sys
from pathlib import Path

import psutil
import pytest

import cflow
from cflow.host.files import cache_folder
from cflow.measure.bench import race
from cflow.measure.peers import fairness, llama_bench
from cflow.measure.workload import Workload
from cflow.studies.geometries import GEOMETRIES
from cflow_lab.cli import main

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a script")
SPEC = GEOMETRIES["smollm2-135m"].replace(
    layers=2, width=64, heads=4, kv_heads=2, head_dim=32, dense_width=64, vocab_size=96
)
MODEL = cflow.random_model(SPEC)


def fake(folder, kind="ik", **behaviour):
    folder.mkdir(exist_ok=True)
    (folder / "behaviour.json").write_text(json.dumps(behaviour | {"kind": kind}))
    source = Path(__file__).with_name("fake_llama_bench.py").read_text()
    return script(folder, f"#!{sys.executable} -S\n{source}")


def script(folder, text):
    path = folder / "llama-bench"
    path.write_text(text)
    path.chmod(0o755)
    return path


def calls(folder):
    return [json.loads(line) for line in (folder / "calls.jsonl").read_text().splitlines()]


def bench(against, **work):
    return cflow.bench(MODEL, against=against, tokens=4, rounds=2, threads=1, **work)


@pytest.mark.parametrize(
    ("kind", "work", "gains", "speed", "flags"),
    [
        ("ik", {}, {"--run-time-repack 1": 2, "--merge-qkv 1": 1.5}, 300, "--mmap 0"),
        ("ik", {"depth": 9}, {"--flash-attn 1": 0.5, "--merge-qkv 1": 0.9}, 100, "-gp 9,4"),
        ("mainline", {"depth": 9, "prefill": True}, {"--repack 0": 2}, 200, "--n-depth 9"),
        ("mainline", {}, {"--flash-attn off": 1.25}, 125, "--load-mode none"),
        ("old", {"prefill": True}, {"--flash-attn 1": 2}, 200, "--n-prompt 4 --n-gen 0"),
    ],
)
def test_the_program_races_warm_and_at_its_best(tmp_path, kind, work, gains, speed, flags):
    result = bench(fake(tmp_path / "a folder", kind, gains=gains), **work)
    theirs, last = result.engines[1], calls(tmp_path / "a folder")[-1]
    assert theirs.tokens_per_second == pytest.approx(speed)
    assert flags in last["line"]
    assert last["tunables"] == fairness.huge_page_variables().get("GLIBC_TUNABLES")
    assert theirs.engine == f"{'ik_llama.cpp' if kind == 'ik' else 'llama-bench'} abc1234"
    chosen = theirs.settings.split(";")[0]
    assert all((words in chosen) == (gain > 1) for words, gain in gains.items())
    assert result.logit_correlation is None
    assert "could not be checked" in repr(result)


@pytest.mark.parametrize("path", ["./llama-bench", "~/llama-bench"])
def test_the_command_takes_a_path_as_people_type_it(tmp_path, monkeypatch, capsys, path):
    fake(tmp_path)
    cflow.save(MODEL, tmp_path / "model.cflow")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CFLOW_CACHE", str(cache_folder()))  # so that it does not follow HOME
    monkeypatch.setenv("HOME", str(tmp_path))
    main(["bench", "model.cflow", f"--against={path}", "--tokens=4", "--rounds=2", "--json"])
    theirs = json.loads(capsys.readouterr().out)["engines"][1]
    assert theirs["tokens_per_second"] == pytest.approx(100)


def test_several_peers_share_our_rounds(tmp_path):
    programs = [fake(tmp_path / "a", "old"), fake(tmp_path / "b", "old", gains={"--model": 2})]
    slow, fast = race(MODEL, programs, Workload(4), 2, {"threads": 1})
    assert slow.ratio.value == pytest.approx(2 * fast.ratio.value)


def test_a_great_depth_is_filled_once_in_each_of_a_programs_rounds(tmp_path):
    program = llama_bench.BenchProgram(fake(tmp_path, gains={"--flash-attn 0": 2}))
    (tmp_path / "model.gguf").write_bytes(b"GGUF")  # the stand-in reads no more
    how = {"gguf": tmp_path / "model.gguf", "program_rounds": 2}
    race(MODEL, [program], Workload(4), 2, {"threads": 1}, **how)
    before = len(calls(tmp_path))
    race(MODEL, [program], Workload(4, 1100), 5, {"threads": 1}, **how)
    lines = [call["line"] for call in calls(tmp_path)[before:]]
    assert len(lines) == 2
    for words in ("-gp 1100,4", "--repetitions 1", "--flash-attn 1"):
        assert all(words in line for line in lines)


def test_the_share_of_the_roof_counts_the_kv_cache(tmp_path):
    result = bench(fake(tmp_path), depth=100)
    # Keys and values, 2 layers, 2 heads of 32, in f16. The four tokens see 101 to 104 positions.
    assert result.kv_cache_bytes == 2 * 2 * 2 * 32 * 2 * 102.5
    for engine in result.engines:
        read = engine.tokens_per_second * (result.streamed_bytes + result.kv_cache_bytes)
        assert engine.share_of_roof == pytest.approx(read / 1e9 / result.roof_gb_per_second)


def test_a_setting_that_crashes_is_left_out_and_reported(tmp_path):
    theirs = bench(fake(tmp_path, crash_with="--flash-attn 1")).engines[1]
    assert theirs.settings.startswith("--flash-attn 0")
    assert "failed with --flash-attn 1" in theirs.settings


@pytest.mark.parametrize(
    ("behaviour", "work", "message"),
    [
        ({"crash_with": "--model", "log": "out of luck"}, {}, r"(?s)crashed.*out of luck"),
        ({"crash_with": "--model", "signal": int(signal.SIGILL)}, {}, "this CPU lacks"),
        ({"output": "| model | t/s |"}, {}, "did not report one timing"),
        ({"output": "[{}, {}]"}, {}, "did not report one timing"),
        ({"report": {"samples_ns": []}}, {}, "did not report one timing"),
        ({"report": {"n_gen": 128}}, {}, "but timed"),
        ({"report": {"n_threads": 8}}, {}, "but timed"),
        ({"log": "warning: debug build, performance may be affected"}, {}, "is a debug build"),
        ({"kind": "old"}, {"depth": 5}, "no flag for that depth"),
        ({"kind": "ik"}, {"depth": 5, "prefill": True}, "no flag for that depth"),
    ],
)
def test_a_program_that_cannot_race_is_refused(tmp_path, behaviour, work, message):
    with pytest.raises(cflow.CflowError, match=message):
        bench(fake(tmp_path, **{"kind": "old"} | behaviour), **work)


def test_what_is_no_llama_bench_is_refused(tmp_path):
    for against in ("llamacpp", tmp_path, tmp_path / "absent", "x" * 5000, "a\0b", 3):
        with pytest.raises(cflow.CflowError, match="or the path of a llama-bench"):
            bench(against)
    with pytest.raises(cflow.CflowError, match="is not a llama-bench"):
        bench(script(tmp_path, "#!/bin/sh\necho usage: llama-cli"))
    with pytest.raises(cflow.CflowError, match="Cannot run"):
        bench(script(tmp_path, "no program at all"))
    fake(tmp_path).chmod(0o644)
    with pytest.raises(cflow.CflowError, match=r"Cannot run.*Permission denied"):
        bench(tmp_path / "llama-bench")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the libraries of a process")
def test_the_loaded_library_tells_the_vector_instructions(tmp_path, monkeypatch):
    package = Path(pytest.importorskip("llama_cpp").__file__).parent
    program = fake(tmp_path, "old", library=str(package / "lib" / "libggml-cpu.so"))
    monkeypatch.setattr(llama_bench, "cpu_features", lambda: frozenset({"avx2", "neon"}))
    with pytest.raises(cflow.CflowError, match=r"built without (AVX2|NEON), which"):
        bench(program)


def test_ctrl_c_leaves_no_process(tmp_path):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            bench(fake(tmp_path, interrupt=True))
    finally:
        signal.signal(signal.SIGINT, before)
    (call,) = calls(tmp_path)
    assert not psutil.pid_exists(call["pid"])


@pytest.mark.parametrize("seed", range(40))
def test_one_slow_moment_never_gives_a_peer_a_worse_setting(seed):
    generator = random.Random(seed)
    gains = {name: generator.choice([0.8, 1.25]) for name in "abcd"}

    def trial(slow_run):
        runs = iter(range(100))

        def speed_of(settings):
            speed = math.prod(gains[name] for name, on in settings.items() if on)
            return speed / 2 if next(runs) == slow_run else speed

        best, _ = fairness.best_settings({}, dict.fromkeys(gains, True), speed_of)
        return set(best)

    good = {name for name, gain in gains.items() if gain > 1}
    assert trial(slow_run=None) == good
    assert all(trial(slow_run) <= good for slow_run in range(20))
