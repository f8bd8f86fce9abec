import pytest

from sharded_tbe._util.compat import INTERPRETED

GPU_PLACEMENTS = [
    pytest.param({"device": "cuda", "placement": name}, marks=pytest.mark.gpu, id=name)
    for name in ("hbm", "uvm", "cached")
]


# Under Triton's interpreter, the CPU runs the GPU's kernels and has its placements.
CPU = {"device": "cpu", "placement": "cached"} if INTERPRETED else {"device": "cpu"}


@pytest.fixture(params=[pytest.param(CPU, id="cpu"), *GPU_PLACEMENTS])
def where(request):
    """A lookup's device and placement."""
    return request.param
