"""Runs torch's own tests of a backend on three ranks: each on Gloo, and if it passes, on Muster.

    python torch_suite.py [PATTERN]

The tests are those of `torch.testing._internal.distributed.distributed_test`, which needs the
package expecttest. The ranks are forked from this process, so that torch is imported only once.
"""

import contextlib
import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

# These assert a message that only Gloo gives. They still run, and must raise the same type of
# error at the same places, but it may have any text.
GLOOS_WORDING = {
    "test_monitored_barrier_gloo": "a rank must say that it waited for send/recv from rank 0",
    "test_monitored_barrier_failure_order": "rank 1 must give that same sentence",
}

FOLDER = tempfile.TemporaryDirectory()
RENDEZVOUS = Path(FOLDER.name, "rendezvous")
# torch's file decides what to skip when it is imported, so it must take itself for Gloo's then.
os.environ.update(
    BACKEND="gloo",
    WORLD_SIZE="3",
    INIT_METHOD=f"file://{RENDEZVOUS}",
    CUDA_VISIBLE_DEVICES="",
    GLOO_SOCKET_IFNAME="lo",
    MUSTER_LISTEN_HOST="127.0.0.1",
    OMP_NUM_THREADS="1",
)
importlib.import_module("muster.torch")
# It would skip its tests of subgroups below eight ranks, although they need only three.
helpers = importlib.import_module("torch.testing._internal.common_distributed")
helpers.skip_if_small_worldsize = lambda test: test
theirs = importlib.import_module("torch.testing._internal.distributed.distributed_test")
# Or the tests would leave out their checks of the profiler's events.
theirs.PROFILING_SUPPORTED_BACKENDS.append("muster")
theirs.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("muster")


class Case(theirs.TestDistBackend, theirs.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        RENDEZVOUS.unlink(missing_ok=True)
        self._start_processes(multiprocessing.get_context("fork").Process)

    def run_test(self, *arguments):
        assert theirs.dist.get_backend() == theirs.dist.group.WORLD.name() == theirs.BACKEND
        super().run_test(*arguments)

    def _test_accumulate_gradients_no_sync(self, *arguments, **options):
        """It builds its model, on the default group, only for the backends whose names it knows."""
        with mock.patch.object(theirs, "BACKEND", "gloo"):
            super()._test_accumulate_gradients_no_sync(*arguments, **options)

    def _check_return_codes(self, *arguments):
        super()._check_return_codes(*arguments)
        # torch may look only at rank 0.
        assert [each.exitcode for each in self.processes] == [0] * 3, self.processes

    def assertRaisesRegex(self, kind, text, *arguments):  # noqa: N802
        any_text = theirs.BACKEND == "muster" and self._testMethodName in GLOOS_WORDING
        return super().assertRaisesRegex(kind, "" if any_text else text, *arguments)


@contextlib.contextmanager
def output_to(file):
    saved = {number: os.dup(number) for number in (1, 2)}
    for number in saved:
        os.dup2(file.fileno(), number)
    try:
        yield
    finally:
        sys.stdout.flush()
        for number, original in saved.items():
            os.dup2(original, number)
            os.close(original)


def run(name, backend):
    """Returns "passed", "skipped" or "failed", and what the test has printed."""
    theirs.BACKEND = os.environ["BACKEND"] = backend
    result = unittest.TestResult()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with output_to(log):
            Case(name).run(result)
        log.seek(0)
        faults = [text for _, text in result.errors + result.failures]
        outcome = "failed" if faults else "skipped" if result.skipped else "passed"
        return outcome, log.read() + "".join(faults)


def main(pattern=""):
    names = unittest.defaultTestLoader.getTestCaseNames(Case)
    control, failed = [], []
    for name in filter(re.compile(pattern).search, names):
        outcome, _ = run(name, "gloo")
        if outcome == "failed":
            print(f"{name}: fails on Gloo", flush=True)
        if outcome != "passed":
            continue
        control.append(name)
        outcome, log = run(name, "muster")
        if outcome != "passed":
            failed.append(name)
            print(f"{log}\n{name}: {outcome.upper()} on Muster", flush=True)
    reworded = [name for name in control if name in GLOOS_WORDING and name not in failed]
    print(
        f"torch {theirs.torch.__version__}: Gloo passes {len(control)} tests. Muster passes "
        f"{len(control) - len(failed) - len(reworded)} of them as they are, and {len(reworded)} "
        f"but for Gloo's wording. It fails {len(failed)}.",
        *failed,
        sep="\n",
    )
    return 0 if control and not failed else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
