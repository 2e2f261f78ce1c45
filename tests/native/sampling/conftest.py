import pytest

from manyslot.native.sampling.sampler import NativeSampler
from manyslot.native.tokeniser.vocabulary import Vocabulary
from tests.native.sampling.harness import InlineWorkers


@pytest.fixture(scope="package")
def vocabulary(smollm_q4_0):
    return Vocabulary(smollm_q4_0)


@pytest.fixture
def sampler(vocabulary):
    return NativeSampler(InlineWorkers(), vocabulary)
