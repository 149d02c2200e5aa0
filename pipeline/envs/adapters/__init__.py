"""Adapters implement the batched contract for environments of other libraries."""
