"""CuPy on Quarry."""

import gc
import pickle
import unittest
import weakref

import quarry
from frameworks import MIB, examples, needs, optional_import, run

cupy = optional_import("cupy")

DAWDLE = """
extern "C" __global__ void dawdle() {
  for (const long long start = clock64(); clock64() - start < 200000000;) {}
}
"""


def block(size, value=0):
    array = cupy.empty(size, cupy.uint8)
    array.data.memset_async(value, size)
    return array


@needs("cupy")
class CuPy(unittest.TestCase):
    def setUp(self):
        quarry.use_in_cupy()
        quarry.set_allocator("pool")

    def assert_holds(self, array, value):
        cupy.cuda.Device().synchronize()
        self.assertTrue((array.get() == value).all())

    def test_arrays_come_from_quarry_and_go_back_with_their_last_view(self):
        view = block(3 * MIB, 7)[5:]
        self.assertEqual(quarry.stats().live_bytes, 3 * MIB)
        self.assert_holds(view, 7)
        del view
        quarry.trim()
        self.assertEqual(quarry.stats().reserved_bytes, 0)

    def test_empty_arrays_take_nothing(self):
        self.assertEqual(cupy.empty(0).get().size, 0)
        self.assertEqual(quarry.stats().allocations, 0)

    def test_a_sorts_temporaries_come_from_quarry(self):
        values = cupy.arange(100_000)[::-1].copy()
        before = quarry.stats().allocations
        values.sort()
        self.assertGreater(quarry.stats().allocations, before)
        self.assertEqual(values.get().tolist(), list(range(100_000)))

    def test_out_of_memory_is_cupys_exception_with_quarrys_message(self):
        quarry.set_allocator("pool:limit=64MiB")
        with self.assertRaisesRegex(cupy.cuda.memory.OutOfMemoryError, "a limit of 64") as caught:
            block(65 * MIB)
        self.assertIsInstance(pickle.loads(pickle.dumps(caught.exception)), quarry.OutOfMemoryError)
        self.assert_holds(block(60 * MIB, 1), 1)

    def test_garbage_is_collected_before_memory_runs_out(self):
        quarry.set_allocator("pool:limit=64MiB")
        gc.disable()
        self.addCleanup(gc.enable)
        cycle = [block(48 * MIB)]
        cycle.append(cycle)
        del cycle
        self.assert_holds(block(48 * MIB, 1), 1)

    def test_a_block_freed_on_a_busy_stream_is_safe_on_the_next(self):
        quarry.set_allocator("pool:limit=64MiB")
        dawdle = cupy.RawKernel(DAWDLE, "dawdle")
        with cupy.cuda.Stream(non_blocking=True):
            first = block(48 * MIB)
            dawdle((1,), (1,), ())
            first.data.memset_async(1, first.size)
        with cupy.cuda.Stream(non_blocking=True):
            del first
            self.assert_holds(block(48 * MIB, 2), 2)

    def test_an_array_keeps_its_stream_alive_until_it_is_freed(self):
        with cupy.cuda.Stream() as stream:
            array = block(MIB)
        alive = weakref.ref(stream)
        del stream
        self.assertIsNotNone(alive())
        del array
        self.assertIsNone(alive())

    def test_arrays_outlive_a_swap(self):
        array = block(MIB, 3)
        quarry.set_allocator("async")
        self.assert_holds(block(MIB, 4), 4)
        self.assert_holds(array, 3)

    def test_the_manuals_examples_run_and_exit_quietly_with_arrays_alive(self):
        self.assertEqual(run(examples("cupy")), (0, ""))
