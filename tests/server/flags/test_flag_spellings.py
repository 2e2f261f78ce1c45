"""Flags, variables and their files as people write them, and as llama-server's older releases spelled them."""

import codecs
import os
import shlex

import pytest

from manyslot.native.errors import StartupError
from manyslot.server.flags import parser
from manyslot.server.flags.parser import parse, request_defaults
from manyslot.server.flags.variables import unwrap_plain_variables


def parsed(line="", **environment):
    return parse(shlex.split(line), environment)


@pytest.mark.parametrize("variable", ["LLAMA_API_KEY", "LLAMA_ARG_API_KEY"])
@pytest.mark.parametrize(
    ("value", "keys"),
    [
        ("abc", ("abc",)),
        ('"abc","d,efg"', ("abc", "d,efg")),
        ('"abc", "say""x"', ("abc", 'say"x')),
        ('"a,b"\r', ("a,b",)),
        ("'abc'", ("abc",)),
        ("abc\n", ("abc",)),
    ],
)
def test_keys_are_a_row_of_csv(variable, value, keys):
    config, warnings, _ = parsed(**{variable: value})
    assert (config.api_keys, warnings) == (keys, [])


def test_every_variable_for_keys_counts(tmp_path):
    (tmp_path / "keys").write_text("c\n")
    config = parsed(LLAMA_API_KEY="a", LLAMA_ARG_API_KEY="b", LLAMA_API_KEY_FILE=str(tmp_path / "keys")).config
    assert {*config.api_keys, *config.api_keys_from_file} == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("line", "environment", "cause"),
    [
        ("--api-key 'a,secret word'", {}, "key 2 has some"),
        ("--api-key a secret", {}, "another follows it"),
        ("--api-key-file {keys}", {}, "line 3 has some"),
        ("", {"LLAMA_API_KEY": "secret\u200b"}, "invisible character"),
        ("", {"LLAMA_API_KEY": "secret\nother"}, "one line"),
        ("", {"HF_TOKEN": "secret # mine"}, "blank space"),
    ],
)
def test_a_key_with_blank_space_is_refused_and_never_shown(tmp_path_factory, line, environment, cause):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("# the team\nalice\nsecret  # bob\n")
    with pytest.raises(StartupError, match=cause) as refusal:
        parsed(line.format(keys=keys), **environment)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("variable", ["LLAMA_API_KEY", "LLAMA_ARG_API_KEY", "LLAMA_ARG_API_KEY_FILE"])
@pytest.mark.parametrize("value", ["", "\r"])
def test_an_empty_variable_for_keys_warns(variable, value):
    (warning,) = parsed(**{variable: value}).warnings
    assert warning.startswith(f"{variable} is empty")


@pytest.mark.parametrize(
    ("name", "rival"), [("--grammar-file", "--grammar"), ("--chat-template-file", "--chat-template")]
)
@pytest.mark.parametrize("content", [b"", codecs.BOM_UTF8 + b" \r\n"])
def test_an_empty_file_warns_and_displaces_nothing(tmp_path, name, rival, content):
    (tmp_path / "empty").write_bytes(content)
    config, warnings, _ = parsed(f"{rival} x {name} {tmp_path}/empty")
    assert (config, warnings) == (parsed(f"{rival} x").config, [f"The file of {name} is empty, and is ignored."])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("name", "text", "field", "value"),
    [
        ("--api-key-file", "# für Zoë\nalice\nbob\n", "api_keys_from_file", ("alice", "bob")),
        ("--grammar-file", 'root ::= "ü"\n', "grammar_from_file", 'root ::= "ü"\n'),
        ("--chat-template-file", "ü\n{{ messages }}", "chat_template_from_file", "ü\n{{ messages }}"),
        ("--json-schema-file", '{\n"const": "ü"}', "json_schema_from_file", {"const": "ü"}),
    ],
)
def test_a_file_reads_the_same_however_windows_saved_it(tmp_path, encoding, name, text, field, value):
    (tmp_path / "file").write_text(text, encoding, newline="\r\n")
    assert getattr(parsed(f"{name} {tmp_path}/file").config, field) == value


def test_text_in_another_encoding_is_refused(tmp_path):
    (tmp_path / "file").write_text('root ::= "ü"', "cp1252")
    latin = os.fsdecode(b"\xfc")
    for line in (f"--grammar-file {tmp_path}/file", f"--tags {latin}", f"-r {latin}", r"-r '\xfc'"):
        with pytest.raises(StartupError, match="in UTF-8"):
            parsed(line)


@pytest.mark.parametrize("written", ["{}\r", '"{}"', "'{}'\r"])
def test_what_an_env_file_leaves_around_a_value_is_dropped(written):
    clean = {"MODEL": "a b.gguf", "PORT": "80", "ALIAS": "x", "API_PREFIX": "/v", "MLOCK": "1", "SWA_FULL": "0"}
    results = [
        parsed(**{f"LLAMA_ARG_{name}": form.format(value) for name, value in clean.items()}) for form in ("{}", written)
    ]
    assert results[0] == results[1]


def test_folders_and_files_may_be_written_as_an_env_file_has_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    environment = {"MANYSLOT_CACHE": '"~/a b"\r', "HF_HOME": "\r", "HF_HUB_OFFLINE": "'1'", "OTHER": '"x"'}
    unwrap_plain_variables(environment)
    assert environment == {"MANYSLOT_CACHE": f"{tmp_path}/a b", "HF_HUB_OFFLINE": "1", "OTHER": '"x"'}
    (tmp_path / "keys").write_text("alice")
    assert parsed(LLAMA_ARG_API_KEY_FILE="~/keys").config.api_keys_from_file == ("alice",)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("LLAMA_ARG_PARALLEL", "LLAMA_ARG_N_PARALLEL"),
        ("LLAMA_ARG_BATCH_SIZE", "LLAMA_ARG_BATCH"),
        ("LLAMA_ARG_METRICS", "LLAMA_ARG_ENDPOINT_METRICS"),
        ("LLAMA_ARG_SEED", "the flag --seed"),
        ("LLAMA_API_KEYS", "LLAMA_API_KEY"),
        ("MANYSLOT_API_KEY", "LLAMA_API_KEY"),
        ("MANYSLOT_CASHE", "MANYSLOT_CACHE"),
    ],
)
def test_an_unknown_variable_warns_with_the_nearest_name(name, meant):
    assert parsed(**{name: "8"}).warnings == [
        f"The variable {name!r} is unknown, and is ignored. Did you mean {meant}?"
    ]


def test_variables_that_ask_for_nothing_are_silent():
    quiet = {"CONT_BATCHING": "1", "NO_MMPROJ": "1", "NO_CONTEXT_SHIFT": "1", "CONTEXT_SHIFT": "0", "RERANKING": "0"}
    others = {"MANYSLOT_CACHE": "c", "LLAMA_CACHE": "c", "LLAMA_SERVER": "s"}
    assert not parsed(**{f"LLAMA_ARG_{name}": value for name, value in quiet.items()}, **others).warnings


@pytest.mark.parametrize("name", ["NO_CONT_BATCHING", "DRAFT_MIN", "DEVICE_DRAFT", "CHECKPOINT_EVERY_NT", "MODELS_MAX"])
def test_llama_servers_other_variables_warn_with_their_reason(name):
    (warning,) = parsed(**{f"LLAMA_ARG_{name}": "1"}).warnings
    assert warning.startswith(f"LLAMA_ARG_{name} is ignored: ")


@pytest.mark.parametrize(
    ("line", "today"),
    [
        ("-fa -np 2", "-fa on -np 2"),
        ("-np 2 --flash-attn", "-fa on -np 2"),
        ("-fa -1", "-fa auto"),
        ("--lora-scaled a,b.gguf -0.5 -np 2", "--lora-scaled '\"a,b.gguf:-0.5\"' -np 2"),
        ("-n -2", "-n -1"),
        (
            """--chat-template-kwargs '{"a":1}' --chat-template-kwargs '{"b":2}'""",
            """--chat-template-kwargs '{"a":1,"b":2}'""",
        ),
    ],
)
def test_an_older_spelling_means_what_todays_does(line, today):
    assert parsed(line) == parsed(today)


def test_older_variables_are_obeyed_and_todays_win():
    config = parsed(LLAMA_OFFLINE="1", LLAMA_ARG_NO_WEBUI="1", LLAMA_LOG_FILE="old", LLAMA_ARG_LOG_FILE="new").config
    assert (config.offline, config.ui, config.log_file) == (True, False, "new")


@pytest.mark.parametrize(
    "line",
    [
        *("--log-colors", "--log-colors off", "--spec-replace a b", "-cpent 8", "-dkvc", "--verbose-prompt"),
        *("--tts-use-guide-tokens", "-mv v.gguf", "--webui-mcp-proxy", "--image-max-tokens 9", "--models-max 1"),
    ],
)
def test_what_changes_no_answer_warns_and_takes_only_its_own_values(line):
    config, warnings, _ = parsed(f"{line} -np 2")
    assert (config, len(warnings)) == (parsed("-np 2").config, 1)


def test_flags_that_llama_server_obeys_are_obeyed():
    url = "https://huggingface.co/me/m/resolve/main/a%20b/m.gguf?download=true"
    config = parsed(f"""-mu {url} -dio --lora '"a,b",c' --repeat-last-n -1 --dry-penalty-last-n -1""").config
    assert (config.hf_repo, config.hf_file, config.load_mode) == ("me/m", "a b/m.gguf", "dio")
    assert config.whole_adapters == ("a,b", "c")
    assert request_defaults(config) == {"repeat_last_n": -1, "dry_penalty_last_n": -1}


def test_reasoning_preserve_is_a_variable_for_the_template():
    config = parsed("""--no-reasoning-preserve --chat-template-kwargs '{"a":1}'""").config
    assert config.chat_template_kwargs == {"a": 1, "preserve_reasoning": False}
    assert parsed(LLAMA_ARG_REASONING_PRESERVE="1").config.chat_template_kwargs == {"preserve_reasoning": True}


def test_escapes_are_llama_servers():
    written = r"\n\\n\"\xc3\xbc\qü"
    assert parse(["-r", written], {}).config.stop == ('\n\\n"ü\\qü',)
    assert parse(["-r", written, "--no-escape"], {}).config.stop == (written,)


@pytest.fixture
def with_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(parser, "SYSTEM_FOLDER", str(tmp_path / "etc"))

    def with_settings(own, line="", system=None, encoding="utf-8", **environment):
        for folder, text in {".config": own, "etc": system}.items():
            if text is not None:
                (tmp_path / folder / "llama.cpp").mkdir(parents=True, exist_ok=True)
                (tmp_path / folder / "llama.cpp" / "config.ini").write_text(text, encoding, newline="\r\n")
        return parsed(line, HOME=str(tmp_path), **environment)

    return with_settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_settings_file_says_what_flags_say(with_settings, encoding):
    text = """version = 1
        c = 64  ; tokens
        [*]
        # for every program
        ctx-size = 32
        C = 0x3
        no-slots = true
        METRICS = on
        LLAMA_ARG_N_PARALLEL = 2
        api_key = "a%,b",c
        context-shift = false
        [some/model]
        port = 1"""
    config, (notice,), _ = with_settings(text, encoding=encoding)
    assert config == parsed("""-c 64 -C 0x3 --no-slots --metrics -np 2 --api-key '"a%,b",c'""").config
    assert ".config/llama.cpp/config.ini" in notice


def test_flags_beat_variables_which_beat_the_users_file_which_beats_the_systems(with_settings):
    system, own = "b = 1\nc = 1\nnp = 1\nt = 1", "c = 2\nnp = 2\nt = 2"
    config = with_settings(own, "-t 4", system, LLAMA_ARG_N_PARALLEL="3", LLAMA_ARG_THREADS="3").config
    assert (config.batch_tokens, config.pool_tokens, config.parallel, config.threads) == (1, 2, 3, 4)


def test_a_settings_file_is_obeyed_or_refused_aloud(with_settings):
    _, unknown, tuning, empty = with_settings("color = on\nthreads-batch = 2\napi-key =").warnings
    assert "not a setting" in unknown and "one set of pinned workers" in tuning and "sets no key" in empty
    for text, cause in {
        "mmproj = x": "is refused",
        "c = many": "ini takes a whole",
        "\napi-key secret": "Line 2",
    }.items():
        with pytest.raises(StartupError, match=cause) as refusal:
            with_settings(text)
        assert "secret" not in str(refusal.value)
