"""The compiled way from a file's rows to tiles. Its judge is the plain way, through NumPy."""

import dataclasses

import numpy as np
import pytest

import cflow
from cflow.formats.gguf.export import export_gguf
from cflow.host.open_file import OpenFile
from cflow.model.nodes import Tensor
from cflow.quants import q4_0
from cflow.quants.formats import BLOCK, QUANTS, Blocks
from cflow.weights import retiling
from cflow.weights.bit_moves import bit_moves
from cflow.weights.fusion import Fused
from cflow.weights.layout import Entry
from cflow.weights.packing import pack_all
from cflow.weights.retiling import FileRows, Retiler
from cflow.weights.sources import Derived
from cflow.weights.tiles import pack

IN_GGUF = [name for name, quant in QUANTS.items() if quant.gguf_type]
MIXTURE = cflow.ModelSpec(
    width=256,
    layers=1,
    vocab_size=45,
    heads=4,
    kv_heads=2,
    dense_width=0,
    experts=3,
    expert_width=256,
    top_k=2,
    activation="swiglu",
)


class _OnlyRead(Derived):
    """A source that does not tell where its rows are."""

    def quant_of(self, tensor):
        return self.source.quant_of(tensor)

    def read(self, tensor, expert, rows):
        return self.source.read(tensor, expert, rows)


def assert_same_tiles(model, tile=None):
    source, layout = model.weights.source, model.layout(tile)
    assert np.array_equal(pack_all(source, layout).data, pack_all(_OnlyRead(source), layout).data)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    path = tmp_path_factory.mktemp("retiling") / "mixture.gguf"
    export_gguf(cflow.random_model(MIXTURE, quant="q4_0"), path)
    return path


@pytest.mark.parametrize("tile", [(8, 32), (24, 512), (128, 1024)])
@pytest.mark.parametrize("quant", IN_GGUF)
def test_any_bytes_in_any_order_of_rows_reach_their_tiles(quant, tile, tmp_path, monkeypatch):
    monkeypatch.setattr(retiling, "_CHUNK_BYTES", 10_000)
    random, rows, columns = np.random.default_rng(0), 61, 768
    row_bytes = Blocks.zeros(quant, 1, columns // BLOCK).to_bytes().size
    stored = random.integers(256, size=(2, 200, row_bytes), dtype=np.uint8)
    (tmp_path / "rows").write_bytes(b"odd" + stored.tobytes())
    file, chosen = OpenFile(tmp_path / "rows"), random.permutation(200)[:rows]
    found = FileRows(quant, [(file, 3), (file, 3 + stored[0].size)], chosen)
    fused = Fused("m", (Tensor("m", (rows, columns), "matrix"),), (rows,))
    entry = Entry(fused, quant, 0)
    matrix = Blocks.zeros(quant, fused.rows, fused.blocks)
    matrix[:rows] = Blocks.from_bytes(quant, stored[1, chosen])
    expected, tiles = np.full((2, entry.size_bytes + 64), 7, np.uint8)
    pack(matrix, tile, expected[:-64])
    Retiler.of(entry, tile, lambda _: found, {}).load(1, tiles)
    assert np.array_equal(tiles, expected)


def test_every_matrix_of_a_gguf_takes_the_compiled_way(mixture, monkeypatch):
    monkeypatch.setattr(retiling, "_TURN_BYTES", 50_000)
    model = cflow.load(mixture)
    layout = model.layout()
    matrices = {name for name, entry in layout.entries.items() if entry.fused.is_matrix}
    assert retiling.retilers_of(layout, model.weights.source.file_rows).keys() == matrices
    assert_same_tiles(model)


@pytest.mark.parametrize("tile", [None, "row_major"])
def test_weights_that_are_rounded_on_the_way_are_not_taken_from_the_file(mixture, tile):
    assert_same_tiles(cflow.load(mixture, head_quant="q8_0"), tile)
    assert_same_tiles(cflow.load(mixture, quant="q5_0").replace(quant="q4_0"), tile)


def test_a_format_that_computes_as_it_loads_is_left_to_numpy(monkeypatch):
    def from_gguf(data):
        blocks = Blocks.from_bytes("q4_0", data)
        return blocks.scales, blocks.codes + np.uint8(1)

    adding = dataclasses.replace(q4_0.QUANT, name="adding", from_gguf=from_gguf)
    monkeypatch.setitem(QUANTS, "adding", adding)
    assert bit_moves("adding") is None


def test_a_file_that_is_cut_short_is_noticed_by_the_threads(mixture, tmp_path):
    path = tmp_path / "cut.gguf"
    path.write_bytes(mixture.read_bytes())
    model = cflow.load(path)
    layout = model.layout()
    retilers = retiling.retilers_of(layout, model.weights.source.file_rows)
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size // 2)
    with pytest.raises(cflow.CflowError, match="shorter"):
        list(retiling.load_all(layout, retilers, np.zeros(layout.size_bytes, np.uint8)))


def _checkpoint(kind, **sizes):
    import transformers

    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 45}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=32, **shape, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


_EXPERTS = {"num_key_value_heads": 2, "num_experts": 3, "num_experts_per_tok": 2}
_HYBRID = _EXPERTS | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes", "dtype", "saving"),
    [
        ("gpt_neox", {}, "float16", {}),  # the query, key and value take turns by head
        ("gpt2", {}, "float16", {}),  # transposed
        ("olmoe", _EXPERTS, "bfloat16", {"max_shard_size": "20KB"}),
        ("qwen3_next", _HYBRID, "float32", {}),
        ("qwen3_5_moe_text", _HYBRID, "bfloat16", {"save_original_format": False}),
    ],
)
def test_safetensors_reach_the_same_tiles(tmp_path, kind, sizes, dtype, saving):
    import torch

    _checkpoint(kind, **sizes).to(getattr(torch, dtype)).save_pretrained(tmp_path, **saving)
    model = cflow.load(tmp_path)
    assert retiling.retilers_of(model.layout(), model.weights.source.file_rows)
    assert_same_tiles(model)
