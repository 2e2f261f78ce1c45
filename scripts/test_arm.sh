#!/usr/bin/env bash
# Runs the kernel tests on two emulated Arm CPUs. Needs Debian's qemu-user and mmdebstrap, and Python 3.11 wheels.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
root=${MANYSLOT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/manyslot}/arm64-root

if [ ! -d "$root" ]; then
    rm -rf "$root.partial"
    mkdir -p "$(dirname "$root")"
    mmdebstrap --variant=extract --arch=arm64 --include=python3,libstdc++6 bookworm "$root.partial"
    "$python" -m pip install --quiet --target "$root.partial/packages" --only-binary=:all: --python-version 3.11 \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
        llvmlite numpy gguf psutil pytest rich threadpoolctl
    mv "$root.partial" "$root"
fi

HOST_PYTHON=$(command -v "$python")
export HOST_PYTHON
run_on() {
    PYTHONHOME=$root/usr PYTHONPATH=src:$root/packages OPENBLAS_NUM_THREADS=1 \
        qemu-aarch64 -cpu "$1" -L "$root" "$root/usr/bin/python3.11" -m pytest --noconftest -p tests.support.host_decoder \
        tests/native/{kernels,test_exactness.py,test_digests.py} -m '' -k "${@:2}"
}
run_on neoverse-n1 'arm-dotprod or ropes_formulas' "$@"
run_on max,pauth=off,sve=off arm-i8mm "$@"
