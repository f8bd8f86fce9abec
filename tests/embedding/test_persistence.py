"""State dicts, moves and pickles work as they do for any `nn.Module`."""

import copy
import io

import pytest
import torch
from torch import nn

from sharded_tbe import Table, TableBatchedEmbedding
from tests.support import ADAM, assert_same, make_module, random_batch, snapshot, train


def trained(device, optimizer=ADAM):
    tbe = make_module(device, "mixed", optimizer, seed=5)
    train(tbe, [random_batch(seed, device) for seed in range(2)])
    return tbe


def through_a_pickle(value, **arguments):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False, **arguments)


@pytest.mark.parametrize("optimizer", [ADAM, None], ids=["fused", "parameters"])
def test_a_module_on_meta_loads_with_assign(device, optimizer):
    source, batch = trained(device, optimizer), random_batch(7, device)
    model = nn.Sequential(make_module("meta", "mixed", optimizer))
    state = nn.Sequential(source).state_dict()
    with pytest.raises(RuntimeError, match="assign=True"):
        model.load_state_dict(state)
    model.load_state_dict(state, assign=True)
    assert model[0].device == source.device
    assert_same(
        (batch.train(model[0]), snapshot(model[0])), (batch.train(source), snapshot(source))
    )


def test_what_a_partial_load_on_meta_lacks_is_initialized():
    tbe, ones = make_module("meta", "mixed"), torch.ones(7, 12)
    tbe.load_state_dict({"t2.weight": ones}, strict=False, assign=True)
    assert_same(snapshot(tbe), snapshot(make_module("cpu")) | {"t2.weight": ones})


@pytest.mark.parametrize("placement", ["mixed", "cached"])
def test_unpickling_follows_map_location(device, placement):
    tbe = make_module(device, placement)
    assert through_a_pickle(tbe).device == tbe.device
    assert through_a_pickle(tbe, map_location="meta").device.type == "meta"
    on_cpu = through_a_pickle(tbe, map_location="cpu")
    back = through_a_pickle(on_cpu, map_location=device)
    assert (on_cpu.device.type, back.device) == ("cpu", tbe.device)
    assert_same(snapshot(back), snapshot(tbe))


class Extended(TableBatchedEmbedding):
    def __init__(self, value, device="cpu"):
        super().__init__([Table("t", 9, 4, "cached")], device=device, seed=value)
        self.gain = nn.Parameter(torch.tensor(float(value)))
        self.norm = nn.LayerNorm(4)
        self.note = value

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def test_what_a_subclass_adds_is_saved_copied_and_moved():
    first, second = Extended(1), Extended(2)
    second.load_state_dict(first.state_dict())
    for other in second, copy.deepcopy(first), through_a_pickle(first):
        assert (other.note, other.gain, other.norm.normalized_shape) == (1, 1, (4,))
        assert_same(other.state_dict()["t.weight"], first.state_dict()["t.weight"])
    assert first.double().norm.weight.dtype == first.gain.dtype == torch.float64
    assert first.state_dict()["t.weight"].dtype == torch.float32


def test_load_hooks_run_and_a_copy_keeps_its_hooks():
    tbe, saved = make_module("cpu", "mixed"), snapshot(trained("cpu", make_module("cpu").optimizer))
    old = {key.replace("t0", "old"): value for key, value in saved.items()}

    def rename(module, state, *_):
        for key in [key for key in state if "old" in key]:
            state[key.replace("old", "t0")] = state.pop(key)

    tbe.register_load_state_dict_pre_hook(rename)
    tbe.register_forward_hook(lambda module, inputs, output: output * 0)
    tbe = copy.deepcopy(tbe)
    tbe.load_state_dict(old)
    assert_same(snapshot(tbe), saved)
    assert not random_batch(0).forward(tbe).any()


def test_parameters_have_the_names_of_the_state_dict_and_outlast_moves(device):
    tbe = make_module("cpu", "mixed", None)
    sgd, parameters = torch.optim.SGD(tbe.parameters(), 1.0), dict(tbe.named_parameters())
    assert list(parameters) == [key for key in tbe.state_dict() if key != "step"]
    assert tbe.weight_1 is parameters["t1.weight"] is tbe.state_dict(keep_vars=True)["t1.weight"]
    tbe.weight_0.requires_grad_(False)
    tbe, sgd = through_a_pickle((tbe.to(device), sgd))
    before = snapshot(tbe)
    random_batch(0, device).train(tbe)
    sgd.step()
    changed = [key for key, value in snapshot(tbe).items() if not value.equal(before[key])]
    assert changed == ["t1.weight", "t2.weight"]


@pytest.mark.parametrize("how", ["data", "functional"])
def test_a_replaced_parameter_is_refused(how):
    tbe, batch = make_module("cpu", "hbm", None), random_batch(0)
    replacement = {"t1.weight": torch.zeros(150, 12)}
    if how == "data":
        tbe.weight_1.data = replacement.pop("t1.weight")
    with pytest.raises(RuntimeError, match=r"table 't1'.*in place"):
        torch.func.functional_call(tbe, replacement, (batch.indices, batch.offsets))


@pytest.mark.parametrize("name", ["step", "training", "a.b"])
def test_a_parameters_table_may_have_any_name_and_is_pickled_once(name):
    tbe = TableBatchedEmbedding([Table(name, 5000, 8)], None, device="cpu").eval()
    tbe.load_state_dict(snapshot(tbe))
    file = io.BytesIO()
    torch.save(tbe, file)
    assert file.tell() < 1.2 * tbe.weight_0.nbytes and tbe.training is False
    assert_same(snapshot(through_a_pickle(tbe)), snapshot(tbe))


def test_a_shallow_copy_shares_the_tables():
    tbe = make_module("cpu", "mixed")
    random_batch(0).train(copy.copy(tbe))
    assert tbe.step == 1 and snapshot(tbe)["t0.sum"].any()


def test_sharing_memory_is_reported_and_harms_nothing(device):
    tbe, twin, batch = trained(device), trained(device), random_batch(3, device)
    for view in tbe.state_dict().values():
        view.share_memory_()  # This is what sending it to another process does.
    assert_same((batch.train(tbe), snapshot(tbe)), (batch.train(twin), snapshot(twin)))
    with pytest.warns(UserWarning, match="share_memory"):
        nn.Sequential(make_module("cpu")).share_memory()


def test_a_cache_size_asks_for_a_cache_unless_a_placement_is_given():
    assert Table("t", 9, 4, cache_fraction=0.5).placement == "cached"
    assert Table("t", 9, 4, cache_rows=2).placement == "cached"
    assert Table("t", 9, 4, "hbm", 0.5).placement == Table("t", 9, 4).placement == "hbm"
