"""A run's report: one HTML file, with no scripts and nothing to fetch."""

from jaxplan.sweep.results.report.page import write_report

__all__ = ["write_report"]
