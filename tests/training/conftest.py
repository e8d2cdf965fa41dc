import pytest

import fastconv as fc


@pytest.fixture(scope="session")
def digits():
    train = fc.load_data().train
    return train.x[::5], train.y[::5]
