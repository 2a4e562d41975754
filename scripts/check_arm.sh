#!/usr/bin/env bash
# Runs the kernel checks and the engine on the NEON path, under qemu-user, on an x86-64 Debian.
# It needs qemu-user-static and pip, and installs nothing. With --quick it checks only the kernels of
# Q4_0 and Q8_0, and otherwise it takes several minutes.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

mkdir -p lists/partial
apt=(-oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::State::Lists="$work/lists" -oDir::Cache="$work")
apt-get "${apt[@]}" -qq update
apt-get "${apt[@]}" -qq download python3.11-minimal libpython3.11-minimal libpython3.11-stdlib \
    libc6 libgcc-s1 libstdc++6 zlib1g libexpat1 libffi8 libssl3 libbz2-1.0 liblzma5 libuuid1
for package in ./*.deb; do dpkg -x "$package" system; done
python3 -m pip install -q --target site --only-binary=:all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    -c "$root/constraints.txt" filelock gguf lazy-loader msgspec numba platformdirs psutil safetensors tokenizers

# Nothing tells Numba what to compile for: the engine has to find that out, as on a real computer.
# qemu looks for each file under system/ first, so this is what the engine and LLVM read of the CPU.
# LLVM knows no such part number, so the CPU's name implies no features, which is the hardest case.
mkdir -p system/proc
printf '%s\t: %s\n' processor 0 Features "fp asimd aes pmull sha1 sha2 crc32 atomics asimddp" \
    "CPU implementer" 0x41 "CPU architecture" 8 "CPU part" 0xfff >system/proc/cpuinfo

check="check_path(whole=True)"
if [ "${1-}" = --quick ]; then check="check_quantised_matvecs(['int8'])"; fi
env -u NUMBA_CPU_NAME -u NUMBA_CPU_FEATURES -u NUMBA_CACHE_DIR \
    PYTHONHOME="$work/system/usr" PYTHONPATH="$work/site:$root/engine:$root/tests" \
    CFLOW_CACHE="$work/cache" OPENBLAS_CORETYPE=ARMV8 \
    qemu-aarch64-static -cpu neoverse-n1 -L system system/usr/bin/python3.11 -c "
import kernel_checks
chosen = kernel_checks.instruction_set()
assert chosen == 'neon_dot', f'The engine chose the {chosen} kernels.'
kernel_checks.$check
print('The neon_dot kernels were chosen, and are right.')"
