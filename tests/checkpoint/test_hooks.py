"""What modules add to saving and loading takes part, beside tables and around them."""

import json

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from sharded_tbe import Table, TableBatchedEmbedding, checkpoint
from tests.checkpoint.test_checkpoint import assert_equal


def tables(seed):
    return TableBatchedEmbedding([Table("t", 9, 4, "cached")], device="cpu", seed=seed)


class Vocabulary(nn.Module):
    """Has extra state that is no tensor, and a buffer that grows."""

    def __init__(self, words, seed=None):
        super().__init__()
        self.words = words
        self.register_buffer("counts", torch.arange(len(words)))
        if seed is not None:
            self.tables = tables(seed)

    def get_extra_state(self):
        return self.words

    def set_extra_state(self, words):
        self.words = words

    def _load_from_state_dict(self, state, prefix, *arguments):
        self.counts = torch.empty_like(state[prefix + "counts"])
        super()._load_from_state_dict(state, prefix, *arguments)


@pytest.mark.parametrize("holds_tables", [False, True])
def test_extra_state_and_a_buffer_of_another_size(tmp_path, holds_tables):
    def model(words, seed):
        if holds_tables:
            return Vocabulary(words, seed)
        return nn.ModuleDict({"words": Vocabulary(words), "tables": tables(seed)})

    first, second = model({7: ("a", "b"), 8: ()}, 0), model({}, 1)
    checkpoint.save(tmp_path / "x", first)
    checkpoint.load(tmp_path / "x", second)
    vocabulary = second if holds_tables else second["words"]
    assert vocabulary.words == {7: ("a", "b"), 8: ()} and vocabulary.counts.tolist() == [0, 1]
    assert vocabulary.words in checkpoint.Reader(tmp_path / "x").dense().values()


def test_extra_state_that_would_need_a_pickle_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"model\._extra_state, a list"):
        checkpoint.save(tmp_path / "x", Vocabulary([tmp_path]))
    assert not list(tmp_path.iterdir())


def test_a_hook_migrates_an_old_key_and_a_post_hook_sees_the_loaded_tables(tmp_path):
    old = nn.ModuleDict({"tables": tables(0), "head": nn.Linear(4, 1)})
    new = nn.ModuleDict({"tables": tables(1), "top": nn.Linear(4, 1)})
    checkpoint.save(tmp_path / "x", old)
    with pytest.raises(ValueError, match=r"has no model\.top\.weight"):
        checkpoint.load(tmp_path / "x", new)

    def rename(module, state, *_):
        for key in [key for key in state if key.startswith("head")]:
            state[key.replace("head", "top")] = state.pop(key)

    seen = []
    new.register_load_state_dict_pre_hook(rename)
    new["tables"].register_load_state_dict_post_hook(
        lambda m, _: seen.append(m.read_rows("t", [3]))
    )
    checkpoint.load(tmp_path / "x", new)
    assert_equal(new["top"].state_dict(), old["head"].state_dict())
    assert_equal(seen, [old["tables"].read_rows("t", [3])])


def test_a_state_dict_of_copies_loads_into_the_module(tmp_path):
    def model(seed):
        torch.manual_seed(seed)
        layer = nn.Linear(4, 1)
        layer.register_state_dict_post_hook(
            lambda _, state, *__: state.update(
                {key: value.double() for key, value in state.items()}
            )
        )
        return nn.Sequential(tables(seed), layer)

    first, second = model(0), model(1)
    checkpoint.save(tmp_path / "x", first)
    checkpoint.load(tmp_path / "x", second)
    assert_equal(second[1].weight, first[1].weight)


def test_a_module_that_refuses_its_state_leaves_the_model_as_it_was(tmp_path):
    def model(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(2, 2), tables(seed), nn.Linear(2, 2))

    def refuse(module, _):
        assert torch.equal(module.weight, model(1)[2].weight), "not these weights"

    checkpoint.save(tmp_path / "x", model(0))
    second = model(1)
    second[2].register_load_state_dict_post_hook(refuse)
    with pytest.raises(ValueError, match="does not fit the model: 2: not these weights"):
        checkpoint.load(tmp_path / "x", second)
    assert_equal(second.state_dict(), model(1).state_dict())


def test_a_module_is_told_the_version_that_saved_it(tmp_path):
    class Versioned(nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, *arguments):
            self.loaded_from = metadata["version"]
            super()._load_from_state_dict(state, prefix, metadata, *arguments)

    model = nn.Sequential(tables(0), nn.Sequential(Versioned(1, 1)))
    model[1][0]._version = 2
    checkpoint.save(tmp_path / "x", model)
    model[1][0]._version = 3
    checkpoint.load(tmp_path / "x", model)
    assert model[1][0].loaded_from == 2


def test_the_layers_of_a_subclass_are_saved(tmp_path):
    class Scaled(TableBatchedEmbedding):
        def __init__(self, seed):
            super().__init__([Table("t", 9, 4)], device="cpu", seed=seed)
            self.scale = nn.Parameter(torch.tensor(float(seed)))
            self.norm = nn.LayerNorm(4)
            nn.init.constant_(self.norm.bias, seed)

    first, second = Scaled(1), Scaled(2)
    checkpoint.save(tmp_path / "x", first)
    checkpoint.load(tmp_path / "x", second)
    assert second.scale == 1 and second.norm.bias.tolist() == [1] * 4


def test_what_a_load_leaves_out_is_reported(tmp_path):
    checkpoint.save(tmp_path / "x", nn.Sequential(tables(0), nn.Linear(2, 2)))
    with pytest.warns(UserWarning, match=r"2 tensors .* such as model\.1\.weight"):
        checkpoint.load(tmp_path / "x", tables(1))


def test_a_parent_that_overrides_state_dict_is_reported(tmp_path):
    class Counting(nn.Sequential):
        def state_dict(self, **arguments):
            return super().state_dict(**arguments) | {"count": 7}

    with pytest.warns(UserWarning, match=r"Counting\.state_dict.*get_extra_state"):
        checkpoint.save(tmp_path / "x", Counting(tables(0)))


def test_the_first_releases_keys_had_not_passed_through_a_parents_hooks(tmp_path):
    def model(seed):
        torch.manual_seed(seed)
        inner = nn.Sequential(tables(seed), nn.Linear(2, 2))
        return inner, nn.ModuleDict({"_checkpoint_wrapped_module": inner})

    (first, as_saved), (second, _) = model(0), model(1)
    checkpoint.save(tmp_path / "x", as_saved)
    header = {"version": 1, "extra": None, "optimizer": False, "numbers": {}}
    (tmp_path / "x/checkpoint.json").write_text(json.dumps(header))
    second[0].gain = nn.Parameter(torch.ones(1))
    with pytest.warns(UserWarning, match=r"predates the saving of 0\.gain"):
        checkpoint.load(tmp_path / "x", checkpoint_wrapper(second))
    del second[0].gain
    assert_equal(second.state_dict(), first.state_dict())


def test_several_optimizers_go_in_a_list(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        return model, [torch.optim.Adam(layer.parameters()) for layer in model]

    (model, adams), (other, restored) = build(), build()
    model(torch.ones(1)).backward()
    for adam in adams:
        adam.step()
    checkpoint.save(tmp_path / "x", model, adams)
    checkpoint.load(tmp_path / "x", other, restored)
    assert_equal(*([each.state_dict()["state"] for each in pair] for pair in (adams, restored)))
