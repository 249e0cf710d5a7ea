"""`lorakeet connector`: copies the KV connector out, and says how to start vLLM with it."""

import shlex
from pathlib import Path

from lorakeet_node_agent.engines.vllm.arguments import connector_argument
from lorakeet_node_agent.engines.vllm.connector_folder import install_connector


def run_connector(folder: Path) -> None:
    folder = folder.absolute()
    sockets = install_connector(folder)
    print("Start vLLM as this user, with this variable:")
    print(f"  PYTHONPATH={shlex.quote(str(folder))}${{PYTHONPATH:+:$PYTHONPATH}}")
    print("and this flag:")
    print(f"  {shlex.quote(connector_argument(sockets))}")
