"""The models that tests run on. The real ones are downloaded and converted once, into the user's caches."""

import pytest

from manyslot.bench.random_model import write_random_model
from manyslot.server.model.resolve import resolve_model
from tests.support.models import SLOW_SHAPES, SMOLLM_REPO


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(value, str) and value in SLOW_SHAPES for value in values):
            item.add_marker(pytest.mark.slow)


def smollm(quant):
    return resolve_model(None, f"{SMOLLM_REPO}:{quant}", None, None, False)


@pytest.fixture(scope="session")
def smollm_q4_0():
    return smollm("Q4_0")


@pytest.fixture(scope="session")
def smollm_q4_k_m():
    return smollm("Q4_K_M")


@pytest.fixture(scope="session")
def smollm_f16():
    return smollm("F16")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("models") / "tiny.gguf")
