"""Parley trains teams of agents that learn what to communicate, and when to send it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.deploy.live_team import load_team

__all__ = ["load_team"]


def __getattr__(name: str) -> Any:
    """Import `load_team` lazily, so that the command line starts without importing torch."""
    if name == "load_team":
        from pipeline.deploy.live_team import load_team

        return load_team
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
