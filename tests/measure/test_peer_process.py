"""What users are told when another engine's process ends early."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import cflow
from cflow.measure.peers.fairness import llama_cpp_build_command
from cflow.measure.peers.rivals import peer_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="AMX is detected only on Linux")
USED_AMX = "ggml_backend_amx_buffer_set_tensor: amx repack tensor output.weight of type q4_0"
CRASH = "os.kill(os.getpid(), signal.SIGSEGV)"


@pytest.mark.parametrize(
    ("log", "ending", "message"),
    [
        (USED_AMX, CRASH, "crashed while using AMX.*--no-binary llama-cpp-python"),
        (USED_AMX, "sys.exit('Out of memory')", "(?s)The other engine stopped.*Out of memory"),
        ("Loading the model", CRASH, "The other engine stopped: Loading the model"),
    ],
)
def test_only_a_crash_with_amx_is_put_down_to_the_compiler(tmp_path, log, ending, message):
    program = f"import os, signal, sys; print({log!r}, file=sys.stderr, flush=True); {ending}"
    (tmp_path / "doomed_peer.py").write_text(program)
    with (
        pytest.raises(cflow.CflowError, match=message),
        peer_process("doomed_peer", {}, PYTHONPATH=str(tmp_path)),
    ):
        pass


def test_the_build_command_includes_the_header_only_where_there_is_amx():
    plain = llama_cpp_build_command(frozenset({"avx2"}))
    assert shlex.split(plain)[:4] == [sys.executable, "-m", "pip", "install"]
    with_amx = llama_cpp_build_command(frozenset({"avx2", "amx_tile"}))
    flags = subprocess.check_output(with_amx.replace(plain, "printenv CXXFLAGS"), shell=True)
    option, header = shlex.split(flags.decode())
    assert option == "-include"
    assert "ldtilecfg" in Path(header).read_text()
