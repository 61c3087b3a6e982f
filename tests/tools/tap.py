"""Runs the unittest cases of one file, and reports them in the Test Anything Protocol."""

import importlib
import sys
import unittest
from pathlib import Path


class TapResult(unittest.TestResult):
    reported = 0

    def report(self, status, test, directive=""):
        self.reported += 1
        print(f"{status} {self.reported} {test.id()}{directive}", flush=True)

    def addSuccess(self, test):
        self.report("ok", test)

    def addSkip(self, test, reason):
        self.report("ok", test, f" # SKIP {reason}")

    def addError(self, test, err):
        super().addError(test, err)
        print(self.errors[-1][1], file=sys.stderr)
        self.report("not ok", test)

    def addFailure(self, test, err):
        self.addError(test, err)

    def addSubTest(self, test, subtest, err):
        if err is not None:
            self.addError(subtest, err)


file = Path(sys.argv[1])
sys.dont_write_bytecode = True
sys.path.insert(0, str(file.parent))
result = TapResult()
unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(file.stem)).run(result)
print(f"1..{result.reported}")
sys.exit(not result.wasSuccessful())
