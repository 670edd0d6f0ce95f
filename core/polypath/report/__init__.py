"""Results as people read them: tables for a terminal, and self-contained HTML pages."""

from polypath.report.chart import Chart, Series
from polypath.report.page import Page, check_report
from polypath.report.table import Table, number, percent

__all__ = ["Chart", "Page", "Series", "Table", "check_report", "number", "percent"]
