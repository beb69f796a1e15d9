"""Diffusion transformers. The host's layers make their products, and an engine has the pieces that lie between."""
