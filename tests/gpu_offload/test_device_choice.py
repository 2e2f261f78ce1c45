"""The devices that are used when none is named, as in llama.cpp's llama_prepare_model_devices."""

import os

from manyslot.gpu_offload.devices import Device, closed_device_file, default_devices


def device(name, card=None, is_integrated=False):
    return Device(hash(name), name, "", 1, 1, is_integrated, card, name.rstrip("0123456789"))


def test_a_card_that_two_back_ends_see_is_used_once():
    remote, first, again, other = device("RPC0"), device("CUDA0", b"1"), device("Vulkan0", b"1"), device("Vulkan1")
    assert default_devices([remote, first, again, other]) == [remote, first, other]


def test_integrated_gpus_serve_only_without_a_card():
    remote, card = device("RPC0"), device("Vulkan1")
    built_in, again = device("ROCm0", is_integrated=True), device("Vulkan0", is_integrated=True)
    assert default_devices([built_in, card]) == [card]
    assert default_devices([remote, built_in, again]) == [remote, built_in]


def test_a_device_file_that_is_closed_to_this_user_is_named_with_its_group(tmp_path, monkeypatch):
    (kfd := tmp_path / "kfd").touch()
    assert closed_device_file(tmp_path) is None
    monkeypatch.setattr(os, "access", lambda *_: False)  # root, who may run this test, opens any file
    assert f"{kfd}. Add it to group {kfd.stat().st_gid};" in closed_device_file(tmp_path)
