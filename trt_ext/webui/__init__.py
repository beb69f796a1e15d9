"""The extension inside a WebUI: its settings, its background builds, its tab and its routes."""
