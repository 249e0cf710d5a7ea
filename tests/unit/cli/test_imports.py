import subprocess
import sys


def test_help_waits_for_no_slow_library():
    script = "import sys, lorakeet_cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"aiohttp", "huggingface_hub", "jinja2", "pydantic", "torch", "yaml"} & set(loaded)
