"""A request's ids: merged into one batch, checked, and sent through the remapping."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sharded_tbe._util.checks import check_names
from sharded_tbe.embedding.inputs import ID_TYPES, check_vector
from sharded_tbe.errors import InvalidValueError

FBGEMM_IGNORE = 2  # The BoundsCheckMode that repairs in silence.


def merge(
    features: Sequence[str],
    ids: Mapping[str, Tensor],
    lengths: Mapping[str, Tensor],
    offsets: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
    include_last_offset: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """See `Lookup.merge`."""
    check_names("the lookup", features, ids, "the request's feature")
    for what, given in (("lengths", lengths), ("offsets", offsets), ("weights", weights)):
        check_names(what, given, ids, "feature")
    bags = []
    for name in features:
        check_vector(f"feature {name!r}: ids", ids[name], ID_TYPES)
        if name in lengths and name in offsets:
            raise InvalidValueError(f"feature {name!r}: give lengths or offsets, not both")
        if name in lengths:
            check_vector(f"feature {name!r}: lengths", lengths[name], ID_TYPES)
            bags.append(lengths[name])
        elif name in offsets:
            starts = offsets[name]
            check_vector(f"feature {name!r}: offsets", starts, ID_TYPES)
            end = None if include_last_offset else starts.new_full([1], len(ids[name]))
            bags.append(starts.diff(append=end))
        else:
            bags.append(torch.ones_like(ids[name]))
        if name in weights and weights[name].shape != ids[name].shape:
            raise InvalidValueError(
                f"feature {name!r} has {len(ids[name])} ids, but its weights have shape "
                f"{list(weights[name].shape)}"
            )
        if len(bags[-1]) != len(bags[0]):
            raise InvalidValueError(
                f"feature {name!r} has {len(bags[-1])} bags, but {features[0]!r} has {len(bags[0])}"
            )
    sizes = torch.stack(bags)
    # One feature's wrong total would hand its ids to the next, so this check is worth a wait.
    totals, negatives = torch.stack([sizes.sum(1), (sizes < 0).sum(1)]).tolist()
    for name, total, negative in zip(features, totals, negatives, strict=True):
        if negative:
            raise InvalidValueError(f"feature {name!r} has a bag of negative length")
        if total != len(ids[name]) or (name in offsets and offsets[name][:1].any()):
            rule = "; offsets start at 0, and with include_last_offset end at the number of ids"
            raise InvalidValueError(
                f"feature {name!r} has {len(ids[name])} ids, but its bags hold {total}"
                + (rule if name in offsets else "")
            )
    merged_weights = None
    if weights:
        parts = [weights.get(name, torch.ones_like(ids[name])).float() for name in features]
        merged_weights = torch.cat(parts)
    merged_offsets = torch.nn.functional.pad(sizes.flatten().cumsum(0), (1, 0))
    return torch.cat([ids[name] for name in features]), merged_offsets, merged_weights


def repair(rows: Tensor, indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Copies in which bad ids are 0 and offsets are in order. `rows` has each feature's limit."""
    indices = indices.clone(memory_format=torch.contiguous_format)
    # On a GPU, FBGEMM's own repair can leave a bag of negative length, and ids outside every bag.
    ends = offsets.clamp(0, len(indices)).diff().clamp_(min=0).cumsum(0).clamp_(max=len(indices))
    offsets = indices.new_full(offsets.shape, len(indices))
    offsets[:1].zero_()
    offsets[1:-1].copy_(ends[:-1])
    torch.ops.fbgemm.bounds_check_indices(rows, indices, offsets, FBGEMM_IGNORE, rows.new_zeros(1))
    return indices, offsets


class Remapping:
    """The stored row of every id of every table, in one array; -1 where it was pruned.

    Each table's range follows an entry of -1, so that the id -1 needs no case of its own.
    """

    def __init__(self, rows: list[int], feature_table_map: list[int], device: torch.device) -> None:
        self.entries = torch.full([sum(rows) + len(rows)], -1, dtype=torch.int32, device=device)
        self.tables = [part[1:] for part in self.entries.split([count + 1 for count in rows])]
        starts = [self.tables[table].storage_offset() for table in feature_table_map]
        self._starts = torch.tensor(starts, device=device)

    def __call__(self, indices: Tensor, bounds: Tensor) -> Tensor:
        """Remap checked `indices`, of which feature f has those from `bounds[f]` on."""
        positions = torch.arange(len(indices), dtype=bounds.dtype, device=indices.device)
        features = torch.bucketize(positions, bounds[1:-1].contiguous(), right=True)
        return self.entries.index_select(0, self._starts.index_select(0, features) + indices)
