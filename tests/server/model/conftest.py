from threading import Thread

import pytest

from tests.server.model.mock_hub import Hub


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()
