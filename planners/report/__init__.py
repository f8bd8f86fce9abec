"""A plan for a person to read: in the terminal, or as a page with charts."""

from planners.report.page import write_report

__all__ = ["write_report"]
