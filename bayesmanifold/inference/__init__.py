"""Inference methods: each takes a problem, and names no particular model."""
