import pytest

from ranks import Ranks, on_device

SETTINGS = [
    pytest.param(
        (size, backend, device),
        id=f"{size}-{backend}-{device}",
        marks=[pytest.mark.xdist_group(f"{size}{device}"), *[pytest.mark.gpu] * (device == "cuda")],
    )
    for size, backend, device in [
        (2, "gloo", "cpu"),
        (4, "gloo", "cpu"),
        (1, "nccl", "cuda"),
        (2, "gloo", "cuda"),
    ]
]


@pytest.fixture(scope="module", params=SETTINGS)
def run(request, tmp_path_factory):
    size, backend, device = request.param
    ranks = Ranks(size, backend, tmp_path_factory.mktemp("ranks") / "store")

    def run(*call, sizes=(1, 2, 4)):
        if size not in sizes:
            pytest.skip(f"needs one of {sizes} ranks")
        ranks.run(on_device, device, *call)

    yield run
    ranks.close()
