"""Defaults that show whether an argument was given."""

from typing import TypeVar

T = TypeVar("T")


def unstated(value: T) -> T:
    """A default that equals `value`. With `is`, it can be told from that value as an argument."""
    default: T = type("Unstated", (type(value),), {})(value)
    return default
