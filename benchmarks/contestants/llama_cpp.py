"""llama.cpp's server, built for this CPU, with the model and the adapters in f16."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from contestants.processes import ProcessTree, serve
from contestants.streaming import stream_all
from lorakeet_cli.host import usable_cores
from workload import LONG_PROMPT, REQUESTS, TOKENS_IN, TOKENS_OUT, Reply, Request

_ALONE = f"-np 1 -c {2 * LONG_PROMPT}"
# No one set of flags is the fastest at everything, so each race has a server of its own.
FLAGS = {
    "mixed": f"-np {REQUESTS} -c {(REQUESTS + 1) * (TOKENS_IN + TOKENS_OUT)} -fa on -kvu",
    "first-token": f"{_ALONE} -fa on -ctk f32 -ctv f32",
    "decode": f"{_ALONE} -fa off",
}


class LlamaCpp:
    name = "llama.cpp"
    has_cache = True

    def __init__(self, servers: dict[str, tuple[str, ProcessTree]], adapters: list[str]) -> None:
        self._servers = servers
        self._adapters = adapters
        self._url = ""

    @contextmanager
    def turn(self, race: str) -> Iterator[None]:
        self._url, tree = self._servers[race]
        with tree.running():
            yield

    def generate(self, requests: list[Request]) -> list[Reply]:
        def address(request: Request) -> dict:
            scales = (float(name == request.adapter) for name in self._adapters)
            return {"lora": [{"id": index, "scale": scale} for index, scale in enumerate(scales)]}

        return stream_all(self._url, requests, list(map(address, requests)))


@contextmanager
def start(installed: Path, model: Path, adapters: dict[str, Path]) -> Iterator[LlamaCpp]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        converter = [sys.executable, Path(__file__).with_name("gguf_files.py"), installed]
        converted = subprocess.run(
            [*converter, model, folder, *adapters.values()], capture_output=True, text=True
        )
        if converted.returncode:
            raise RuntimeError(f"llama.cpp's converter failed:\n{converted.stderr[-3000:]}")
        command = [
            *(installed / "build/bin/llama-server", "--model", f"{folder}/model.gguf"),
            *("--lora", ",".join(f"{folder}/{path.name}.gguf" for path in adapters.values())),
            *("--lora-init-without-apply", "-t", usable_cores(), "-tb", usable_cores()),
            # Copying each finished prompt's KV aside takes time, and no race has a use for it.
            *("--cache-ram", 0),
        ]
        servers = {
            race: stack.enter_context(serve([*command, *flags.split()], {}))
            for race, flags in FLAGS.items()
        }
        yield LlamaCpp(servers, list(adapters))
