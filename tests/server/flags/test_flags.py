import shlex
from pathlib import Path

import pytest

from manyslot.native.errors import StartupError
from manyslot.server.flags.foreign import FOREIGN_FLAGS, Treatment
from manyslot.server.flags.manual import help_text, markdown
from manyslot.server.flags.parser import FLAGS, parse, request_defaults


def config(line="", **environment):
    return parse(shlex.split(line), environment).config


def test_the_manual_is_current():
    written = (Path(__file__).parents[3] / "docs" / "flags.md").read_text()
    assert written == markdown() + "\n", "Run: python -m manyslot.server.flags.manual > docs/flags.md"


def test_each_spelling_means_one_thing_and_is_in_the_help():
    ours = [name for flag in FLAGS.values() for name in flag.names + flag.off_names]
    every = ours + [name for flag in FOREIGN_FLAGS for name in flag.names]
    assert len(every) == len(set(every))
    assert set(ours) <= set(help_text().replace(",", " ").split())


def test_a_llama_server_command_line():
    parsed = parse(shlex.split("-b 8192 -ub 128 -p 8082 -m M -c 40960 --no-mmap --threads 48 --parallel 100"), {})
    got = parsed.config
    assert (got.batch_tokens, got.pass_tokens, got.pool_tokens, got.threads, got.slots) == (8192, 128, 40960, 48, 100)
    assert (got.hosts, got.port, parsed.prompt, parsed.warnings) == (("127.0.0.1",), 9931, "8082", [])


def test_spelling_rules():
    got = config("--ctx_size 5 --ctx-size=64 -n -1 --top-n-sigma -1.5 -b 16 -C 0x5 -Cr 2-3 --api-prefix api/")
    assert (got.pool_tokens, got.n_predict, got.top_n_sigma, got.pass_tokens) == (64, -1, -1.5, 16)
    assert (got.cpu_mask, got.cpu_range, got.api_prefix) == ({0, 2}, {2, 3}, "/api")


def test_variables():
    got = config("-np 3", LLAMA_ARG_N_PARALLEL="9", LLAMA_ARG_PORT="8080", LLAMA_API_KEY="a, b", LLAMA_ARG_NEW="x")
    assert (got.slots, got.port, got.api_keys) == (3, 8080, ("a", "b"))
    assert config(LLAMA_ARG_ENDPOINT_METRICS="enabled").endpoint_metrics
    assert config(LLAMA_ARG_SLOT_SAVE_PATH="saves").slot_save_path == "saves"
    assert not config(LLAMA_ARG_UI="off").ui
    assert not config(LLAMA_ARG_NO_UI="").ui
    assert config("--ui", LLAMA_ARG_NO_UI="1").ui
    assert config("--api-key c --api-key d", LLAMA_API_KEY="a").api_keys == ("c", "d")
    with pytest.raises(StartupError, match="LLAMA_ARG_MMPROJ is refused"):
        config(LLAMA_ARG_MMPROJ="x.gguf")


def test_flags_become_request_fields():
    got = config(r"--temp 0 -r '\n' -r END -l 5+1 -l 6-inf --samplers 'top_k;temp' --grammar g -j {} --no-cache-prompt")
    assert request_defaults(got) == {
        "temperature": 0,
        "stop": ["\n", "END"],
        "logit_bias": [[5, 1], [6, False]],
        "samplers": ["top_k", "temp"],
        "json_schema": {},
        "cache_prompt": False,
    }


@pytest.mark.parametrize("line", ["-tb 4 -tb 8", "--draft-min 8", "--spec-draft-ngl -1"])
def test_tuning_warns_once_and_its_value_is_consumed(line):
    parsed = parse(shlex.split(f"{line} -np 2"), {})
    assert (len(parsed.warnings), parsed.config.slots) == (1, 2)


def test_draft_flags_in_each_of_llama_servers_spellings():
    today = config("--spec-draft-model d --spec-draft-hf o/m --spec-draft-n-max 4 --spec-draft-p-min 0.5")
    assert (today.draft_model, today.draft_repo, today.most_draft_tokens) == ("d", "o/m", 4)
    assert today == config("-md d -hfd o/m --draft-max 4 --draft-p-min 0.5")
    for names in (
        ("SPEC_DRAFT_MODEL", "SPEC_DRAFT_HF_REPO", "SPEC_DRAFT_N_MAX", "SPEC_DRAFT_P_MIN"),
        ("MODEL_DRAFT", "HFD_REPO", "DRAFT_MAX", "DRAFT_P_MIN"),
    ):
        values = zip(names, ("d", "o/m", "4", "0.5"), strict=True)
        assert today == config(**{f"LLAMA_ARG_{name}": value for name, value in values})
    assert config("--spec-type draft-mtp --spec-type ngram-mod").spec_types == ("draft-mtp", "ngram-mod")
    assert config().drafts and config("--spec-type draft-mtp", LLAMA_ARG_SPEC_TYPE="none").drafts
    assert not config("--spec-type none,draft-mtp").drafts
    assert not config("--spec-type draft-mtp --spec-type none").drafts


def test_what_only_an_engine_can_judge_reaches_it_unchanged():
    got = config("-ctk q4_0 -ctv bf16 -sm tensor -nr -fit off -fitt 256/512,0")
    assert (got.key_type, got.value_type, got.split_mode) == ("q4_0", "bf16", "tensor")
    assert (got.repack, got.fit, got.fit_target_mib) == (False, False, (256, 512, 0))
    got = config(LLAMA_ARG_REPACK="0", LLAMA_ARG_FIT="off", LLAMA_ARG_FIT_TARGET="64")
    assert (got.repack, got.fit, got.fit_target_mib) == (False, False, (64,))


def test_what_already_holds_is_silent():
    assert not parse(shlex.split("-cb --jinja --mlock --no-mmproj -ngl 0 -fa on -nkvo"), {}).warnings


def test_every_refusal_names_its_flag():
    refused = [flag for flag in FOREIGN_FLAGS if flag.group.treatment is Treatment.REFUSE]
    for name in [name.replace("*", "x") for flag in refused for name in flag.names]:
        with pytest.raises(StartupError, match=f"^{name} is refused: "):
            parse([name], {})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--paralel 4", "Did you mean --parallel"),
        ("--par 4", "Unknown flag"),
        ("model.gguf", "given with -m"),
        ("-c", "-c needs a value"),
        ("-c lots", "-c takes a whole number"),
        ("--temp nan", "--temp takes a number"),
        ("--port 70000", "from 0 to 65535"),
        ("-ctk q4", "-ctk takes one of f32, f16"),
        ("-sm rows", "-sm takes one of none, layer"),
        ("-ot exps", "a pattern of tensor names and a device"),
        ("-ot *exps=CPU", "a regular expression before each ="),
        ("-fitt 1G", "MiB for each"),
        ("-np 0", "no slot"),
        ("--api-key ''", "would leave the server open"),
        ("--api-key-file /dev/null", "at least one key"),
        ("--ssl-key-file key.pem", "needs both"),
        ("--chat-template-kwargs [1]", "a JSON object"),
        ("-ts 1,nan", "a share for each"),
        ("--lora-scaled adapter.gguf", "a file and its scale"),
        ("--override-kv key=3", "KEY=TYPE:VALUE"),
        ("--override-kv key=int:x", "a whole number"),
    ],
)
def test_a_bad_command_line_names_its_defect(line, message):
    with pytest.raises(StartupError, match=message):
        config(line)
