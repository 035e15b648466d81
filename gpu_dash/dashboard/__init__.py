"""The Stats tab and the routes. What they stand on is imported only when one is built."""

from .routes import routes
from .tab import stats_tab

__all__ = ["routes", "stats_tab"]
