"""`cflow-lab chat`, with its messages piped in."""

import dataclasses
import io

import pytest

import cflow
from cflow.runtime.speculation import Speculator
from cflow_lab.cli import main


def test_each_line_is_a_turn_of_one_conversation(tmp_path, monkeypatch, capsys):
    model = cflow.load("arch2_4_combined")
    template = "{% for message in messages %}{{ message.content }} {% endfor %}Then"
    model.card = dataclasses.replace(model.card, chat_template=template)
    path = tmp_path / "talker.cflow"
    cflow.save(model, path)
    opening = [{"role": "system", "content": "A dog ran."}, {"role": "user", "content": "It fell."}]
    with cflow.Engine(model) as engine:
        sequence = engine.sequence()
        replies = [
            "".join(token.text for token in sequence.chat(said, max_tokens=12)) + "\n"
            for said in (opening, "Why?")
        ]
    monkeypatch.setattr("sys.stdin", io.StringIO("It fell.\n\nWhy?\n"))
    flags = ["--system=A dog ran.", "--temperature=0", "--max-tokens=12"]
    assert main(["chat", str(path), *flags]) == 0
    assert capsys.readouterr().out == "".join(replies)
    monkeypatch.setattr("sys.stdin", io.StringIO("It fell.\nWhy?\n"))
    assert main(["chat", str(path), *flags, "--draft=lookup"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "".join(replies) and printed.err.count("accepted guesses") == 2


def test_a_draft_changes_no_output_and_is_reported_apart(capsys):
    command = ["generate", "arch2_4_combined", "--prompt=Tom ran. Tom ran.", "--seed=0"]
    command += ["--max-tokens=20", "--threads=1"]
    assert main(command) == 0
    plain = capsys.readouterr()
    for draft in ("lookup", "standard"):
        assert main([*command, "--draft", draft]) == 0
        printed = capsys.readouterr()
        assert printed.out == plain.out
        assert "of 20 tokens" in printed.err and "of 20 tokens" not in plain.err
    assert main([*command, "--draft", "ssm_ternary_moe"]) == 1
    assert "has scans" in capsys.readouterr().err


@pytest.mark.parametrize(("stored", "run"), [("f32", "q4_0"), ("q8_0", "q8_0")])
def test_a_draft_model_never_runs_in_floats(tmp_path, monkeypatch, stored, run):
    path, drafts = tmp_path / "draft.cflow", []
    cflow.save(cflow.load("arch3", quant=stored), path)
    monkeypatch.setattr(Speculator, "prepare", lambda _, draft: drafts.append(draft))
    assert main(["generate", "arch1", "--prompt=Tom", "--max-tokens=1", f"--draft={path}"]) == 0
    assert [draft.quant for draft in drafts] == [run]


def test_a_model_without_a_template_is_refused_before_any_typing(capsys):
    assert main(["chat", "standard"]) == 1
    assert "no chat template" in capsys.readouterr().err
