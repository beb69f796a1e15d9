"""Runs a diffusion transformer: the host's own forward walks it, and we compute each block that is untouched."""
