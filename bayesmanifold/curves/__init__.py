"""Principal curves and surfaces (Hastie and Stuetzle 1989)."""
