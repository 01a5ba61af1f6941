import os
import subprocess
import sys

import pytest
import torch
from helpers import REPOSITORY, TINY

import pyro_eavae as ea
from pyro_eavae.devices import pick_device, seeded
from pyro_eavae.scoring.detector import Detector
from pyro_eavae.workflow import fitting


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


@pytest.mark.usefixtures("no_figures")
def test_only_a_command_chooses_its_threads(cli, tiny, own_run, folder, monkeypatch):
    def threads_in(call):
        with pytest.raises(LookupError) as stopped:
            call()
        assert torch.get_num_threads() == 2
        return stopped.value.args[0]

    def stop(*_):
        raise LookupError(torch.get_num_threads())

    def svi(*options):
        return lambda: cli("svi", *TINY, "--no-warm-start", *options)

    monkeypatch.setattr(fitting, "train", stop)
    monkeypatch.setattr(Detector, "scores", stop)
    monkeypatch.delenv("OMP_NUM_THREADS")
    torch.set_num_threads(2)
    try:
        assert threads_in(svi()) == 1
        assert threads_in(svi("--hidden", "2000,2000", "--batch-size", 256)) == 2
        assert threads_in(lambda: ea.fit(ea.build("gamma-laplace", tiny), tiny, warm_start=False)) == 2
        assert threads_in(lambda: cli("score", own_run.path, folder, "--out", "scores.csv")) == 1
        assert threads_in(lambda: ea.score(own_run, folder)) == 2
        monkeypatch.setenv("OMP_NUM_THREADS", "2")
        assert threads_in(svi()) == 2
    finally:
        torch.set_num_threads(1)
