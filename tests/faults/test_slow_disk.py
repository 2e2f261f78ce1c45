"""No step waits for the disk."""

from concurrent.futures import ThreadPoolExecutor

from tests.faults.answers import answer, native_server, post, words
from tests.faults.staged import STAGED


def test_requests_are_served_while_a_save_waits_for_fsync(tiny_model, tmp_path):
    (stuck := tmp_path / "stuck").touch()
    flags, env = ("-c", 512, "-t", 1, "--slot-save-path", tmp_path), {"STAGED_SLOW_DISK": str(stuck)}
    with native_server(tiny_model, *flags, command=STAGED, env=env) as server, ThreadPoolExecutor() as client:
        before = answer(server, words(0, 100), 8, id_slot=0)
        saving = client.submit(post, server, "/slots/0?action=save", filename="chat")
        server.wait_for(stuck.with_suffix(".reached").exists, "fsync")
        assert answer(server, words(0, 100), 8) == before
        assert not saving.done()
        stuck.unlink()
        assert saving.result()["n_saved"] == 107
