"""A checkpoint converts to the right weights, once, and a bad one is refused in one line."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from gguf import LlamaFileType
from safetensors.numpy import load_file, save_file

from manyslot.native.convert import checkpoint, conversion
from manyslot.native.convert.conversion import FORMAT_VERSION, QUANTS, VERSION_KEY, converted
from manyslot.native.convert.quantiser import QuantiseParams, quantise
from manyslot.native.errors import StartupError
from manyslot.native.files.gguf_file import GgufFile
from tests.support.checkpoints import LLAMA3_SCALING, TEMPLATE, edit_json, write_checkpoint
from tests.support.references import decoded, float_logits, kl_divergence, llama_cpp_logits


def test_weights_arrive_whole_with_rotated_pairs_side_by_side(folder, monkeypatch):
    monkeypatch.setattr(checkpoint, "CHUNK_WEIGHTS", 10_000)
    source, file = load_file(folder / "model.safetensors"), GgufFile(converted(folder, "small", "f32"))
    assert np.array_equal(decoded(file, "output.weight"), source["lm_head.weight"])
    assert np.array_equal(decoded(file, "blk.1.attn_v.weight"), source["model.layers.1.self_attn.v_proj.weight"])
    assert np.array_equal(
        decoded(file, "blk.1.ffn_norm.weight"), source["model.layers.1.post_attention_layernorm.weight"]
    )
    for role in "qk":
        before = source[f"model.layers.1.self_attn.{role}_proj.weight"].reshape(-1, 64, 128)
        after = decoded(file, f"blk.1.attn_{role}.weight").reshape(-1, 64, 128)
        assert np.array_equal(after[:, 0::2], before[:, :32])
        assert np.array_equal(after[:, 1::2], before[:, 32:])
    assert file.metadata["tokenizer.chat_template"] == TEMPLATE
    assert file.metadata[VERSION_KEY] == FORMAT_VERSION


def test_shards_give_the_same_file(folder, tmp_path):
    sharded = write_checkpoint(tmp_path / "sharded", shards=3)
    (sharded / "tokenizer.model").write_bytes((folder / "tokenizer.model").read_bytes())
    assert converted(sharded, "small", "F16").read_bytes() == converted(folder, "small", "F16").read_bytes()


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_llama_3_2_has_rope_freqs_and_no_output_matrix(tmp_path, cache, key):
    folder = write_checkpoint(tmp_path / "checkpoint", tie_word_embeddings=True, **{key: LLAMA3_SCALING})
    file = GgufFile(converted(folder, "small", "BF16"))
    divisors = decoded(file, "rope_freqs.weight")
    assert set(divisors[:15]) == {1} and set(divisors[18:]) == {8}
    assert np.all(np.diff(divisors[14:19]) > 0)
    assert "output.weight" not in file.tensors


def test_the_default_is_q4_0_and_llama_cpp_runs_it(folder):
    path, tokens = converted(folder, "small", "Q4_0"), list(range(300, 340))
    assert GgufFile(path).tensors["blk.0.ffn_up.weight"].kind == Kind.Q4_0
    assert kl_divergence(float_logits(converted(folder, "small", "F16"), tokens), llama_cpp_logits(path, tokens)) < 0.1


def test_the_quantiser_knows_every_name_that_we_offer():
    import llama_cpp

    for name in (f"MOSTLY_{quant}" for quant in QUANTS if quant != "F32"):
        assert LlamaFileType[name] == getattr(llama_cpp, f"LLAMA_FTYPE_{name}")


def test_the_quantisers_parameters_have_the_librarys_layout():
    import llama_cpp

    def layout(structure):
        fields = {name: getattr(structure, name) for name, _ in structure._fields_}
        return {name: (field.offset, field.size) for name, field in fields.items()}

    assert layout(QuantiseParams) == layout(llama_cpp.llama_model_quantize_params)


def test_one_conversion_serves_until_the_checkpoint_or_the_format_changes(folder, monkeypatch):
    runs, convert = [], conversion.convert
    monkeypatch.setattr(conversion, "convert", lambda *arguments: runs.append(convert(*arguments)))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: converted(folder, "small", "F16"), range(4)))) == 1
    assert len(runs) == 1
    edit_json(folder / "config.json", max_position_embeddings=777)
    assert GgufFile(converted(folder, "small", "F16")).metadata["llama.context_length"] == 777
    monkeypatch.setattr(conversion, "FORMAT_VERSION", FORMAT_VERSION + 1)
    converted(folder, "small", "F16")
    assert len(runs) == 3


@pytest.mark.parametrize("step", ["converting", "quantising"])
def test_an_interrupted_conversion_leaves_nothing(folder, cache, monkeypatch, step):
    def interrupt(message, *arguments):
        if arguments[0] == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(conversion.logger, "info", interrupt)
    with pytest.raises(KeyboardInterrupt):
        converted(folder, "small")
    assert [path.name for path in cache.rglob("*") if path.is_file()] == [".lock"]


def test_what_a_killed_conversion_left_is_cleared(folder):
    home = converted(folder, "small", "F16").parent
    (home / "small-Q4_0.floats.partial").write_bytes(b"GGUF")
    converted(folder, "small", "F32")
    assert not list(home.glob("*.partial"))


def test_a_failure_of_the_quantiser_is_reported(tmp_path):
    with pytest.raises(StartupError, match=r"could not quantise.*missing\.gguf"):
        quantise(tmp_path / "missing.gguf", tmp_path / "out.gguf", "Q4_0")


def config_with(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def weights_with(edit):
    return lambda folder: save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def rewritten(name, edit):
    return lambda folder: (folder / name).write_bytes(edit((folder / name).read_bytes()))


def index_outside_the_folder(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "../model.safetensors"}}')


DEFECTS = {
    "'gpt2' model": config_with(model_type="gpt2"),
    "already quantised": config_with(quantization_config={"bits": 4}),
    "both directions": config_with(is_causal=False),
    "'yarn' RoPE": config_with(rope_scaling={"type": "yarn", "factor": 4}),
    "positive number for hidden_size": config_with(hidden_size="wide"),
    "config implies": config_with(intermediate_size=512),
    "too few tensors": config_with(num_hidden_layers=10**9),
    "not valid JSON": rewritten("config.json", lambda content: content[:-9]),
    "cut short": rewritten("model.safetensors", lambda content: content[:-1]),
    "Git LFS pointer": rewritten("model.safetensors", lambda _: b"version https://git-lfs"),
    "malformed": rewritten("tokenizer.model", lambda content: content[:99]),
    "no weights for output.weight": weights_with(lambda old: {n: w for n, w in old.items() if "lm_head" not in n}),
    "q_proj.bias": weights_with(lambda old: old | {"model.layers.0.self_attn.q_proj.bias": np.ones(256, "f2")}),
    "no tokenizer.model": lambda folder: (folder / "tokenizer.model").unlink(),
    "Cannot read .*model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "own folder": index_outside_the_folder,
    "set MANYSLOT_CACHE": lambda folder: (folder.parent / "cache").touch(),
}


@pytest.mark.parametrize("message", DEFECTS)
def test_a_defect_is_named_in_one_line(folder, message):
    DEFECTS[message](folder)
    with pytest.raises(StartupError, match=message) as caught:
        converted(folder, "small", "F16")
    assert "\n" not in str(caught.value)


def test_the_default_is_q4_k_m_unless_a_q4_0_file_is_already_there(folder, tmp_path):
    assert GgufFile(converted(folder, "fresh")).metadata["general.file_type"] == LlamaFileType.MOSTLY_Q4_K_M
    earlier = converted(folder, "small", "Q4_0")
    assert converted(folder, "small") == earlier
    better = converted(folder, "small", "Q4_K_M")
    assert converted(folder, "small") == better != earlier


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_convert_the_same_however_windows_saved_them(folder, encoding):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings.pop("chat_template", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text("ü\n{{ messages }}", "utf-8")
    clean = converted(folder, "small", "F16").read_bytes()
    assert "ü\n{{ messages }}".encode() in clean
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert converted(folder, "small", "F16").read_bytes() == clean
