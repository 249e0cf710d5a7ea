"""Runs llama.cpp's own converters: INSTALLED MODEL OUTPUT ADAPTER...

All in one process, since each would spend most of its time importing torch.
"""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    installed, model, output, *adapters = map(Path, sys.argv[1:])
    sys.path[0:1] = [str(installed / "source"), str(installed / "python")]

    def convert(script: str, name: str, *arguments: object) -> None:
        written = ["--outtype", "f16", "--outfile", output / f"{name}.gguf"]
        sys.argv = list(map(str, [installed / "source" / script, *arguments, *written]))
        runpy.run_path(sys.argv[0], run_name="__main__")

    convert("convert_hf_to_gguf.py", "model", model)
    for adapter in adapters:
        convert("convert_lora_to_gguf.py", adapter.name, adapter, "--base", model)
