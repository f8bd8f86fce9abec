"""An export's tables, spread over the devices of one process or over the ranks of torchrun.

Each device has a `Holder`, which keeps its shards and carries out commands. The process that
listens sends those commands in the same way whether a holder is its own or another rank's.
"""
