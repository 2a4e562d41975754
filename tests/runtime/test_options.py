"""One declaration gives an option its keyword, check, help, flag and sweep key."""

import argparse
import inspect
import pydoc

import pytest

import cflow
from cflow.runtime import options
from cflow.runtime.options import OPTIONS
from cflow.studies.sweeps.point import KEYS
from cflow_lab.cli.common import add_engine_flags, engine_options

RELEASED = {
    "threads": None,
    "tile": "stored",
    "activations": None,
    "schedule": "dataflow",
    "storage": "auto",
    "stream": "experts",
    "disk_gb_per_second": None,
    "context": 2048,
    "sequences": 1,
    "prefetch_bytes": None,
    "read_streams": None,
    "pin": False,
    "ternary_kernel": "multiply",
    "kv_layout": "blocks",
    "progress": None,
}


def parsed(flags):
    parser = argparse.ArgumentParser()
    add_engine_flags(parser)
    return engine_options(parser.parse_args(flags.split()))


def test_the_signature_keeps_the_released_keywords_and_defaults(shipped):
    parameters = inspect.signature(cflow.Engine).parameters
    assert {name: parameters[name].default for name in RELEASED} == RELEASED
    with cflow.Engine(shipped, **RELEASED) as spelt_out, cflow.Engine(shipped) as plain:
        assert spelt_out.options == plain.options


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_has_its_check_help_and_sweep_key(shipped, name):
    with pytest.raises(cflow.CflowError, match=f"{name} must be"):
        cflow.Engine(shipped, **{name: "nonsense"})
    assert f"{name}: {OPTIONS[name].help}" in pydoc.render_doc(cflow.Engine)
    assert name in KEYS["misses"]


def test_flags_are_parsed_and_those_left_out_stay_out():
    assert parsed("") == {}
    assert parsed(
        "--threads 2 --tile 16x64 --activations f32 --schedule barrier --storage disk --stream all "
        "--disk-gb-per-second 0.5 --prefetch-bytes 0 --read-streams 2 --pin --kv-layout strided"
    ) == {
        "threads": 2,
        "tile": (16, 64),
        "activations": "f32",
        "schedule": "barrier",
        "storage": "disk",
        "stream": "all",
        "disk_gb_per_second": 0.5,
        "prefetch_bytes": 0,
        "read_streams": 2,
        "pin": True,
        "kv_layout": "strided",
    }


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("thread", r"Did you mean 'threads'\?"),
        ("cores", r"not 'cores'\."),
        ("kv_bytes", "not 'kv_bytes'"),
    ],
)
def test_an_unknown_option_is_the_users_error(shipped, name, ending):
    with pytest.raises(cflow.CflowError, match=ending):
        cflow.Engine(shipped, **{name: 2})


@pytest.mark.parametrize(
    ("path", "features", "streams"),
    [
        ("avx2", (), 2),
        ("avx512_vnni", ("amx-tile",), 2),
        ("avx512_vnni", (), 1),
        ("neon_dot", (), 1),
    ],
)
def test_two_read_streams_are_the_default_only_where_they_won(monkeypatch, path, features, streams):
    monkeypatch.setattr(options, "instruction_set", lambda: path)
    monkeypatch.setattr(options, "target_features", lambda: frozenset(features))
    cases = [("q4_0", "int8"), ("q4_0", "f32"), ("bf16", "f32")]
    assert [options.default_read_streams(*case) for case in cases] == [streams, 1, streams]
