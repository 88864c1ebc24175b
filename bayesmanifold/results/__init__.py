"""Run inference on a model, and align, check and calibrate the result."""
