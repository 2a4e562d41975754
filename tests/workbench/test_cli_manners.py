"""What all commands have in common: sizes, JSON, errors, progress bars and the files they write."""

import io
import json
import shlex
from pathlib import Path

import pytest

import cflow
from cflow.host.units import parse_size
from cflow_lab.cli import main

SHEET = "--cores 4 --ghz 3 --memory DDR4-3200"
SHORT = "--max-tokens 8 --threads 1"
ONE_STEP = "--corpus stories --tokens 16 --batch 1 --sequence 16 --continue"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main(shlex.split(line)) == status
        return capsys.readouterr()

    return run


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"JSON has no {name}"))


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("500MB", 500_000_000),
        ("8 GiB", 8 * 2**30),
        (" 1.5gb ", 1_500_000_000),
        (".5 KiB", 512),
        ("4.1 MB", 4_100_000),
        ("340e6", 340_000_000),
        ("1_000", 1000),
        ("0", 0),
        (2.5e9, 2_500_000_000),
    ],
)
def test_a_size_may_have_a_unit(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize(
    "size", ["", "MB", "8G", "1,5 GB", "-1MB", "nan", "1e999", "0.5", -1, True]
)
def test_what_is_no_size_is_refused_by_name(size):
    with pytest.raises(cflow.CflowError, match=r"^ram_bytes "):
        parse_size(size, "ram_bytes")


def test_flags_and_sweeps_take_sizes(run):
    question = f"fit standard --size 31b {SHEET} --json"
    spelt, plain = (
        run(f"{question} {flags}").out
        for flags in (
            "--ram-gb '16384 MiB' --expert-cache-bytes 500MB",
            "--ram-gb 16 --expert-cache-bytes 500000000",
        )
    )
    assert spelt == plain
    assert 4e8 < json.loads(spelt)["on_disk"]["expert_cache_bytes"] <= 5e8
    run(f"perplexity standard stories {SHORT} --storage disk --expert-cache-bytes '1 MiB'")
    rows = json.loads(run("sweep standard 'prefetch_bytes=1kB,2 KiB' --measure misses --json").out)
    assert [row["prefetch_bytes"] for row in rows] == [1000, 2048]


def test_fit_takes_the_knobs(run):
    machine = cflow.machine(cores=4, ghz=3, ram_gb=32, memory="DDR4-3200")
    spec = cflow.preset("standard", size="31b", top_k=1, skip_layers=[2, 3])
    printed = run(f"fit standard --size 31b {SHEET} --ram-gb 32 --top-k 1 --skip-layers 2-3").out
    assert printed == f"{cflow.fit(spec, machine=machine)}\n"


def test_fit_takes_ram_alone(run, monkeypatch):
    asked = []
    known = cflow.machine(cores=4, ghz=3, ram_gb=8, memory="DDR4-3200")
    answer = cflow.fit("standard", machine=known)
    monkeypatch.setattr(cflow, "fit", lambda _, machine: asked.append(machine) or answer)
    run("fit standard --ram-gb 3")
    assert (asked[0].ram_bytes, asked[0].cores) == (3 * 2**30, cflow.machine().cores)


def test_convert_and_inspect_print_json(run):
    written = strict_json(run("convert standard a.cflow --quant q8_0 --tile 64x64 --json").out)
    size = Path("a.cflow").stat().st_size
    assert written == {"out": "a.cflow", "file_bytes": size, "quant": "q8_0"}
    facts = strict_json(run("inspect a.cflow --json").out)
    spec = cflow.load_spec("standard")
    assert (facts["tile"], facts["quant"]) == ([64, 64], "q8_0")
    assert (facts["parameters"], facts["spec"]["layers"]) == (spec.parameters, spec.layers)


def test_a_sweep_prints_null_for_what_a_failed_point_lacks(run):
    good, bad = strict_json(run("sweep standard top_k=1,99 --measure misses --json").out)
    assert good["error"] is None and good["l1"] > 0
    assert bad["l1"] is None and "99" in bad["error"]


def test_lab_prints_json(run, tmp_path):
    outcome = strict_json(run("lab --copy-only --folder mine --json").out)
    assert Path(outcome["folder"]).samefile(tmp_path / "mine")


@pytest.mark.slow
def test_retrofit_prints_json(run):
    flags = "--layers 2-3 --text stories --max-tokens 256 --held-out held.txt --json"
    Path("held.txt").write_text("Tom had a red ball. He threw it to his dog.")
    result = strict_json(run(f"retrofit standard a.cflow {flags}").out)
    assert result["dense_delay"] == [0, 0, 1, 1, 0, 0]
    assert result["path_bytes"] == cflow.traffic(cflow.load_spec("a.cflow")).path_bytes
    assert result["untouched"]["kl"] > 0 < result["repaired"]["kl"]


@pytest.mark.slow
def test_train_prints_json_and_no_bar(run):
    pytest.importorskip("torch")
    printed = run(f"train standard {ONE_STEP} --limit-bytes 20kB --json")
    result = strict_json(printed.out)
    assert (result["step"], result["steps"]) == (1, 1)
    assert result["validation_loss"] == cflow.load(result["out"]).card.training["validation_loss"]
    assert "validation loss" in printed.err and "\r" not in printed.err


def test_a_bar_is_drawn_only_on_a_terminal(run, monkeypatch):
    assert run("convert standard a.cflow").err == ""
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    run("convert standard b.cflow")
    assert "Writing" in terminal.getvalue()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("generate standard --prompt a --context 0", "Error: --context must be"),
        ("generate standard --prompt a --top-p 2", "Error: --top-p must be"),
        ("generate standard --prompt 'a b c d' --context 2", "the context holds 2"),
        ("generate standard --prompt 'a b c d' --context 2", "give a larger --context."),
        (
            "generate standard --prompt a --storage ram --lookahead 1",
            "--expert-cache-bytes and --lookahead apply only to the disk. Leave --storage out.",
        ),
        (
            "bench standard --storage ram --stream all",
            "--stream and --disk-gb-per-second apply only",
        ),
        ("bench standard --quant f32 --activations int8", "--activations f32, or --quant q8_0."),
        ("bench standard --skip-layers 9", "Each of --skip-layers must"),
        ("bench standard --dense-delay 0,0,0,0,0,9", "--dense-delay[5] must"),
        ("convert standard a.safetensors --tile 8x32", "Leave --tile out"),
        ("sensitivity standard stories", "--top-k and --cache-bias, or --skip-layers."),
        ("fit standard --cores 4 --memory DDR4-3200", "needs --ghz and --ram-gb too"),
        ("fit standard --cores 4 --ghz 3 --ram-gb 8", "--memory-gb-per-second, or --memory,"),
        ("train standard --learning-rate 0", "--learning-rate must"),
        ("train standard --out a.txt", "--out must end in"),
        ("sweep standard top_k=1 --text stories", "Only --measure quality reads a text"),
        ("sweep standard top_k=1 --text stories", "leave --text out"),
        # A sweep's settings are typed as keywords, and so they stay.
        ("sweep standard top_k=99 --measure misses", "The first: top_k must"),
        ("sweep arch5 storage=disk", "or use storage=ram."),
        ("generate standard --prompt a --ram-bytes 50MB", "It would fit with --ram-bytes "),
        ("sweep standard top_k=1 top-k=2", "given twice"),
    ],
)
def test_an_error_names_flags(run, line, words):
    assert words in run(line, status=1).err


@pytest.mark.parametrize(
    "name", ["top_k.txt", "my top_k notes.txt", "max_tokens/a.txt", "cflow.save storage='disk'.txt"]
)
def test_an_error_leaves_the_users_path_alone(run, name):
    assert str(Path(name)) in run(f"perplexity standard {shlex.quote(name)}", status=1).err


def test_a_key_in_a_file_is_not_taken_for_a_flag(run):
    sheet = {"cores": 4, "ghz": 3, "ram_gb": 0, "memory": "DDR4-3200"}
    Path("laptop.json").write_text(json.dumps(sheet))
    assert "laptop.json: ram_gb must" in run("fit standard --machine laptop.json", status=1).err


def test_a_remedy_is_no_python_call(run):
    Path("config.json").write_text("{}")
    error = run("sensitivity standard 'Some words' --top-k 1", status=1).err
    error += run("generate standard --prompt a --draft config.json", status=1).err
    assert "[text]" not in error and "cflow." not in error


def test_a_second_sweep_gets_a_file_of_its_own_and_each_resumes(run):
    first, second = (
        f"sweep {name} top_k=1 --measure misses" for name in ("standard", "arch2_4_combined")
    )
    run(first)
    rows = Path("sweep.jsonl").read_bytes()
    assert "sweep-2.jsonl" in run(second).out
    assert "sweep-2.jsonl" in run(second.replace("top_k=1", "top_k=1,2")).out
    assert "sweep.jsonl" in run(first).out
    assert Path("sweep.jsonl").read_bytes() == rows
    assert list(cflow.load_sweep("sweep-2.jsonl").top_k) == [1, 2]
    assert "sweep.jsonl" in run(f"{second} --out sweep.jsonl", status=1).err
    assert "no_such" in run("sweep standard no_such=1", status=1).err
    assert {path.name for path in Path().iterdir()} == {"sweep.jsonl", "sweep-2.jsonl"}


@pytest.mark.parametrize(
    "line",
    [
        "sensitivity standard text.csv --top-k 1 --csv ./text.csv",
        "sensitivity standard text.csv --top-k 1 --csv link.csv",
        "sensitivity a.cflow stories --top-k 1 --csv a.cflow",
        "sensitivity folder stories --top-k 1 --csv folder/config.json",
        "sweep standard top_k=1 --measure quality --text text.csv --csv text.csv",
        "sweep standard corpus=text.csv --measure training --csv text.csv",
        "sweep standard top_k=1 --measure misses --csv rows.txt --out rows.txt",
        "sweep standard top_k=1 --measure misses --csv sweep.jsonl",
        "sweep a.cflow top_k=1 --measure misses --out a.cflow",
        "convert a.cflow a.cflow --quant q8_0",
        "retrofit a.cflow a.cflow",
        "train standard --teacher a.safetensors --out a.safetensors",
    ],
)
def test_no_command_replaces_its_own_input(run, line):
    for name in ("a.cflow", "a.safetensors"):
        cflow.save(cflow.load("standard"), name)
    Path("text.csv").write_text("text\nTom ran home.\n")
    Path("link.csv").hardlink_to("text.csv")
    Path("folder").mkdir()
    Path("folder/config.json").write_text("{}")

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = files()
    assert "would replace" in run(line, status=1).err
    assert files() == before


@pytest.mark.parametrize(
    "line", ["convert standard {} --calibrate stories", "retrofit standard {} --text stories"]
)
def test_another_programs_weights_are_refused_before_the_work(run, monkeypatch, line):
    for work in ("calibrate", "retrofit"):
        monkeypatch.setattr(cflow, work, lambda *_, **__: pytest.fail("The work began."))
    Path("theirs.safetensors").write_bytes(b"not ours")
    assert "not written by cflow-lab" in run(line.format("theirs.safetensors"), status=1).err


def test_a_sweep_of_fit_shows_where_the_experts_are(run):
    for name, ram_gb in (("small", 16), ("large", 64)):
        sheet = {"cores": 4, "ghz": 3, "ram_gb": ram_gb, "memory": "DDR4-3200"}
        Path(f"{name}.json").write_text(json.dumps(sheet))
    printed = run("sweep standard size=31b machine=small.json,large.json --measure fit").out
    assert [line.split()[2] for line in printed.splitlines()[:3]] == ["storage", "disk", "ram"]
