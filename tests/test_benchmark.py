import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.slow
def test_both_sides_take_their_steps_and_detkit_needs_fewer_operations(shapes):
    options = ["--config", "quickstart", "--data", shapes, "--only", "step", "--steps", "1", "--warmup", "0"]
    result = subprocess.run(
        [sys.executable, "-m", "scripts.benchmark", *options], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    operations = dict(re.findall(r"^(\w+) .* for (\d+) GFLOP$", result.stdout, re.MULTILINE))
    assert 0 < int(operations["detkit"]) < int(operations["torchvision"])
