"""The sampler gives the same bits on every CPU."""

import os
import platform
import re
import subprocess
import sys

import numpy as np
import pytest

from manyslot.native.sampling import object_code

DRAWS = """
import hashlib, os, sys
from manyslot.native.sampling import object_code, sampler
from tests.native.sampling.harness import NEUTRAL, InlineWorkers, draw, open_request, random_logits
if cpu := os.environ.get("NUMBA_CPU_NAME"):
    code = object_code.SamplerCode(cpu, "")
    sampler.host_code = lambda: code
drawer = sampler.NativeSampler(InlineWorkers(), sampler.Vocabulary(sys.argv[1]))
for settings in (
    {}, NEUTRAL, NEUTRAL | {"top_p": 0.9}, NEUTRAL | {"typical_p": 0.7}, {"top_n_sigma": 2.0}, {"mirostat": 1},
    {"mirostat": 2}, {"dynatemp_range": 0.5, "dynatemp_exponent": 1.3}, {"chain": "ka", "adaptive_target": 0.3},
    {"xtc_probability": 0.5, "repeat_penalty": 1.2}, {"dry_multiplier": 0.1, "dry_allowed_length": 0},
):
    digest = hashlib.sha256()
    for after in (False, True):
        request = open_request(drawer, n_probs=30, post_sampling_probs=after, **settings)
        for step in range(100):
            drawn = draw(drawer, random_logits(step % 10, drawer._vocabulary.size), request)
            record = drawer._states[request].record
            digest.update(repr((drawn, record["drawn_score"], record["proposed_feedback"])).encode())
    print(settings, digest.hexdigest())
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="The baseline is x86-64's.")
def test_a_baseline_cpu_draws_and_reports_as_this_one(tiny_model, pytestconfig):
    baseline = {
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": "",
        "NPY_DISABLE_CPU_FEATURES": " ".join(numpy_extras()),
    }
    baseline["GLIBC_TUNABLES"] = "glibc.cpu.hwcaps=-AVX2,-FMA,-FMA4,-AVX"
    command = [sys.executable, "-c", DRAWS, tiny_model]
    here, there = (
        subprocess.check_output(command, env=os.environ | more, cwd=pytestconfig.rootpath, text=True).splitlines()
        for more in ({}, baseline)
    )
    assert len(here) == 11
    assert here == there


def numpy_extras():
    return np.show_config("dicts")["SIMD Extensions"].get("found", [])


@pytest.mark.slow
def test_the_kernel_calls_no_formula_that_differs_between_cpus():
    code = object_code._build_ir()
    called = set(re.findall(r"^declare .*?@([\w.]+)\(", code, re.MULTILINE))
    assert "llvm.sqrt.f64" in called
    assert [name for name in called if re.search(r"exp(?!ect|erimental)|log|pow|fma|fmuladd|reduce\.fadd", name)] == []
    assert not re.search(r"= f\w+ (\w+ )*(fast|reassoc|contract|arcp|afn) ", code)


@pytest.mark.slow
def test_our_formulas_agree_with_the_library():
    import numba

    from manyslot.native.sampling.kernel.maths import exp, log

    ours = numba.njit(lambda x: (exp(x), log(x)))  # Python cannot call them directly
    random = np.random.default_rng(0)
    exponents = [*random.uniform(-708, 709, 2000), *random.normal(0, 1, 2000), 0, -1e300, -np.inf, 800, np.inf, np.nan]
    numbers = [*np.exp(random.uniform(-744, 709, 2000)), *random.uniform(0.5, 2, 2000), 1, 0, -1, np.inf, np.nan]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose([ours(float(x))[0] for x in exponents], np.exp(exponents), rtol=1e-13)
        np.testing.assert_allclose([ours(float(x))[1] for x in numbers], np.log(numbers), rtol=1e-13)
