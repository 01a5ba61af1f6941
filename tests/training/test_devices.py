import os
import subprocess
import sys

import pytest
import torch
from helpers import REPOSITORY

import pyro_eavae as ea
from pyro_eavae.devices import pick_device, seeded
from pyro_eavae.threads import leaving_a_core_to_the_reader


@pytest.mark.slow
def test_the_gpu_tests_pass_on_a_pretend_device():
    """In a process of their own, since a device cannot be unregistered."""
    tests = REPOSITORY / "tests" / "training"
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


def test_training_works_in_a_torch_that_has_no_distributed_package(tiny, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    for name in ("is_initialized", "get_rank", "get_world_size"):
        monkeypatch.delattr(torch.distributed, name)
    run = ea.fit(ea.build("gamma-laplace", tiny), tiny, steps=2, warm_start=False, detector=False)
    assert run.metrics["step"].tolist() == [2]


def test_a_small_model_trains_on_one_thread_and_a_large_one_on_all(tiny, monkeypatch):
    def stop(_):
        raise LookupError(torch.get_num_threads())

    def threads_in_training(**options):
        vae, before = ea.build("gamma-laplace", tiny, **options), torch.get_num_threads()
        with pytest.raises(LookupError) as stopped:
            ea.fit(vae, tiny, steps=1, warm_start=False, callback=stop, device="cpu")
        assert torch.get_num_threads() == before
        return stopped.value.args[0]

    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)  # Dask's cluster sets it, in another test
    torch.set_num_threads(2)
    try:
        assert threads_in_training() == 1
        assert threads_in_training(hidden=(1000, 1000)) == 2
        with leaving_a_core_to_the_reader():
            assert torch.get_num_threads() == 1
        monkeypatch.setenv("OMP_NUM_THREADS", "2")  # as joblib does in the workers of a sweep
        assert threads_in_training() == 1
        with leaving_a_core_to_the_reader():
            assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
