"""Moving over from NVIDIA's Stable-Diffusion-WebUI-TensorRT."""
