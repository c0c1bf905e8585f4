import pytest
import torch

from tutelage.network import hardware


@pytest.mark.parametrize(
    ("features", "dtype"), [({"avx2": True}, torch.float32), ({"avx512_bf16": True}, torch.bfloat16)]
)
def test_bf16_is_chosen_only_where_the_cpu_has_it(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert hardware.choose_dtype("auto", torch.device("cpu")) == dtype


def test_a_containers_limit_bounds_the_free_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
    (tmp_path / "memory.current").write_text("7000\n")
    (tmp_path / "memory.stat").write_text("anon 5000\ninactive_file 1500\n")
    (tmp_path / "memory.max").write_text("10000\n")
    assert hardware.free_memory(torch.device("cpu")) == 4500
    (tmp_path / "memory.max").write_text("max\n")
    assert hardware.free_memory(torch.device("cpu")) > 10**8
