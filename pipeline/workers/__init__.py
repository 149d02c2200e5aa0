"""Collectors in worker processes or Ray actors."""
