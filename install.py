"""Run by the WebUI at each start. Whatever happens here, the WebUI goes on."""

import io
import sys
import traceback
from pathlib import Path

if __name__ == "__main__":
    extension = Path(__file__).absolute().parent
    sys.path.insert(0, str(extension))  # a portable Python does not put a script's folder there
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # what the host decodes, whatever the code page
    try:
        from trt_ext.runtime.startup import install

        install(extension, lambda line: print(f"[TensorRT] {line}", flush=True))
    except Exception:
        print(f"[TensorRT] The installer failed. The TensorRT tab has a diagnosis.\n{traceback.format_exc()}")
