"""The programs in docs/api.md, run as they are printed, on a small model instead of the hub's."""

import re
from pathlib import Path

import numpy as np
import plotly.graph_objects
import pytest
import torch

import cflow

pytestmark = pytest.mark.slow
API = Path(__file__).parents[2] / "docs" / "api.md"


def recipe(heading):
    section = API.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


def run_on_a_shipped_model(program, name="standard"):
    program, replaced = re.subn(r'load\("[\w-]+/[\w.-]+"', f'load("{name}"', program)
    assert replaced == 1
    names = {}
    exec(program, names)
    return names


def test_quality_against_time_takes_15_lines(tmp_path, monkeypatch):
    shown, program = [], recipe("Quality against time")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plotly.graph_objects.Figure, "show", lambda figure: shown.append(figure))
    assert len(program.splitlines()) <= 15
    assert set(re.findall(r"cflow\.(\w+)", program)) <= set(cflow.__all__)
    table = run_on_a_shipped_model(program)["table"]
    assert "error" not in table
    assert (len(table), table.kl.nunique()) == (18, 6)
    assert list(table.hit_rate > 0) == list(table.expert_cache_bytes > 0)
    drawn = [point for line in shown[0].data for point in zip(line.x, line.y, strict=True)]
    assert sorted(drawn) == sorted(zip(table.ms_per_token, table.kl, strict=True))


def test_ladder_residual_is_what_a_llamas_own_blocks_give(tmp_path):
    import transformers

    ladder = run_on_a_shipped_model(recipe("Rewiring a trained model"), "arch1")["ladder"]
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=4, vocab_size=128, initializer_range=0.2
    )
    llama, ids = transformers.LlamaForCausalLM(config).eval(), [5, 60, 70, 8, 9]
    llama.save_pretrained(tmp_path)

    with torch.inference_mode():
        stream = [llama.model.embed_tokens(torch.tensor([ids]))]  # as it is after each block
        rope = llama.model.rotary_emb(stream[0], torch.arange(len(ids))[None])
        mask = torch.full((len(ids), len(ids)), -torch.inf).triu(1)[None, None]
        for number, layer in enumerate(llama.model.layers):
            read = -2 if number >= 2 else -1
            normed = layer.input_layernorm(stream[read])
            attended = layer.self_attn(normed, position_embeddings=rope, attention_mask=mask)[0]
            stream.append(stream[-1] + attended)
            stream.append(stream[-1] + layer.mlp(layer.post_attention_layernorm(stream[read])))
        expected = llama.lm_head(llama.model.norm(stream[-1]))[0].numpy()

    model = cflow.load(tmp_path).replace(wiring=ladder)
    with cflow.Engine(model) as engine:
        np.testing.assert_allclose(engine.logits(ids), expected, atol=1e-3)
    assert model.origin == "trained for another wiring"


def test_padding_removes_the_conflict_misses_of_a_kernel_of_your_own():
    tables = []
    exec(recipe("A kernel of your own"), {"cflow": cflow, "print": tables.append})
    plain, padded = (table.l1["conflict"] for table in tables)
    assert plain > 100_000 and padded == 0
