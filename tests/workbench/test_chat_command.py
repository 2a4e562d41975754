"""`cflow-lab generate`, and `cflow-lab chat` with its messages piped in."""

import dataclasses
import io
import json

import numpy as np
import pytest

import cflow
from cflow.runtime.draft.speculation import Speculator
from cflow.text.prompts import prompt_ids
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
    assert "has a state that cannot" in capsys.readouterr().err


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


def generated(capsys, *flags, model="standard"):
    assert main(["generate", str(model), "--prompt=Once upon a time", "--json", *flags]) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def talker(folder, **changes):
    model = cflow.load("standard")
    model.card = dataclasses.replace(model.card, **changes)
    cflow.save(model, folder / "talker.cflow")
    return folder / "talker.cflow"


def test_json_gives_each_tokens_log_probability(capsys):
    reply, notes = generated(capsys, "--max-tokens=6", "--seed=0")
    assert reply["finish_reason"] == "max_tokens" and "--max-tokens" in notes
    model, ids = cflow.load("standard"), [token["id"] for token in reply["tokens"]]
    with cflow.Engine(model) as engine:
        prompt = prompt_ids(model, "Once upon a time", 256)
        logits = engine.logits(prompt + ids[:-1])[-6:].astype(np.float64)
    expected = logits[range(6), ids] - np.logaddexp.reduce(logits, axis=1)
    printed = [token["log_probability"] for token in reply["tokens"]]
    assert printed == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "option", [{"sample_top_k": 2}, {"min_p": 0.5}, {"repetition_penalty": 3.0}], ids=str
)
def test_a_sampling_flag_does_what_its_keyword_does(capsys, option):
    with cflow.Engine(cflow.load("standard")) as engine:
        usual = {"temperature": 0.7, "top_p": 0.9, "seed": 1, "max_tokens": 30}
        plain, expected = (
            "".join(token.text for token in engine.generate("Once upon a time", **usual, **more))
            for more in ({}, option)
        )
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in option.items()]
    assert generated(capsys, "--seed=1", "--max-tokens=30", *flags)[0]["text"] == expected != plain


def test_a_reply_ends_before_the_first_of_its_stops(capsys):
    whole = generated(capsys, "--temperature=0")[0]["text"]
    for flags, stop in ((["--stop=.", "--stop=zebra"], "."), ([r"--stop=\n"], "\n")):
        reply, notes = generated(capsys, "--temperature=0", *flags)
        assert reply["text"] == whole[: whole.index(stop)]
        assert (reply["finish_reason"], notes) == ("stop", "")


def test_a_full_context_is_noted(capsys):
    reply, notes = generated(capsys, "--temperature=0", "--context=12")
    assert reply["finish_reason"] == "context_full" and "--context" in notes


def test_the_models_own_limit_holds_unless_one_is_given(tmp_path, capsys):
    path = talker(tmp_path, generation={"max_new_tokens": 3})
    for flags, count in (([], 3), (["--max-tokens=5"], 5)):
        assert len(generated(capsys, "--temperature=0", *flags, model=path)[0]["tokens"]) == count


@pytest.mark.parametrize("false", ["false", "False"])
def test_template_options_reach_the_template(tmp_path, monkeypatch, capsys, false):
    template = (
        "{{ messages[-1].content }}{% if think is false %} {{ name }} had {{ n + 1 }}{% endif %}"
    )
    path = talker(tmp_path, chat_template=template)
    flags = ["--temperature=0", "--max-tokens=6"]
    expected, _ = generated(capsys, "--chat", "--prompt=Then Lily had 3", *flags, model=path)
    flags += [f"--template-option={pair}" for pair in (f"think={false}", "name=Lily", "n=2")]
    assert generated(capsys, "--chat", "--prompt=Then", *flags, model=path)[0] == expected
    monkeypatch.setattr("sys.stdin", io.StringIO("Then\nAnd\n"))
    assert main(["chat", str(path), "--json", *flags]) == 0
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert first == expected != second
    assert main(["generate", str(path), "--prompt=Then", *flags]) == 1
    assert "Add --chat" in capsys.readouterr().err


@pytest.mark.parametrize("model", [["standard"], ["arch1"], ["arch1", "--size=tiny"]], ids=str)
def test_top_k_points_to_sampling(capsys, model):
    for command in (["generate", "--prompt=1"], ["chat"]):
        assert main([*command, *model, "--top-k=40"]) == 1
        assert "use --sample-top-k" in capsys.readouterr().err


def test_a_top_k_that_a_mixture_can_take_is_explained(capsys):
    assert "use --sample-top-k" in generated(capsys, "--top-k=4", "--max-tokens=1")[1]
