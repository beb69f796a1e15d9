"""One adapter for each program that calls a UNet."""
