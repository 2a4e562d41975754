"""GGUF mixes by name, with llama.cpp's own quantiser as the judge."""

import numpy as np
import pytest

import cflow
from cflow.formats.gguf.export import export_gguf
from cflow.measure.peers.llama_cpp import quantise_file
from cflow.weights.mixes import MIXES
from cflow.weights.timing_models import QuickRandom
from cflow_lab.cli import main
from gguf_converter import llama_cpp

LLAMA = cflow.ModelSpec(
    width=256, layers=16, vocab_size=64, heads=4, kv_heads=2, head_dim=64, dense_width=256,
    activation="swiglu",
)  # fmt: skip
MIXTURE = {"layers": 2, "top_k": 2, "expert_width": 256, "dense_width": 0}
SHAPES = {
    "plain": {"layers": 10},
    "16 layers": {"heads": 2, "head_dim": 16},
    "small values": {"layers": 8, "kv_heads": 1, "tied_head": False},
    "narrow": {"layers": 8, "width": 192, "tied_head": False, "dense_width": 96},
    "80 layers": {"layers": 80, "heads": 2, "kv_heads": 1, "head_dim": 16, "dense_width": 32},
    "8 experts": MIXTURE | {"experts": 8},
    "4 experts": MIXTURE | {"experts": 4},
}
CASES = [(mix, "plain") for mix in MIXES if mix != "F32"] + [
    *((mix, "small values") for mix in ("Q2_K", "IQ4_XS", "IQ4_NL", "Q4_0")),
    *((mix, "narrow") for mix in ("Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K")),
    *((mix, "8 experts") for mix in ("Q2_K", "Q3_K_L", "IQ4_NL", "Q4_K_M", "Q4_0", "MXFP4_MOE")),
    ("Q3_K_M", "4 experts"),
    ("Q3_K_M", "16 layers"),
    ("Q3_K_S", "80 layers"),
]


def matrices(model):
    tensors, source = model.spec.graph.tensors.values(), model.weights.source
    return {tensor.name: source.quant_of(tensor) for tensor in tensors if tensor.kind == "matrix"}


@pytest.fixture(scope="module")
def made_by_llama_cpp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixes")

    def make(spec, mix):
        llama_cpp()
        whole = folder / f"{spec.name}.gguf"
        if not whole.exists():
            export_gguf(cflow.random_model(spec, quant="f32"), whole)
        quantise_file(whole, folder / "rounded.gguf", mix)
        return whole, folder / "rounded.gguf"

    return make


@pytest.mark.slow
@pytest.mark.parametrize(("mix", "shape"), CASES)
def test_a_mix_is_the_one_that_llama_cpp_makes(made_by_llama_cpp, mix, shape):
    spec = LLAMA.replace(name=shape, **SHAPES[shape])
    whole, rounded = made_by_llama_cpp(spec, mix)
    assert matrices(cflow.load(whole, quant=mix)) == matrices(cflow.load(rounded))
    ours = cflow.fit(spec, quant=mix.title(), machine="xeon-e5-2650")
    assert ours.weight_bytes == cflow.load(rounded).layout().size_bytes


@pytest.mark.slow
def test_a_file_that_fuses_queries_keys_and_values_gives_them_one_format(
    made_by_llama_cpp, tmp_path
):
    spec = LLAMA.replace(name="Phi-3", layers=2, rope_dims=32)
    whole, rounded = made_by_llama_cpp(spec, "Q4_K_M")
    export_gguf(cflow.load(whole, quant="Q4_K_M"), tmp_path / "ours.gguf")
    ours = matrices(cflow.load(tmp_path / "ours.gguf"))
    assert ours == matrices(cflow.load(rounded))
    assert ours["attention.1.query"] == "q6_k"


def test_a_mix_survives_other_changes_and_gives_way_to_a_head_quant():
    model = cflow.random_model(LLAMA, quant="f32").replace(skip_layers=[0])
    mixed = model.replace(quant="q3_k_m", head_quant="q8_0").replace(skip_layers=[])
    assert mixed.rounding == {"quant": "Q3_K_M", "head_quant": "q8_0"}
    expected = matrices(cflow.random_model(LLAMA, quant="Q3_K_M")) | {"embedding": "q8_0"}
    assert matrices(mixed) == expected


def test_a_mix_rounds_no_trained_matrix_again_unless_that_makes_it_smaller(tmp_path):
    spec = LLAMA.replace(**SHAPES["4 experts"])
    export_gguf(cflow.random_model(spec, quant="MXFP4_MOE"), tmp_path / "a.gguf")
    stored, mixed = (cflow.load(tmp_path / "a.gguf", quant=quant) for quant in (None, "Q4_K_M"))
    usual = matrices(cflow.random_model(spec, quant="MXFP4_MOE").replace(quant="Q4_K_M"))
    assert set(usual.values()) == {"q4_k", "q6_k"}
    experts = {name: "mxfp4" for name in usual if spec.graph.tensors[name].experts}
    assert len(experts) == 6 and matrices(mixed) == usual | experts
    down = spec.graph.tensors["experts.1.down"]
    np.testing.assert_array_equal(*(m.weights.source.floats(down) for m in (stored, mixed)))
    answer = cflow.fit(tmp_path / "a.gguf", quant="Q4_K_M", machine="xeon-e5-2650")
    assert answer.weight_bytes == mixed.layout().size_bytes
    plain = [stored.replace(quant=quant).quant for quant in ("q4_k", "F16")]
    assert plain == ["q4_k+q8_0", "f16"]  # an imported head keeps its 8 bits


def test_a_model_for_timing_copies_only_matrices_of_the_same_format():
    spec = LLAMA.replace(layers=3)
    quick = cflow.Model(spec, QuickRandom(spec, "Q4_K_M"))
    assert matrices(quick) == matrices(cflow.random_model(spec, quant="Q4_K_M"))
    first, second, third = (spec.graph.tensors[f"dense.{layer}.down"] for layer in range(3))
    source = quick.weights.source
    np.testing.assert_array_equal(source.floats(first), source.floats(second))
    assert [source.blocks(t, None).quant for t in (second, third)] == ["q4_k", "q6_k"]


def test_the_command_converts_to_a_mix_and_refuses_an_unknown_one(tmp_path, capsys):
    model = cflow.random_model(LLAMA.replace(layers=1), quant="f32")
    cflow.save(model, tmp_path / "whole.cflow")
    command = ["convert", str(tmp_path / "whole.cflow"), str(tmp_path / "mixed.cflow")]
    assert main([*command, "--quant=q3_k_m"]) == 0
    assert cflow.load(tmp_path / "mixed.cflow").quant == "q3_k+q4_k+q5_k+q6_k"
    with pytest.raises(SystemExit):
        main([*command, "--quant=Q3_K_XL"])
    assert "GGUF mixes Q2_K, Q3_K_S" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("mix", ["Q2_K", "IQ4_XS", "MXFP4_MOE"])
def test_experts_in_a_mix_give_the_same_bits_from_every_file_and_from_the_disk(mix, tmp_path):
    spec = LLAMA.replace(**SHAPES["4 experts"])
    model, ids = cflow.random_model(spec, quant=mix), list(range(3, 22))

    def logits(model, **options):
        with cflow.Engine(model, context=32, **options) as engine:
            sequence = engine.sequence()
            sequence.append(ids[:-1])
            return sequence.append(ids[-1:]).copy()

    expected = logits(model)
    floats = cflow.reference_logits(model, ids)[-1]
    np.testing.assert_allclose(expected, floats, atol=0.05 * floats.std())
    cflow.save(model, tmp_path / "a.cflow")
    export_gguf(model, tmp_path / "a.gguf")
    for again in (cflow.load(tmp_path / name) for name in ("a.cflow", "a.gguf")):
        assert matrices(again) == matrices(model)
        np.testing.assert_array_equal(logits(again, tile=(16, 256)), expected)
        np.testing.assert_array_equal(logits(again, storage="disk"), expected)
