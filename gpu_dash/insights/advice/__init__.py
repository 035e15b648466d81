"""Advises what to change, from the calls so far. A rule gives evidence, a line to paste and an estimate."""

from .evidence import App, Declared
from .items import Advice, Report
from .reports import log_soon, report

__all__ = ["Advice", "App", "Declared", "Report", "log_soon", "report"]
