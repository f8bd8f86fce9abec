"""Merges a request's tensors, by feature name, into one batch."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sharded_tbe._util.checks import check_names
from sharded_tbe.embedding.inputs import ID_TYPES, check_vector
from sharded_tbe.errors import InvalidValueError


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
