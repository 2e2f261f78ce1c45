"""The sampler's vocabulary, read at start-up: the model's file may be gone when a grammar first needs it."""

from concurrent.futures import Future, ThreadPoolExecutor

from manyslot.native.files.gguf_file import GgufFile
from manyslot.native.tokeniser.vocabulary import Vocabulary
from manyslot.server.flags.config import Config


def start_loading_vocabulary(file: GgufFile, config: Config) -> Future[Vocabulary]:
    """It loads beside the weights. Call this before the workers start, or its thread inherits worker 0's one CPU."""
    thread = ThreadPoolExecutor(1, "vocabulary")
    loading = thread.submit(Vocabulary, file.path, config.overrides)
    thread.shutdown(wait=False)
    return loading
