import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def test_data_directory():
    """The directory of real data sets: mnist/, faces/, gunpoint/, onnx/ and cifar10-subset.npz."""
    if "FASTCONV_TEST_DATA" not in os.environ:
        pytest.skip("FASTCONV_TEST_DATA is not set to a directory of real data sets")
    return Path(os.environ["FASTCONV_TEST_DATA"]).resolve()
