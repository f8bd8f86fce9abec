"""Delimited text: Criteo's TSV, and CSV with a header."""
