"""What `gpu-dash doctor` looks at. Each check gives Findings."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["problem", "warning", "note"]
    """Only a problem makes the command fail."""
    text: str
    cure: str
