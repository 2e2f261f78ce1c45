"""A hub that moves on, fails or stays silent never costs a model that is cached, and its error names the cause."""

from pathlib import Path

from tests.support.checkpoints import write_checkpoint

SHARDS = [f"m-Q4_K_M-0000{number}-of-00002.gguf" for number in (1, 2)]


def test_a_failed_update_leaves_every_shard_of_the_old_commit_in_use(hub):
    hub.publish("me/m", *SHARDS)
    (old,) = hub.resolve("me/m")
    for shard in SHARDS:
        (hub.root / "me/m" / shard).write_text(f"better {shard}")
    hub.commit, hub.broken_files = "d", SHARDS[1:]
    assert hub.resolve("me/m") == hub.resolve("me/m", offline=True) == hub.resolve("me/m", file=SHARDS[0]) == [old]

    hub.broken_files = ()
    (new,) = hub.resolve("me/m")
    assert Path(new).read_text() == f"better {SHARDS[0]}"
    assert hub.resolve("me/m", offline=True) == [new]


def test_a_second_format_from_a_newer_commit_does_not_hide_the_first(hub):
    hub.publish("me/m", "m-Q4_K_M.gguf", "m-Q8_0.gguf")
    (first,) = hub.resolve("me/m")
    hub.commit = "d"
    (second,) = hub.resolve("me/m:Q8_0")
    assert hub.resolve("me/m", "me/m:Q4_K_M", "me/m:Q8_0", offline=True) == [first, first, second]
    hub.status = 503
    assert hub.resolve("me/m", "me/m:Q8_0") == [first, second]


def test_a_converted_checkpoint_outlives_a_commit_that_does_not_arrive_or_convert(hub):
    folder = write_checkpoint(hub.root / "me/small")
    (old,) = hub.resolve("me/small:F16")
    assert old.endswith("small-F16.gguf")
    (folder / "model.safetensors").write_bytes(b"no weights")
    hub.commit, hub.broken_files = "d", ["model.safetensors"]
    assert hub.resolve("me/small:F16") == [old]
    hub.broken_files = ()
    assert hub.resolve("me/small:F16") == hub.resolve("me/small:F16", offline=True) == [old]


def test_a_silent_hub_gives_the_cached_file_or_a_time_out(hub):
    hub.publish("me/m", "m.gguf")
    (cached,) = hub.resolve("me/m")
    hub.is_silent = True
    for file in (None, "m.gguf"):
        found, error = hub.resolve("me/m", "me/new", file=file, HF_HUB_ETAG_TIMEOUT="1")
        assert found == cached
        assert "timed out" in error and hub.url in error


def test_a_quant_that_does_not_convert_hides_no_other_cause(hub):
    write_checkpoint(hub.root / "me/m")
    hub.publish("me/m", "m-Q8_0.gguf")
    mistyped, absent = hub.resolve("me/typo:UD-Q4_K_XL", "me/m:UD-Q4_K_XL")
    assert "The hub has no me/typo" in mistyped
    assert "has no UD-Q4_K_XL file" in absent and "m-Q8_0.gguf" in absent
    hub.lists = False
    assert "no listing of me/m (status 403)" in hub.resolve("me/m:UD-Q4_K_XL")[0]
    hub.status = 429
    assert "429 Too Many Requests" in hub.resolve("me/m:UD-Q4_K_XL")[0]


def test_llama_cpps_variables_name_the_hub_and_the_cache(hub, tmp_path):
    hub.publish("me/m", "m.gguf")
    variables = {"MODEL_ENDPOINT": f"{hub.url}/\r", "HF_ENDPOINT": f"{hub.url}/other", "LLAMA_CACHE": f'"{tmp_path}/c"'}
    expected = [str(tmp_path / "c" / "models--me--m" / "snapshots" / ("c" * 40) / "m.gguf")]
    assert hub.resolve("me/m", **variables) == hub.resolve("me/m", offline=True, **variables) == expected
