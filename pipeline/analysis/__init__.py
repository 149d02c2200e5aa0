"""Evaluation of trained teams: controls, statistics, charts, the report and comparisons."""
