"""fxlathe's Python asks for nothing that Windows lacks."""

import subprocess
import sys
from pathlib import Path


def test_all_modules_import_and_a_checkpoint_makes_the_round_trip(tmp_path):
    script = Path(__file__).parent / "support/without_posix.py"
    command = [sys.executable, "-P", "-X", "warn_default_encoding", script]
    subprocess.run(command, cwd=tmp_path, check=True)
