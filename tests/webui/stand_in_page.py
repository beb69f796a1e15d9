"""Serves the stand-in as a Gradio page, with our files injected as the hosts inject them. Prints its port."""

import argparse
import json
import os
import socket
import sys
from pathlib import Path

import torch
from stand_in import StandIn

ROOT = Path(__file__).parents[2]


def main():
    parser = argparse.ArgumentParser()
    for name in ("gradio", "models", "cache"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--api-auth", action="store_true")
    parser.add_argument("--gradio-auth", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    _use_gradio(args.gradio)

    import gradio as gr

    from trt_ext.webui import routes, tab
    from trt_ext.webui.service import Service

    logins = [("me", "secret")] if args.api_auth or args.gradio_auth else []
    host = StandIn(args.models, args.cache, logins)
    own_files = host.files
    ((blocks, label, name),) = tab.tabs()
    with gr.Blocks(analytics_enabled=False) as demo, gr.Tabs(elem_id="tabs"):
        with gr.TabItem("txt2img", elem_id="tab_txt2img"), gr.Column(), gr.Row(elem_id="txt2img_generate_box"):
            gr.Button("Generate")
        with gr.TabItem(label, elem_id=f"tab_{name}"):
            blocks.render()
    _inject(gr.routes.templates)
    port = _free_port()
    auth = logins if args.gradio_auth else None
    app = demo.launch(server_name="127.0.0.1", server_port=port, auth=auth, prevent_thread_lock=True, quiet=True)[0]
    routes.mount(app, Service(host.extension))

    @app.post("/stand-in")
    def control(order: dict):
        vars(host).update(order.get("host", {}))
        host.options.update(order.get("options", {}))
        if "files" in order:  # The stand-in's own checkpoints stay.
            host.files = own_files | {name: Path(path) for name, path in order["files"].items()}
        with host.lock:
            return host.generate(order["job"], {})[1] if "job" in order else {}

    print(json.dumps({"port": port, "gradio": gr.__version__}), flush=True)
    sys.stdin.read()  # until the test ends, however it ends
    os._exit(0)


def _use_gradio(folder):
    """diffusers and this Gradio need different releases of huggingface_hub, so diffusers is imported first."""
    from diffusers import UNet2DConditionModel  # noqa: F401

    theirs = {"huggingface_hub", "httpx", "httpcore", "h11", "anyio", "pydantic", "pydantic_core", "annotated_types"}
    for name in [name for name in sys.modules if name.partition(".")[0] in theirs]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))


def _inject(templates):
    original = templates.TemplateResponse
    scripts = [file.read_text("utf-8") for file in sorted((ROOT / "javascript").glob("*.js"))]
    head = "".join(f"<script>{script}</script>" for script in scripts)
    style = f"<style>{(ROOT / 'style.css').read_text('utf-8')}</style>"

    def respond(*args, **kwargs):
        response = original(*args, **kwargs)
        page = response.body.decode().replace("</head>", f"{head}</head>").replace("</body>", f"{style}</body>")
        response.body = page.encode()
        response.init_headers()
        return response

    templates.TemplateResponse = respond


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


if __name__ == "__main__":
    main()
