"""What the stage commands share."""

import sys
from collections.abc import Iterable
from typing import Any

import click
from tqdm import tqdm

# DVC sets DVC_STAGE to `stage@round`, so a round's name never passes through a shell.
round_argument = click.argument("name", metavar="ROUND", envvar="DVC_STAGE", type=lambda text: text.split("@")[-1])


def create_progress_bar(title: str, unit: str, items: Iterable[Any] | None = None, total: int | None = None) -> tqdm:
    """On a terminal, a bar. In a log, a line every 30 seconds and one at the end."""
    intervals = {} if sys.stderr.isatty() else {"mininterval": 30, "maxinterval": 30}
    return tqdm(items, desc=title, unit=unit, total=total, dynamic_ncols=True, **intervals)
