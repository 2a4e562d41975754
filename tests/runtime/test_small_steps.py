"""Steps of 1 to 8 tokens have loops of their own, and give the bits of single steps."""

import numpy as np
import pytest

import cflow
from cflow.kernels.floats import MOST_FLOAT_TOKENS
from cflow.kernels.groups import GROUP
from cflow.plan.planner import make_plan
from equations import random_case


@pytest.mark.parametrize(
    "options",
    [
        {"read_streams": 1},
        {"read_streams": 2, "tile": (8, 64)},  # so that even these small matrices have twins
        {"storage": "disk"},
        {"schedule": "decoupled", "threads": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("seed", range(2))
def test_every_size_of_step_gives_the_bits_of_single_steps(seed, options):
    case = random_case(seed)
    ids = np.random.default_rng(seed).integers(case.spec.vocab_size, size=66).tolist()
    options = {"tile": case.tile, "threads": case.threads, "sequences": 11} | options
    with cflow.Engine(case.model.replace(quant="q4_0"), context=66, **options) as engine:
        alone = engine.sequence()
        expected = np.stack([alone.append([token]) for token in ids])
        sequence = engine.sequence()
        for size in range(1, 12):
            start = len(sequence.ids)
            found = sequence.append(ids[start : start + size], all_logits=True)
            np.testing.assert_array_equal(found, expected[start : start + size])
        # The batch loses a sequence at every step.
        for found in engine.batch_logits([ids[:size] for size in range(1, 12)]):
            np.testing.assert_array_equal(found, expected[: len(found)])


@pytest.mark.parametrize(
    ("experts", "tokens", "streams", "sizes"),
    [
        (0, 1, 1, []),
        (0, 3, 1, [3]),
        (0, 3, 2, [3]),
        (0, 7, 2, [7]),
        (0, 64, 2, [2, 4, 8]),
        (4, 7, 1, [2, 4, 7]),
    ],
)
def test_a_plan_names_only_the_loops_that_it_needs(experts, tokens, streams, sizes):
    spec = cflow.preset("standard", size="tiny", experts=experts, top_k=experts // 2)
    with cflow.Engine(cflow.random_model(spec), read_streams=streams) as engine:
        plan = make_plan(spec.graph, engine.model.layout(), engine.options, tokens)
    groups = sorted(k.__name__ for k in plan.kernels if k.__name__.startswith("group"))
    most = MOST_FLOAT_TOKENS or GROUP  # a router's weights are floats, and it reads every token
    router_sizes = [tokens] if tokens <= most else [size for size in sizes if size <= most]
    routers = [f"group_f32_f32_{size}" for size in router_sizes if experts]
    assert groups == routers + [f"group_q4_0_int8_{size}" for size in sizes]
    twins = [k.__name__ for k in plan.kernels if k.__name__.startswith("twin_group")]
    assert twins == (["twin_group_q4_0_int8_3"] if (tokens, streams) == (3, 2) else [])


@pytest.mark.parametrize(("quant", "tile"), [("f32", (128, 256)), ("q4_0", (128, 1024))])
def test_the_default_tile_follows_the_format_and_a_file_keeps_its_own(tmp_path, quant, tile):
    model = cflow.random_model(cflow.preset("standard", size="tiny"), quant=quant)
    cflow.save(model, tmp_path / "model.cflow", tile=(16, 64))
    assert model.layout().tile == tile
    assert cflow.load(tmp_path / "model.cflow").layout().tile == (16, 64)
