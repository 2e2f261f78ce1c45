"""Key files as people write them."""

import os

import pytest

from manyslot.native.errors import StartupError
from manyslot.server.errors import ApiError
from manyslot.server.flags.parser import parse
from manyslot.server.http.keys import Keys


@pytest.fixture
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("keys") / "keys"


def keys_of(file, text, *flags):
    file.write_text(text)
    return Keys(parse(["--api-key-file", str(file), *flags], {}).config)


def find(keys, secret):
    return keys.identify([(b"x-api-key", secret.encode())])


@pytest.mark.parametrize(
    "line",
    [
        "c2VjcmV0== name=zoë requests=4 tokens=100",
        "  c2VjcmV0==\ttokens=100   requests=4\tname=zoë \r",
        "c2VjcmV0== Name = \"zoë\" requests= 4 tokens='100'",
    ],
)
def test_a_line_gives_a_name_and_limits(file, line):
    key = find(keys_of(file, line), "c2VjcmV0==")
    assert (key.name, key.most_requests, key.most_reply_tokens) == ("zoë", 4, 100)


def test_plain_keys_get_numbers_and_no_limits(file):
    keys = keys_of(file, "name=x\n# a comment\nb#c\n", "--api-key", "a")
    found = [find(keys, secret) for secret in ("a", "name=x", "b#c")]
    assert [(key.name, key.most_requests, key.most_reply_tokens) for key in found] == [
        (f"#{n}", None, None) for n in "123"
    ]
    assert len({key.owner for key in found}) == 3


def test_a_key_given_twice_takes_its_name(file):
    assert find(keys_of(file, "a name=alice\na\n", "--api-key", "a"), "a").name == "alice"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("alice the-secret", "line 1 has some"),
        ("name=alice key=the-secret", "begins with a setting"),
        ("a\nb the_secret=1", "line 2 has another"),
        ("the-secret name=a name=b", "once each"),
        ("the-secret name=../up", "letters, digits"),
        ("the-secret name=", "letters, digits"),
        ("the-secret requests=0", "at least 1"),
        ("a tokens=the-secret", "whole number"),
        ("the-secret name=for-the-secret", "holds a key"),
        ("the-secret name=x\nthe-secret name=y", "one key twice"),
        ("the-secret name=x tokens=1\nb name=x", "limits differ"),
    ],
)
def test_a_mistake_is_refused_without_showing_a_key(file, text, cause):
    with pytest.raises(StartupError, match=cause) as refusal:
        keys_of(file, text)
    assert "secret" not in str(refusal.value)


def test_a_reload_never_hands_one_users_cache_to_another(file):
    keys = keys_of(file, "gone\nstays\nold name=alice\n")
    gone, stays, alice = (find(keys, secret) for secret in ("gone", "stays", "old"))
    file.write_text("new name=alice tokens=5\nnewcomer\nstays\n")
    keys.reload()
    assert (find(keys, "stays"), find(keys, "new")) == (stays, alice._replace(most_reply_tokens=5))
    assert find(keys, "newcomer").owner not in (gone.owner, stays.owner, alice.owner)
    for secret in ("gone", "old"):
        with pytest.raises(ApiError, match="Invalid API Key"):
            find(keys, secret)


def test_an_unnamed_key_keeps_its_slot_folder_as_others_come_and_go(file, tmp_path):
    def folder(text, *flags):
        return find(keys_of(file, text, "--slot-save-path", str(tmp_path), *flags), "a").slot_folder

    assert folder("a") == folder("a\nb", "--api-keys-share") == ""
    own = folder("a\nb")
    assert own == folder("c\nb\na") != ""
    (tmp_path / own).mkdir()
    assert folder("a") == own


def test_keys_from_a_pipe_outlast_a_reload():
    reading, writing = os.pipe()
    os.write(writing, b"a name=alice\n")
    os.close(writing)
    keys = Keys(parse(["--api-key-file", f"/dev/fd/{reading}"], {}).config)
    os.close(reading)
    keys.reload()
    assert find(keys, "a").name == "alice"
