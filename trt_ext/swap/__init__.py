"""Sends each UNet call to the fastest engine that passed its check, or to PyTorch with a reason. Knows no host."""
