"""Draws the panels of the Stats tab as HTML and Plotly figures."""
