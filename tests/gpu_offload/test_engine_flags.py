"""Each engine obeys a flag, or says that it does not."""

import resource
import subprocess
import sys
from dataclasses import replace

import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from manyslot.bench.model_shapes import SHAPES
from manyslot.bench.random_model import write_random_model
from manyslot.gpu_offload.fitting import fit
from manyslot.gpu_offload.memory_needs import HOST
from manyslot.gpu_offload.model import Model
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from manyslot.server.flags.parser import parse
from manyslot.server.model.facts import apply_overrides
from manyslot.server.model.llama_cpp_backend import offload_settings
from manyslot.server.model.native_backend import native_settings
from manyslot.server.model.selection import choose_backend

PLENTY = 1 << 36


def config_of(flags):
    return parse(["-ngl", "0", "-c", "256", *flags.split()], {}).config


def fitted(path, flags="", available_bytes=PLENTY):
    file = GgufFile(path)
    return fit(file, offload_settings(file, config_of(flags)), (), available_bytes)


def log_of_loading(path, chosen, caplog):
    caplog.clear()
    with caplog.at_level("DEBUG", "manyslot.llama.cpp"):
        Model(path, chosen.settings, chosen.layout).close()
    return " ".join(caplog.text.split())


def bytes_a_value(kind):
    values, size = (1, 1) if kind == "f8_e4m3" else GGML_QUANT_SIZES[GGMLQuantizationType[kind.upper()]]
    return size / values


@pytest.mark.parametrize("kind", ["f32", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"])
def test_llama_cpp_obeys_a_cache_type_and_the_native_engine_takes_the_nearer(tiny_model, kind, caplog):
    flags = f"-ctk {kind} -ctv {kind}"
    half, whole = (fitted(tiny_model, f"{flags} -c {tokens}").needs[HOST].kv_bytes for tokens in (256, 512))
    shape = SHAPES["tiny"]
    assert (whole - half) / 256 == 2 * shape.layers * shape.kv_heads * shape.head_size * bytes_a_value(kind)
    assert choose_backend(GgufFile(tiny_model), config_of(f"{flags} --engine llama.cpp")) and not caplog.text

    nearer, settings = "f16" if bytes_a_value(kind) >= 2 else "q8_0", native_settings(config_of(flags))
    assert choose_backend(GgufFile(tiny_model), config_of(flags)) is None
    assert settings.key_type == settings.value_type == nearer
    assert all((f"--cache-type-{side} {kind} becomes {nearer}" in caplog.text) == (kind != nearer) for side in "kv")


def test_the_cache_is_f16_when_asked_for_and_otherwise_each_engines_own(tiny_model, caplog):
    settings = native_settings(config_of("-ctk f16"))
    assert (settings.key_type, settings.value_type) == ("f16", "i16")
    assert choose_backend(GgufFile(tiny_model), config_of("-ctk f16 -ctv auto")) is None and not caplog.text
    assert fitted(tiny_model, "-c 256").needs == fitted(tiny_model, "-c 256 -ctk f16 -ctv f16").needs


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("-fa off", "--flash-attn off is ignored"),
        ("--load-mode dio", "--load-mode dio: the native engine"),
        ("-ts 1,1 -nkvo --fit-target 9", "no GPU is in use: --tensor-split, --no-kv-offload, --fit-target."),
        ("--engine llama.cpp -sm row", "no GPU is in use: --split-mode."),
        ("--engine llama.cpp --no-repack --isa portable", "--isa does not reach"),
        ("--engine llama.cpp --spec-type ngram-mod", "--spec-type is ignored"),
        ("--engine llama.cpp -md small.gguf", "--spec-draft-model is ignored: llama.cpp's engine drafts no tokens"),
        ("-ctkd q4_0", "--spec-draft-type-k q4_0 becomes q8_0"),
        ("--engine llama.cpp --numa distribute", "but not its KV"),
        ("--no-repack", "the native one serves, and is faster"),
    ],
)
def test_a_flag_that_the_engine_cannot_obey_is_named(tiny_model, flags, warning, caplog):
    choose_backend(GgufFile(tiny_model), config_of(flags))
    assert [warning in record.message for record in caplog.records if record.levelname == "WARNING"] == [True]


def test_overrides_stay_on_the_native_engine_if_it_can_run_what_they_describe(tiny_model):
    def choice(override):
        file, config = GgufFile(tiny_model), config_of(f"--override-kv {override}")
        apply_overrides(file, config.overrides)
        return choose_backend(file, config)

    assert choice("tokenizer.ggml.add_bos_token=bool:false") is None
    assert "rotates 32 of" in choice("llama.rope.dimension_count=int:32").reason
    with pytest.raises(StartupError, match="expected bool but got int"):
        choice("tokenizer.ggml.add_bos_token=int:0")
    with pytest.raises(StartupError, match="is a list"):
        choice("tokenizer.ggml.token_type=int:1")


def test_rope_scale_beats_a_file_that_says_none_on_llama_cpp_too(tmp_path, caplog):
    shape = replace(SHAPES["tiny-qwen2"], keys={"rope.scaling.type": "none"})
    chosen = fitted(path := write_random_model(tmp_path / "model.gguf", shape), "--rope-scale 4")
    assert "freq_scale = 0.25" in log_of_loading(path, chosen, caplog)


def test_no_repack_leaves_every_weight_in_the_file(tiny_model, caplog):
    assert choose_backend(GgufFile(tiny_model), config_of("--no-repack"))
    with pytest.raises(StartupError, match="which --no-repack forbids"):
        choose_backend(GgufFile(tiny_model), config_of("--no-repack --engine native"))
    said = log_of_loading(tiny_model, fitted(tiny_model, "--no-repack"), caplog)
    assert said.count("model buffer size") == said.count("CPU_Mapped model buffer size") > 0


@pytest.mark.parametrize("flags", ["", "--no-mmap", "--mlock"])
def test_weights_that_do_not_fit_are_served_in_place_with_a_warning(tiny_model, flags, caplog):
    roomy = fitted(tiny_model, flags)
    assert roomy.settings.repacks and not caplog.text
    assert roomy.host_weight_bytes >= GgufFile(tiny_model).weight_bytes
    tight = fitted(tiny_model, flags, roomy.host_bytes + roomy.host_weight_bytes // 2)
    assert [record.levelname for record in caplog.records if "DOES NOT FIT IN MEMORY" in record.message] == ["WARNING"]
    assert ("in spite of --load-mode" in caplog.text) == bool(flags)
    said = log_of_loading(tiny_model, tight, caplog)
    assert said.count("model buffer size") == said.count("CPU_Mapped model buffer size") > 0


def test_a_lock_that_llama_cpp_is_refused_is_reported(tiny_model):
    program = (
        "import os, sys, pathlib; from manyslot.gpu_offload.model import Layout, Model, OffloadSettings\n"
        "model = open(sys.argv[1]); os.getuid() or os.setuid(65534)  # root locks whatever the limit\n"
        "Model(f'/proc/self/fd/{model.fileno()}', OffloadSettings(load_mode='mlock'), Layout((), 0, 256))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, tiny_model],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0)),
        capture_output=True,
        text=True,
    )
    assert "llama.cpp does not obey a flag: failed to mlock" in done.stderr, done.stderr
