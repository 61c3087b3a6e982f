"""What the tests of whole programs share."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

SOURCE = Path(os.environ["QUARRY_SOURCE"])
TRACES = SOURCE / "tools/benchmark/traces"
QUARRY = os.environ["QUARRY_COMMAND"]
NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}

SMALL_LOG = """Thread,Time,Action,Pointer,Size,Stream
1,00:00:00.1,allocate,0x1000,4000,0
1,00:00:00.2,allocate,0x2000,1000,0x50
1,00:00:00.3,free,0x1000,4000,0
"""


class ProgramTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def write_log(self, text=SMALL_LOG, name="log.csv"):
        (self.folder / name).write_text(text)
        return self.folder / name

    def run_program(self, *command, succeeds=True, **options):
        result = subprocess.run(command, capture_output=True, errors="replace", **options)
        self.assertEqual(result.returncode == 0, succeeds, result.stderr)
        self.assertGreaterEqual(result.returncode, 0, "it was killed by a signal")
        return result

    def replay(self, *arguments, **options):
        return self.run_program(QUARRY, "replay", "--device", "host", *arguments, **options)
