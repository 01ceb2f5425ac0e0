"""Choosing settings: sweeps over many networks, and the study of batch sizes."""
