"""The command line, from the checkout and from a built wheel."""

import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import cflow
from cflow.measure.compare import Comparison
from cflow.measure.estimate import Ratio
from cflow_lab.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


def test_generate(run, shipped):
    expected = "".join(
        token.text for token in cflow.Engine(shipped).generate("Once upon a time", max_tokens=20)
    )
    assert (
        run(
            "generate",
            "arch2_4_combined",
            "--prompt",
            "Once upon a time",
            "--temperature=0",
            "--max-tokens=20",
            "--tile=16x64",
        )
        == f"Once upon a time{expected}\n"
    )
    assert (
        len(run("generate", "standard", "--size=tiny", "--prompt=1 2", "--max-tokens=3").split())
        == 5
    )


def test_convert_inspect_and_perplexity(run, story_file):
    run("convert", "standard", "é dir/a.vflow", "--quant=q8_0", "--tile=64x64")
    described = run("inspect", "é dir/a.vflow")
    assert all(
        fact in described for fact in (".vflow, version 3, tiles 64×64", "q8_0", "are right")
    )
    plain, late = (
        json.loads(run("perplexity", "é dir/a.vflow", story_file, "--json", *flags))
        for flags in ([], ["--dense-delay=2"])
    )
    assert late["perplexity"] > plain["perplexity"]
    assert late["origin"] == "trained for another wiring"


def test_inspect_verifies_a_file_that_is_too_large_to_verify_on_loading(run, tmp_path, monkeypatch):
    monkeypatch.setattr("cflow.formats.container.VERIFY_ON_LOAD_BYTES", 0)
    run("convert", "standard", "a.cflow")
    with (tmp_path / "a.cflow").open("r+b") as file:
        file.seek(500_000)
        file.write(b"damage")
    cflow.load("a.cflow")
    assert "checksum of its weights" in run("inspect", "a.cflow", status=1)


def test_bench_and_sweep(run, tmp_path):
    result = json.loads(
        run("bench", "standard", "--json", "--tokens=8", "--rounds=2", "--threads=2")
    )
    assert (
        result["streamed_bytes"]
        == cflow.traffic(cflow.preset("standard", size="tiny")).streamed_bytes
    )
    assert result["engines"][0]["gb_per_second"] == pytest.approx(
        result["tokens_per_second"] * result["streamed_bytes"] / 1e9
    )
    assert "row_major" in run(
        "sweep",
        "standard",
        "top-k=1,2",
        "tile=8x32,row_major",
        "--measure=misses",
        "--csv=table.csv",
    )
    assert len((tmp_path / "table.csv").read_text().splitlines()) == 5


def test_tune_names_the_fastest_options_as_the_engine_takes_them(run, shipped, monkeypatch):
    def compare(usual, candidate, seconds):
        gain = {(512, 256): 1.2, (32, 1024): 1.5}.get(candidate.get("tile"), 0.9)
        gain = 1.3 if candidate.get("prefetch_bytes") == 2304 else gain
        return Comparison(1.0, gain, Ratio(gain, gain - 0.05, gain + 0.05))

    monkeypatch.setattr("cflow.studies.small_studies.compare", compare)
    *_, advice, flags = run("tune", "standard").splitlines()
    advice, flags = advice.removeprefix("Best here: "), flags.removeprefix("As flags: ")
    assert flags.startswith("--tile 32x1024 --prefetch-bytes 2304 ")
    run("generate", "standard", "--prompt=Tom", "--max-tokens=1", *flags.split())
    best = json.loads(run("tune", "standard", "--json"))["best"]
    assert (best["tile"], best["prefetch_bytes"]) == ([32, 1024], 2304)
    assert advice.startswith("cflow.Engine(model, tile=(32, 1024), prefetch_bytes=2304, ")
    assert eval(advice, {"cflow": cflow, "model": shipped}).logits([1]).shape == (1, 2048)


def test_tune_tries_the_papers_tile_and_not_the_default_against_itself(run, monkeypatch):
    tie = Comparison(1.0, 1.0, Ratio(1.0, 0.9, 1.1))
    monkeypatch.setattr("cflow.studies.small_studies.compare", lambda *sides, seconds: tie)
    heading, *trials, _, _ = run("tune", "standard").splitlines()
    assert "tile=(128, 1024)" in heading
    assert [sum(tile in line for line in trials) for tile in ("(128, 256)", "(128, 1024)")] == [
        1,
        0,
    ]


@pytest.mark.slow
def test_every_claim_runs_and_those_that_do_not_rest_on_time_have_their_verdicts(run):
    """tests/studies/test_verdicts.py checks the other verdicts, on made-up timings."""
    claims = json.loads(run("claims", "--quick", "--json"))["claims"]
    assert [claim["number"] for claim in claims] == list(range(1, 22))
    without_result = {claim["number"] for claim in claims if not claim["figures"]}
    assert without_result <= {8, 9, 13}  # these need direct I/O, llama.cpp and a second core
    recorded = ("recorded", "partly recorded")
    assert [claim["number"] for claim in claims if claim["basis"] in recorded] == [17, 19, 20, 21]
    assert [claims[number - 1]["verdict"] for number in (1, 2, 3, 5)] == ["holds"] * 4
    assert claims[14]["verdict"] == "cannot be tested here"
    assert round(claims[0]["figures"][0]["value"], 1) == 16


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "nothing", "--prompt=a"], "is unknown"),
        (["generate", "standard", "--prompt="], "empty"),
        (["generate", "standard", "--size=tiny", "--prompt=hello"], "no tokenizer"),
        (["bench", "standard", "--tile=7x7"], "rows"),
        (["convert", "standard", "out.bin"], "must end in"),
        (["perplexity", "standard", "missing.txt"], "Cannot read"),
        (["train", "standard", "--corpus=missing.txt"], "Cannot read"),
    ],
)
def test_errors_are_one_line_of_words(run, arguments, cause):
    assert cause in run(*arguments, status=1).splitlines()[-1]


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_output_survives_a_pipe_that_lacks_its_characters(monkeypatch, encoding):
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding, write_through=True) for _ in range(2))
    monkeypatch.setattr(sys, "stdout", out)
    monkeypatch.setattr(sys, "stderr", err)
    with pytest.raises(SystemExit, match="0"):
        main(["generate", "--help"])
    assert b"?d, in layers" in out.buffer.getvalue()
    assert main(["inspect", "δ.cflow"]) == 1
    assert b"?.cflow" in err.buffer.getvalue()


def test_the_notebooks_are_copied_and_edits_are_kept(run, tmp_path):
    run("lab", "--folder=mine", "--copy-only")
    notebook = tmp_path / "mine" / "00_workbench.ipynb"
    original = notebook.read_bytes()
    notebook.write_text("my edits")
    run("lab", "--folder=mine", "--copy-only")
    assert notebook.read_text() == "my edits"
    notebook.unlink()
    run("lab", "--folder=mine", "--copy-only")
    assert notebook.read_bytes() == original


@pytest.mark.slow
def test_the_wheel_holds_all_that_it_needs(tmp_path, run_python):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    program = """
        import cflow, cflow_lab
        from cflow_lab.cli import main
        assert "site" in cflow.__file__ and "site" in cflow_lab.__file__
        main(["lab", "--copy-only", "--folder=mine"])
        print(cflow.load("arch5"), cflow_lab.view("scorecard").data)
    """
    assert "weights trained" in run_python(program, PYTHONPATH=str(tmp_path / "site"))
    for kind in ("html", "css", "js"):
        in_wheel, in_checkout = (
            {path.relative_to(folder) for path in folder.glob(f"cflow_lab/**/*.{kind}")}
            for folder in (tmp_path / "site", ROOT / "workbench")
        )
        assert in_wheel == in_checkout != set()
    assert {path.name for path in (tmp_path / "mine").iterdir()} == {
        path.name for path in (ROOT / "notebooks").glob("*.ipynb")
    }
