import pytest
from outliers.pictures import as_tensor, fit_images, fit_patches, save_each, textures

import pyro_eavae as ea


@pytest.fixture(scope="session")
def whole_run(tmp_path_factory):
    x = as_tensor(textures(810, 32, seed=0))
    return fit_images(ea.Data(x[:500], x[500:800], x[800:]), out=tmp_path_factory.mktemp("runs") / "whole")


@pytest.fixture(scope="session")
def patch_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return fit_patches(save_each(textures(1000, 32, seed=0), folder / "pictures"), out=folder / "patches")
