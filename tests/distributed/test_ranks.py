"""The cases, launched by torchrun: on gloo everywhere, and on NCCL where there is a GPU."""

import pytest

pytest.importorskip("torchrec")

from tests.distributed.cases import CASES
from tests.distributed.launch import run_cases

NCCL_LAUNCHES = {1: 1, 2: 4, 4: 2}  # for each number of ranks; they can run side by side


def names(backend, ranks):
    return [n for n, case in CASES.items() if backend in case.backends and ranks in case.ranks]


def assert_all_passed(results):
    failures = {name: errors for name, errors in results.items() if errors}
    print("passed:", *(name for name in results if name not in failures))
    report = "\n\n".join(f"{name}\n{errors}" for name, errors in failures.items())
    assert not failures, f"{len(failures)} of {len(results)} cases failed:\n\n{report}"


@pytest.fixture(scope="module")
def gloo_results(request, tmp_path_factory):
    """One launch for each number of ranks, of the cases that were selected."""
    selected = [
        item.callspec.params
        for item in request.session.items
        if getattr(item, "function", None) is test_gloo
    ]
    results = {}

    def launch(ranks):
        if ranks not in results:
            chosen = [params["name"] for params in selected if params["ranks"] == ranks]
            results[ranks] = run_cases("gloo", ranks, chosen, tmp_path_factory.mktemp("gloo"))
        return results[ranks]

    return launch


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "name"),
    [
        pytest.param(ranks, name, marks=pytest.mark.xdist_group(f"gloo on {ranks}"))
        for ranks in (1, 2, 4)
        for name in names("gloo", ranks)
    ],
)
def test_gloo(gloo_results, ranks, name):
    if errors := gloo_results(ranks)[name]:
        pytest.fail(errors, pytrace=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "part"), [(ranks, part) for ranks, n in NCCL_LAUNCHES.items() for part in range(n)]
)
def test_nccl(ranks, part, tmp_path):
    chosen = names("nccl", ranks)[part :: NCCL_LAUNCHES[ranks]]
    assert_all_passed(run_cases("nccl", ranks, chosen, tmp_path))


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_saved_on_two_ranks_and_resumed_on_one_and_on_four(backend, tmp_path):
    results = {}
    for action, ranks in ("save", 2), ("resume", 1), ("resume", 4):
        launch = run_cases(backend, ranks, [f"{action}-adagrad", f"{action}-adam"], tmp_path)
        results |= {f"{name} on {ranks}": errors for name, errors in launch.items()}
    assert_all_passed(results)
