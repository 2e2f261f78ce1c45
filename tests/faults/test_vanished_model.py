"""Once the server is healthy, it needs nothing from the model's path."""

import shutil

import pytest

from tests.server.talk import complete, speaking_to
from tests.support.server import running_server


@pytest.mark.parametrize("engine", ["native", "llama.cpp"])
def test_the_first_grammar_and_dry_requests_come_after_the_file_is_deleted(tiny_model, tmp_path, engine):
    path = shutil.copyfile(tiny_model, tmp_path / "model.gguf")
    flags = "-c", 256, "-t", 1, "--engine", engine, "--slot-save-path", tmp_path
    with running_server("-m", path, *flags) as server, speaking_to(server):
        path.unlink()
        assert complete(server, "hi", grammar='root ::= "yes"', id_slot=0)["content"] == "yes"
        assert complete(server, "hi", dry_multiplier=0.8, n_predict=4, ignore_eos=True)["tokens_predicted"] == 4
        assert server.http.post("/slots/0?action=save", json={"filename": "slot"}).status_code == 200
