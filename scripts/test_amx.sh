#!/usr/bin/env bash
# Runs the AMX tests, on Bochs too. Needs binutils and mmdebstrap, which extracts Debian 13's Bochs once.
set -euo pipefail
cd "$(dirname "$0")/.."
export BOCHS_ROOT=${MANYSLOT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/manyslot}/bochs-root

if [ ! -d "$BOCHS_ROOT" ]; then
    rm -rf "$BOCHS_ROOT.partial"
    mkdir -p "$(dirname "$BOCHS_ROOT")"
    mmdebstrap --variant=extract --include=bochs,bochsbios,vgabios,bochs-term trixie "$BOCHS_ROOT.partial"
    mv "$BOCHS_ROOT.partial" "$BOCHS_ROOT"
fi

"${PYTHON:-python3}" -m pytest -m '' tests/native/{amx,kernels,runtime/test_isa_choice.py,test_digests.py} -k amx "$@"
