#!/usr/bin/env bash
# Runs the kernel checks and the engine on the NEON path, under qemu-user, on an x86-64 Debian.
# It needs qemu-user-static and a built .venv, installs nothing, and takes about five minutes.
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
"$root/.venv/bin/pip" install -q --target site --only-binary=:all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    -c "$root/constraints.txt" numba psutil platformdirs

PYTHONHOME="$work/system/usr" PYTHONPATH="$work/site:$root/engine:$root/tests" CFLOW_CACHE="$work/cache" \
    NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES=+neon,+dotprod,+fp-armv8 OPENBLAS_CORETYPE=ARMV8 \
    qemu-aarch64-static -cpu neoverse-n1 -L system system/usr/bin/python3.11 \
    -c "import kernel_checks; kernel_checks.check_path(whole=True)"
