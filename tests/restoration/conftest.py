import numpy as np
import pytest
from restoration.pictures import NOISY

import pyro_eavae as ea


@pytest.fixture(scope="session")
def first(tmp_path_factory):
    """A restoration whose run the other tests use, in place of training."""
    (result,) = ea.restore([NOISY], out=tmp_path_factory.mktemp("restored"), steps=200)
    return result


@pytest.fixture
def again(first):
    return lambda picture, **options: ea.restore([picture], run=first.run, **options)[0]


@pytest.fixture
def rng():
    return np.random.default_rng(0)
