"""`lorakeet agent`."""

import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path

from lorakeet_cli.host import listen, require_engine, state_folder, usable_cores
from lorakeet_cli.models import find_model
from lorakeet_cli.services import environment
from lorakeet_core.config.settings import PoolSettings, Settings
from lorakeet_core.errors import SetupError
from lorakeet_core.runtime.gc import importing
from lorakeet_core.telemetry.logs import LoggedStream
from lorakeet_core.telemetry.tracing import is_tracing
from lorakeet_node_agent.launch import Launch

log = logging.getLogger(__name__)


def run_agent(
    settings: Settings,
    pool: str,
    name: str,
    state_dir: Path,
    host: str,
    port: int,
    threads: int,
    drain_seconds: float,
    kv_folder: str,
    vllm_url: str,
    require_gpu: bool = False,
) -> None:
    environment.prepare_process()
    require_engine()
    token = environment.required(environment.TOKEN)
    own = settings.pool(pool)
    if vllm_url and (own.engine != "vllm" or own.vllm.url):
        raise SetupError("--vllm-url is for a pool that has engine: vllm and no vllm.url")
    if require_gpu:
        _require_gpu(own)
    listen(port, "--port", host).close()  # Better to learn that it is busy before the model loads.
    is_tracing()  # Likewise, that spans cannot be sent.
    with (
        state_folder(state_dir) as state,
        redirect_stdout(LoggedStream(sys.stdout, log, logging.INFO)),
    ):
        log.info("loading %s", own.model)
        launch = Launch(
            name,
            own.model_dump(by_alias=True),
            str(find_model(own.model, own.engine)),
            str(state),
            token,
            min(threads or usable_cores(), usable_cores()),
            host=host,
            port=port,
            drain_seconds=drain_seconds,
            kv_folder=kv_folder,
            pool=pool,
            vllm_url=vllm_url.rstrip("/"),
        )
        with importing():
            from lorakeet_node_agent.main import serve

        serve(launch, lambda url: log.info("listening at %s", url))


def _require_gpu(pool: PoolSettings) -> None:
    """Before the model is fetched, which may take many minutes."""
    if pool.engine == "vllm":
        raise SetupError("--require-gpu is for engine: torch, since vLLM finds its own GPUs")
    with importing():
        from lorakeet_node_agent.engines.native.device import require_gpu

    require_gpu()
