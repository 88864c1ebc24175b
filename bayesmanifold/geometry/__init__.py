"""Symmetries and preconditioners of a log density."""
