"""Observation models: how a function's values become data."""
