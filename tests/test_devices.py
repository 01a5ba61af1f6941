import os
import subprocess
import sys

import pytest
import torch
from helpers import REPOSITORY

import pyro_eavae as ea
from pyro_eavae.devices import pick_device, seeded


@pytest.mark.slow
def test_the_gpu_tests_pass_on_a_pretend_device():
    """In a process of their own, since a device cannot be unregistered."""
    tests = REPOSITORY / "tests"
    command = [sys.executable, "-m", "pytest", "-p", "pretend_device", "-p", "no:cacheprovider", tests / "test_gpu.py"]
    path = os.pathsep.join(filter(None, [str(tests), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout


def test_a_card_without_kernels_is_not_picked(monkeypatch):
    def fail(*_size, **_options):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", fail)
    for name, answer in {"is_available": True, "device_count": 1, "get_device_name": "old card"}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.warns(ea.EavaeWarning, match="no kernels for the old card"):
        assert pick_device("auto").type == "cpu"
    with pytest.raises(ea.EavaeError, match="no kernels"):
        pick_device("cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU that has started is seeded at once")
def test_seeding_leaves_the_seed_that_waits_for_a_gpu():
    torch.manual_seed(7)
    waiting = list(torch.cuda._lazy_seed_tracker.get_calls())
    with seeded(1):
        assert torch.cuda._lazy_seed_tracker.get_calls() == waiting
    assert any(waiting)
