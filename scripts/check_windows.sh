#!/usr/bin/env bash
# Runs the engine's and the formats' tests on Windows Python, under Wine, on an x86-64 Debian.
# Arguments go to pytest, in place of the usual list of tests.
#
# It needs micromamba, and Debian's wine, wine64 and binutils-mingw-w64-x86-64. It needs no torch.
# All that it downloads stays in build/windows, for the next run.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build/windows
python=$work/python
export WINEPREFIX=$work/wine WINEDEBUG=-all
# NumPy needs Microsoft's C library, which comes with this Python, and not Wine's own.
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winedbg.exe="

install_python() {
    rm -rf "$python"
    micromamba create -q -y -p "$python" --platform win-64 --override-channels -c conda-forge python=3.11

    # Wine 8 lacks the library from which Rust's wheels get random bytes. This one forwards the call.
    printf 'LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$work/random.def"
    x86_64-w64-mingw32-ld --shared --entry 0 -o "$python/bcryptprimitives.dll" "$work/random.def"
    rm -f "$python/DLLs/_wmi.pyd" # where Python has this module, it does not work under Wine

    # pip judges "only on Windows" by the system that it runs on, so it would miss the last two.
    local pip=(python3 -m pip install -q --no-compile --target "$work/site" --upgrade)
    "${pip[@]}" --only-binary=:all: --python-version 3.11 --platform win_amd64 -c constraints.txt \
        anywidget filelock gguf huggingface_hub jinja2 numba pandas platformdirs psutil pytest \
        safetensors tokenizers tqdm colorama tzdata

    # The project itself is used from this checkout. Its command line looks up its version.
    mkdir -p "$work/site/cflow_lab-0.dist-info"
    printf 'Metadata-Version: 2.1\nName: cflow-lab\nVersion: 0\n' >"$work/site/cflow_lab-0.dist-info/METADATA"
    printf '%s\n' "Z:$work/site" "Z:$PWD/engine" "Z:$PWD/workbench" >"$python/Lib/site-packages/cflow.pth"
    cp constraints.txt "$work/installed.txt"
}
cmp -s constraints.txt "$work/installed.txt" || install_python

if [ $# = 0 ]; then
    # None of these needs torch, llama.cpp or the network.
    set -- -m "not slow" tests/portable/test_windows.py \
        tests/formats/test_{saving,open_files,files,sources}.py \
        tests/runtime/test_{engine,disk,threads,sequence}.py tests/host/test_host.py
fi
# All three standard streams are pipes, whatever this script's own are.
true | env -u PYTHONPATH WINEPATH="Z:$python;Z:$python/Library/bin" \
    wine "$python/python.exe" -m pytest -p no:cacheprovider "$@" 2>&1 | cat
