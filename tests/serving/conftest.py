import pytest

GPU_PLACEMENTS = [
    pytest.param({"device": "cuda", "placement": name}, marks=pytest.mark.gpu, id=name)
    for name in ("hbm", "uvm", "cached")
]


@pytest.fixture(params=[pytest.param({"device": "cpu"}, id="cpu"), *GPU_PLACEMENTS])
def where(request):
    """A lookup's device and placement."""
    pytest.importorskip("fbgemm_gpu")
    return request.param
