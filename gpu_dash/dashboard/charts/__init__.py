"""Builds the data of each chart. static/charts/ draws it with Plotly, and describes the two formats."""

from typing import Any

Chart = dict[str, Any]
