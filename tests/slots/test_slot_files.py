"""Saving, restoring and erasing a slot, with files that are sound, foreign or damaged."""

import errno
import os
from pathlib import Path

import pytest

from manyslot.slots import slot_file, slot_store
from manyslot.slots.events import Failed, Fault, SlotDone
from manyslot.slots.request import Cancel
from tests.slots.driver import Driver, text
from tests.slots.fakes import PAGE_BYTES, SequenceRunner

HISTORY = Driver.paged().ask(text(1, 100), 41).conversation


def save(driver, path, **fields):
    driver.ask(text(1, 100), 41, slot=0, **fields)
    return driver.act("save", 0, path)


@pytest.fixture
def saved(tmp_path):
    save(Driver.paged(), tmp_path / "chat")
    return tmp_path / "chat"


def next_turn_hit(driver, **fields):
    client = driver.ask(HISTORY + text(2, 9), **fields)
    assert client.tokens == driver.alone(client)
    return client.started.cached_tokens


def test_another_server_restores_the_pages_without_computing_them(tmp_path):
    done = save(Driver.paged(), tmp_path / "chat")
    assert (done.tokens, done.file_bytes) == (140, (tmp_path / "chat").stat().st_size)
    driver = Driver.paged()
    assert driver.act("restore", 19, tmp_path / "chat")[1:] == (3, 140, done.file_bytes)
    assert driver.prompt_tokens == 140 - 128
    driver.act("save", 3, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "chat").read_bytes()
    assert next_turn_hit(driver) == 128


def test_a_stored_file_of_version_1_still_opens():
    """Never write this file again: it stands for those that users have."""
    driver = Driver.paged()
    assert driver.act("restore", 0, Path(__file__).with_name("version1.slot")).tokens == 140
    assert driver.prompt_tokens == 140 - 128
    assert [next_turn_hit(driver, cache_salt=salt) for salt in ("", "tenant é")] == [0, 128]


@pytest.mark.parametrize("kind", ["windowed", "recurrent"])
@pytest.mark.parametrize("reply_tokens", [29, 41, 300])
def test_a_restored_chat_has_its_snapshots_at_the_ends_of_its_reply_and_its_prompt(tmp_path, kind, reply_tokens):
    driver, prompt = Driver.with_snapshots(kind), text(1, 260)
    history = driver.ask(prompt, reply_tokens, slot=0).conversation
    driver.act("save", 0, tmp_path / "chat")
    driver = Driver.with_snapshots(kind)
    driver.ask(text("other", 70))  # so that everything lands elsewhere
    stored, tail = divmod(driver.act("restore", 0, tmp_path / "chat").tokens, 32)
    assert driver.prompt_tokens - 70 == tail
    driver.act("save", 0, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "chat").read_bytes()
    for start, hit in [(history, 32 * stored), (prompt[:254], 224)]:
        client = driver.ask(start + text(2, 9))
        assert (client.started.cached_tokens, client.tokens) == (hit, driver.alone(client))


@pytest.mark.parametrize("kind", ["windowed", "recurrent"])
def test_pages_without_a_snapshot_are_computed_again(kind):
    driver = Driver.with_snapshots(kind)
    assert driver.act("restore", 0, Path(__file__).with_name("version1.slot")).tokens == driver.prompt_tokens == 140
    assert next_turn_hit(driver, cache_salt="tenant é") == 128


@pytest.mark.parametrize("kind", ["windowed", "recurrent"])
def test_damage_to_a_snapshot_is_refused_and_poisons_nothing(tmp_path, kind):
    save(Driver.with_snapshots(kind), path := tmp_path / "chat")
    sound = path.read_bytes()
    for at in [*range(68, 96), *range(len(sound) - 640, len(sound), 17)]:
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 0x41]) + sound[at + 1 :])
        driver = Driver.with_snapshots(kind, 256, sequences=4)
        assert driver.act("restore", 0, path).fault is Fault.BAD_REQUEST
        assert next_turn_hit(driver) < 128


def test_kv_from_other_arithmetic_is_computed_again_from_the_tokens(saved, monkeypatch):
    driver = Driver.paged()
    driver.runner.fingerprint = "another CPU"
    monkeypatch.setattr(driver.runner, "write_page", None)
    assert driver.act("restore", 0, saved).tokens == driver.prompt_tokens == 140
    assert next_turn_hit(driver) == 128


def test_a_runner_without_pages_saves_and_restores_tokens(tmp_path):
    save(Driver(SequenceRunner(16)), tmp_path / "chat")
    driver = Driver(SequenceRunner(16))
    assert driver.act("restore", 0, tmp_path / "chat").tokens == 140
    assert next_turn_hit(driver) == 128


def test_pages_evicted_before_the_save_are_computed_at_the_restore(tmp_path):
    driver = Driver.paged(8 * 32)
    driver.ask(text(1, 100), 41, slot=0)
    driver.ask(text("other", 180), slot=1)
    driver.act("save", 0, tmp_path / "chat")
    driver = Driver.paged()
    assert driver.act("restore", 0, tmp_path / "chat").tokens == 140
    assert driver.prompt_tokens == 140 - 64
    assert next_turn_hit(driver) == 128


def test_the_salt_survives(tmp_path):
    save(Driver.paged(), tmp_path / "chat", cache_salt="tenant é\ud800")
    driver = Driver.paged()
    driver.act("restore", 0, tmp_path / "chat")
    assert next_turn_hit(driver) == 0
    assert next_turn_hit(driver, cache_salt="tenant é\ud800") == 128


def test_an_unused_slot_saves_and_restores_as_empty(tmp_path):
    driver = Driver.paged()
    assert [driver.act(action, 0, tmp_path / "chat").tokens for action in ("save", "restore", "erase")] == [0, 0, 0]


def test_erasing_evicts_what_nobody_else_builds_on():
    driver = Driver.paged()
    driver.ask(text(1, 100), 41, slot=0)
    driver.ask(text(1, 40) + text(3, 40), slot=1)
    assert [driver.act("erase", 0).tokens for _ in range(2)] == [140, 0]
    assert next_turn_hit(driver) == 32


def test_a_save_waits_for_its_slot_and_streams_go_on_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(slot_store, "SLICE_BYTES", PAGE_BYTES)
    driver = Driver.paged()
    stream, chat = driver.send(text(5, 5), None, slot=1), driver.send(text(1, 100), 41, slot=0)
    saving = driver.send_action("save", 0, tmp_path / "chat")
    driver.run_until_ended(chat)
    before = len(stream.tokens)
    assert driver.run_until_ended(saving).ending.tokens == 140
    assert len(stream.tokens) - before == 4


@pytest.mark.parametrize("interruption", ["cancel", "full disk"])
def test_an_interrupted_save_leaves_the_old_file_and_nothing_else(saved, monkeypatch, interruption):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(slot_store, "SLICE_BYTES", PAGE_BYTES)
    old = saved.read_bytes()
    driver = Driver.paged()
    driver.ask(text("other", 200), slot=0)
    saving = driver.send_action("save", 0, saved)
    driver.step()
    if interruption == "cancel":
        driver.engine.accept(Cancel(saving.id))
    else:
        monkeypatch.setattr(os, "fsync", full_disk)
    driver.run()
    assert interruption == "cancel" or "No space left" in saving.ending.message
    assert list(saved.parent.iterdir()) == [saved] and saved.read_bytes() == old
    assert driver.engine.load.held_pages == 0


def test_a_save_clears_what_a_killed_server_left_long_ago(tmp_path):
    abandoned, growing = tmp_path / ".slot-old.partial", tmp_path / ".slot-new.partial"
    abandoned.touch(), growing.touch(), os.utime(abandoned, (0, 0))
    Driver.paged().act("save", 0, tmp_path / "chat")
    assert set(tmp_path.iterdir()) == {growing, tmp_path / "chat"}


def test_a_changed_byte_or_length_is_refused_and_poisons_nothing(saved):
    sound = saved.read_bytes()
    flipped = [
        sound[:at] + bytes([sound[at] ^ 0x41]) + sound[at + 1 :] for at in [*range(68), *range(68, len(sound), 13)]
    ]
    for damaged in [*flipped, *(sound[:length] for length in range(0, len(sound), 37)), sound + b"\0"]:
        saved.write_bytes(damaged)
        driver = Driver.paged(256)
        assert driver.act("restore", 0, saved).fault is Fault.BAD_REQUEST
        assert driver.engine.load.held_pages == 0
        assert next_turn_hit(driver) < 128


@pytest.mark.parametrize(
    ("settings", "cause"), [({"vocabulary_size": 500}, "vocabulary has 500"), ({"context_tokens": 140}, "larger -c")]
)
def test_a_sound_file_that_does_not_suit_this_server_is_refused(saved, settings, cause):
    assert cause in Driver.paged(**settings).act("restore", 0, saved).message


def test_a_later_version_is_refused_by_number(saved, monkeypatch):
    monkeypatch.setattr(slot_file, "VERSION", 1)
    assert "version 2, but this server reads up to 1" in Driver.paged().act("restore", 0, saved).message


def test_a_name_that_is_no_file_is_refused_without_showing_its_folder(saved):
    os.mkfifo(saved.parent / "pipe")
    (saved.parent / "folder").mkdir()
    driver = Driver.paged()
    for action, name in [("restore", "absent"), ("restore", "pipe"), ("restore", "folder"), ("save", "folder")]:
        ending = driver.act(action, 0, saved.parent / name)
        assert isinstance(ending, Failed) and ending.fault is Fault.BAD_REQUEST
        assert name in ending.message and str(saved.parent) not in ending.message
    assert isinstance(driver.act("restore", 0, saved), SlotDone)


@pytest.mark.parametrize("action", ["save", "restore"])
def test_a_step_never_waits_for_the_disk(saved, action):
    driver = Driver.paged()
    driver.ask(text("other", 100), slot=0)
    driver.disk.is_slow = True
    transfer = driver.send_action(action, 0, saved)
    for turn in range(10):
        stream = driver.ask(text(turn, 5), 20, slot=1)
        assert stream.tokens == driver.alone(stream) and (turn or not transfer.ending)
        driver.disk.catch_up()
    assert isinstance(transfer.ending, SlotDone)


def test_only_its_last_user_may_save_or_erase_a_slot(tmp_path):
    driver = Driver.paged()
    driver.ask(text(1, 100), 41, slot=0, owner=1)
    for action in ("save", "erase"):
        assert driver.act(action, 0, tmp_path / "chat", owner=2).fault is Fault.FORBIDDEN
    assert not list(tmp_path.iterdir())
    assert [driver.act(action, 0, tmp_path / "chat", owner=1).tokens for action in ("save", "erase")] == [140, 140]


def test_a_file_names_no_owner_and_a_restore_fills_the_callers_scope(saved):
    driver = Driver.paged()
    driver.ask(text(1, 100), 41, slot=0, owner=1)
    driver.act("save", 0, saved.parent / "again", owner=1)
    assert (saved.parent / "again").read_bytes() == saved.read_bytes()
    driver.act("restore", 0, saved, owner=2)
    assert [next_turn_hit(driver, owner=owner) for owner in (0, 2, 3)] == [0, 128, 0]
