"""`lorakeet agent`: checks its flags, fetches the base model, and starts the node agent."""

import logging
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

from lorakeet_cli.host import listen, require_engine, state_folder, usable_cores
from lorakeet_cli.models import find_model
from lorakeet_cli.services import environment
from lorakeet_cli.services.credentials import Mounts
from lorakeet_core.config.settings import PoolSettings, Settings
from lorakeet_core.errors import SetupError
from lorakeet_core.runtime.gc import gc_paused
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
    vllm_hang_file: str,
    require_gpu: bool,
) -> None:
    environment.prepare_process()
    require_engine()
    mounts = Mounts()
    token = mounts.token()
    tls = mounts.cluster_tls()
    pool_settings = settings.pool(pool)
    if vllm_url and (pool_settings.engine != "vllm" or pool_settings.vllm.url):
        raise SetupError("--vllm-url is for a pool that has engine: vllm and no vllm.url")
    if vllm_hang_file and not vllm_url:
        raise SetupError("--vllm-hang-file needs --vllm-url")
    if vllm_hang_file and not os.access(Path(vllm_hang_file).parent, os.W_OK):
        raise SetupError(f"--vllm-hang-file: cannot write to {Path(vllm_hang_file).parent}")
    if require_gpu:
        _require_gpu(pool_settings)
    # A busy port or a wrong OTEL_ variable should fail now, and not after the model has loaded.
    listen(port, "--port", host).close()
    is_tracing()
    with (
        state_folder(state_dir) as state,
        redirect_stdout(LoggedStream(sys.stdout, log, logging.INFO)),
    ):
        log.info("loading %s", pool_settings.model)
        launch = Launch(
            name,
            pool_settings.model_dump(by_alias=True),
            str(find_model(pool_settings.model, pool_settings.engine)),
            str(state),
            token="",
            threads=min(threads or usable_cores(), usable_cores()),
            host=host,
            port=port,
            drain_seconds=drain_seconds,
            kv_folder=kv_folder,
            pool=pool,
            vllm_url=vllm_url.rstrip("/"),
            vllm_hang_file=vllm_hang_file,
        )
        with gc_paused():
            from lorakeet_node_agent.main import serve

        # This comes last, so that a first install fetches the model while it waits.
        mounts.wait()
        serve(launch, lambda url: log.info("listening at %s", url), token, tls)


def _require_gpu(pool: PoolSettings) -> None:
    """Fail for want of a GPU before the model is fetched, which may take many minutes."""
    if pool.engine == "vllm":
        raise SetupError("--require-gpu is for engine: torch, since vLLM finds its own GPUs")
    with gc_paused():
        from lorakeet_node_agent.engines.native.device import require_gpu

    require_gpu()
