"""The Python package, and the environment variables."""

import importlib.util
import os
import subprocess
import sys
import unittest

import quarry
from machine import needs_gpu


def needs(package):
    return unittest.skipUnless(importlib.util.find_spec(package), f"needs {package}")


class Package(unittest.TestCase):
    def run_python(self, code, **variables):
        command = [sys.executable, "-c", f"import quarry; {code}"]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result

    def check_allocator(self, device: quarry.Device):
        quarry.set_allocator(spec="pool:initial=4MiB", device=device)
        with self.assertRaises(quarry.InvalidArgumentError):
            quarry.set_allocator("no-such-strategy", device)
        self.assertRegex(quarry.get_allocator(device=device), "^pool:")
        stats = quarry.stats(device=device)
        self.assertIsInstance(stats, quarry.Stats)
        self.assertGreaterEqual(min(stats.reserved_bytes, stats.peak_reserved_bytes), 4 << 20)
        for name in (
            "live_bytes",
            "peak_live_bytes",
            "allocations",
            "deallocations",
            "moved_bytes",
        ):
            self.assertEqual(getattr(stats, name), 0)
        quarry.trim(device=device)
        self.assertLessEqual(quarry.stats(device).reserved_bytes, stats.reserved_bytes)

    def test_every_name_is_exported(self):
        errors = "Cuda DeviceLost InvalidArgument OutOfMemory Unsupported"
        others = (
            "Device Error Stats get_allocator set_allocator stats trim use_in_cupy use_in_torch"
        )
        for name in [f"{error}Error" for error in errors.split()] + others.split():
            self.assertIn(name, quarry.__all__)
            exported = getattr(quarry, name)
            self.assertTrue(not name.endswith("Error") or issubclass(exported, quarry.Error))
        self.assertTrue(issubclass(quarry.InvalidArgumentError, ValueError))
        self.assertTrue(issubclass(quarry.OutOfMemoryError, MemoryError))

    def test_it_sets_watches_and_trims_the_host_device(self):
        self.check_allocator("host")
        self.assertRaises(quarry.UnsupportedError, quarry.set_allocator, "async", "host")
        with self.assertRaises(quarry.OutOfMemoryError):
            quarry.set_allocator("pool:initial=1000TiB", "host")

    @needs_gpu
    def test_it_sets_watches_and_trims_a_gpu(self):
        self.check_allocator(0)
        quarry.set_allocator("direct")
        quarry.trim()
        self.assertEqual((quarry.get_allocator(), quarry.stats()), ("direct", quarry.stats(None)))

    @needs_gpu
    @needs("torch")
    def test_pytorch_allocates_from_it(self):
        code = "import torch; quarry.use_in_torch(); x = torch.ones(1024, device='cuda')"
        self.assertEqual(
            self.run_python(f"{code}; print(quarry.stats().live_bytes)").stdout, "4096\n"
        )

    @needs_gpu
    @needs("cupy")
    def test_cupy_allocates_from_it(self):
        code = "import cupy; quarry.use_in_cupy(); x = cupy.zeros(1024, cupy.float32)"
        self.assertEqual(
            self.run_python(f"{code}; print(quarry.stats().live_bytes)").stdout, "4096\n"
        )

    def test_quarry_log_sets_the_level(self):
        code = "quarry.set_allocator('direct', 'host')"
        self.assertNotEqual(self.run_python(code, QUARRY_LOG="info").stderr, "")
        self.assertEqual(self.run_python(code, QUARRY_LOG="off").stderr, "")

    def test_quarry_allocator_leaves_the_host_device_alone(self):
        result = self.run_python("print(quarry.get_allocator('host'))", QUARRY_ALLOCATOR="async")
        self.assertEqual(result.stdout, "pool\n")

    @needs_gpu
    def test_quarry_allocator_sets_the_default_of_a_gpu(self):
        result = self.run_python("print(quarry.get_allocator(0))", QUARRY_ALLOCATOR="caching")
        self.assertEqual(result.stdout, "caching\n")
