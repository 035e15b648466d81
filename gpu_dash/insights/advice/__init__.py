"""Advises what to change, from the calls so far.

Each piece of advice has evidence, a line of code to paste and an estimate of its effect.
"""

from .evidence import App, Declared
from .items import Advice, Report
from .reports import log_soon, report

__all__ = ["Advice", "App", "Declared", "Report", "log_soon", "report"]
