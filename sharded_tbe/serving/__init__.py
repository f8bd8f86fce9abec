"""Quantized exports of trained tables, lookups in them, and live updates."""

from sharded_tbe.serving.export import export_delta, export_tables

__all__ = ["export_delta", "export_tables"]
