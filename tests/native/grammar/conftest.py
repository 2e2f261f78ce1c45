from tests.native.sampling.conftest import sampler, vocabulary  # noqa: F401
