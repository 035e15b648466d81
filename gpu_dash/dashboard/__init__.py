"""The Stats tab. Gradio is imported only when one is built."""

from .tab import stats_tab

__all__ = ["stats_tab"]
