"""`restore` on a CUDA device, or on the pretend one that tests/training/test_devices.py starts."""

import sys

import numpy as np
import pytest
import torch
from restoration.pictures import NOISY, SIGMA, error
from scipy.ndimage import gaussian_filter

import pyro_eavae as ea

pretend = sys.modules.get("pretend_device")
DEVICE = "pretend" if pretend else "cuda"
pytestmark = [
    pytest.mark.skipif(not (pretend or torch.cuda.is_available()), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore::pyro_eavae.EavaeWarning"),
]
HOLED = np.where(np.pad(np.ones((5, 5), bool), [(20, 55), (30, 65)]), np.nan, NOISY[:80, :100])
BLOTCHY = gaussian_filter(np.random.default_rng(0).normal(100, 3 * SIGMA, (80, 100)), 0.8)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One model, trained on the device, and its copy on the CPU."""
    run = ea.restore([HOLED], steps=5, device=DEVICE, out=tmp_path_factory.mktemp("out"))[0].run
    return ea.load(run.path, DEVICE), ea.load(run.path, "cpu")


def assert_agree(result, expected):
    """To a hundredth of the noise: rounding may change which patches are alike."""
    assert max(error(result.mean, expected.mean), error(result.std, expected.std)) < SIGMA / 100


@pytest.mark.parametrize("noisy", [HOLED, BLOTCHY])
def test_it_gives_the_cpus_result_whatever_the_default_device(runs, noisy):
    with torch.device(DEVICE):
        (result,) = ea.restore([noisy], run=runs[0])
        assert np.isfinite(result.draws(1)).all()
    assert_agree(result, ea.restore([noisy], run=runs[1])[0])


@pytest.mark.skipif(not pretend, reason="only the pretend device counts")
def test_the_work_is_on_the_device_and_goes_on_when_its_memory_runs_out(runs):
    with pretend.counting() as counts:
        (expected,) = ea.restore([HOLED], run=runs[0])
    assert counts.largest > 100 * HOLED.size  # a few hundred values for each pixel: the groups of the second pass
    assert counts.bytes_to_host < 3 * 4 * HOLED.size
    with pretend.out_of_memory(above=counts.largest // 4) as shortage:
        assert_agree(ea.restore([HOLED], run=runs[0])[0], expected)
    assert shortage.raised
