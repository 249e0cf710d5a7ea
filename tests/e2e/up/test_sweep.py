"""The benchmark that sweeps every feature, at a tiny size. Its figures are not judged."""

import os
import re
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[2]
CASES = [
    "chat/next-turn:messages",
    "responses-stream/long-call:tokens",
    "messages/long-thought:tokens",
    "completions/prompt-logprobs:tokens",
    "chat-stream/qwen-xml/required:references",
    "admin/state:adapters",
    "command/status:adapters",
    "torch/reply:tokens",
]


def test_a_case_of_each_kind_runs_and_is_measured():
    path = [TESTS, TESTS.with_name("benchmarks"), *filter(None, [os.getenv("PYTHONPATH")])]
    result = subprocess.run(
        [sys.executable, "-m", "sweep", "--scale=0.003", "--seconds=0", "--only", "|".join(CASES)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))},
        capture_output=True,
        text=True,
    )
    output = result.stdout + result.stderr
    assert re.search(rf"Of {len(CASES)} cases, .* and 0 failed", output), output
    assert "Traceback" not in output, output
    for name in CASES:
        times = re.search(rf"(?m)^{name}[ *]+1 +(\S+) +(\S+)", output).groups()
        assert all(float(each) > 0 for each in times), output
