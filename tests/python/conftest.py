import os

import pytest
import torch
from hypothesis import settings

import tokenyard

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") is None:
        return
    if torch.cuda.is_available() and tokenyard.build_info()["cuda_architectures"]:
        return
    if "TOKENYARD_REQUIRE_GPU" in os.environ:
        pytest.fail("TOKENYARD_REQUIRE_GPU is set, but there is no GPU or no CUDA build")
    pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Makes each device the default in turn. Its freed memory holds NaN, to expose gaps."""
    with torch.device(request.param):
        [torch.full((2**n,), torch.nan) for n in range(4, 19) for _ in range(3)]
        yield request.param


@pytest.fixture
def gpu():
    with torch.device("cuda"):
        yield
