"""The tab: one empty element that `javascript/` fills from the routes, alike under every Gradio."""

from __future__ import annotations

from typing import Any

import gradio as gr

from .access import PAGE_KEY


def tabs() -> list[tuple[Any, str, str]]:
    with gr.Blocks(analytics_enabled=False) as blocks:
        gr.HTML(f'<div id="trt_ext_page" class="trt-ext" data-key="{PAGE_KEY}"></div>', elem_id="trt_ext_holder")
    return [(blocks, "TensorRT", "trt_ext")]
