"""What the WebUI loads."""

from trt_ext.webui.boot import register

register()
