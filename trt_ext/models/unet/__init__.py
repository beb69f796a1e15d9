"""The UNet of Stable Diffusion 1.x, 2.x and SDXL: recognising it, and writing its graph."""
