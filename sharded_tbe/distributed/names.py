"""Names for tables that TorchRec cannot hold under their own.

It keeps a table as a submodule, and later parses the keys of state dicts. So it cannot take a name
with a dot, or one such as `items` or `type` that a `ModuleDict` already has.
"""

import re

from torch import nn

_ESCAPED = re.compile(r"escaped-(?P<hex>([0-9a-f]{2})+)")


def torchrec_name(name: str) -> str:
    """`name`, or a stand-in that logs and checkpoints turn back into it."""
    is_plain = name.isascii() and name.isidentifier() and not hasattr(nn.ModuleDict(), name)
    return name if is_plain else f"escaped-{name.encode().hex()}"


def original_name(name: str) -> str:
    match = _ESCAPED.fullmatch(name)
    return bytes.fromhex(match["hex"]).decode() if match else name
