"""Quantized exports of trained tables, lookups in them, and live updates."""

from sharded_tbe.serving.export import export_delta, export_tables
from sharded_tbe.serving.lookup import Lookup
from sharded_tbe.serving.reports import LookupStats

__all__ = ["Lookup", "LookupStats", "export_delta", "export_tables"]
