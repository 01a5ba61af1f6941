import os
import subprocess
import sys
from unittest.mock import MagicMock

import pytest
import torch
from helpers import REPOSITORY

import pyro_eavae as ea
from pyro_eavae.devices import PRODUCTS, pick_device, seeded
from pyro_eavae.threads import leaving_a_core_to_the_reader
from pyro_eavae.training.compiled import as_cuda_graph


@pytest.mark.slow
def test_the_gpu_tests_pass_on_a_pretend_device():
    """In a process of their own, since a device cannot be unregistered."""
    tests = REPOSITORY / "tests" / "training"
    command = [sys.executable, "-m", "pytest", "-p", "pretend_device", "-p", "no:cacheprovider", tests / "test_gpu.py"]
    command += tests.parent.glob("*/test_on_a_device.py")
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


@pytest.mark.parametrize("switch", ["older", "newer"])
def test_a_users_lower_precision_stays_outside_and_is_put_back(tiny, switch):
    class Watched(ea.EAVAE):
        def z_prior(self):
            seen.add(tuple(backend.fp32_precision for backend in PRODUCTS))
            return super().z_prior()

    seen = set()
    try:
        if switch == "older":
            torch.set_float32_matmul_precision("medium")
        else:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        before = [backend.fp32_precision for backend in PRODUCTS]
        ea.build("gamma-laplace", tiny, model_class=Watched).posterior(tiny.test[:2], refine=False)
        assert "tf32" in before
        assert [backend.fp32_precision for backend in PRODUCTS] == before
        assert seen == {("ieee", "ieee")}
    finally:
        torch.set_float32_matmul_precision("highest")


def test_seeding_covers_every_gpu(monkeypatch):
    gpus = (torch.Generator().manual_seed(1), torch.Generator().manual_seed(2))
    monkeypatch.setattr(torch.cuda, "default_generators", gpus)
    with seeded(7):
        assert {gpu.initial_seed() for gpu in gpus} == {torch.initial_seed()}
    assert [gpu.initial_seed() for gpu in gpus] == [1, 2]


def test_a_failed_capture_leaves_a_step_that_works_and_a_generator_that_draws(monkeypatch):
    """With CUDA's parts mocked. test_gpu.py makes a real capture fail."""
    generator, x = MagicMock(), MagicMock()
    x.device.index = 0
    for name in ("CUDAGraph", "Stream", "current_stream", "device", "stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock(return_value=MagicMock(__exit__=lambda *_: False)))
    monkeypatch.setattr(torch.cuda, "default_generators", [generator])
    monkeypatch.setattr(torch.cuda, "graph", MagicMock(side_effect=RuntimeError("operation not permitted")))
    with pytest.warns(ea.EavaeWarning, match="could not be captured"):
        assert as_cuda_graph(id, [x]) is id
    generator.graphsafe_set_state.assert_called_once_with(generator.clone_state.return_value)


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
