"""Checks Muster on one GPU, which all workers share, and prints what it measures there."""

import argparse
import importlib.metadata
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import stand_in

HERE = Path(__file__).resolve().parent


class CheckError(Exception):
    pass


def variables(device):
    if device == "stand-in":  # JAX cannot run on it.
        return stand_in.environment(gpus=4) | {"JAX_PLATFORMS": "cpu"}
    return {"JAX_PLATFORMS": "cuda", "OMP_NUM_THREADS": "1"}


class Jobs:
    """Runs the jobs of one check, which share a scratch folder and a log."""

    def __init__(self, folder, log, args):
        self.folder, self.log, self.args = folder, log, args

    def run(self, workers, program, *arguments, flags=(), status=0):
        """The lines that the workers reported, as a set of values for each name."""
        launcher = [sys.executable, "-m", "muster", "run", f"-n{workers}", *flags, "--"]
        return self.run_under(launcher, program, arguments, self.args.timeout, status)

    def run_under(self, launcher, program, arguments, timeout, status=0):
        (report := self.folder / "report").write_text("")
        with self.log.open("a") as log:
            job = subprocess.Popen(
                [*launcher, sys.executable, HERE / program, *map(str, arguments)],
                cwd=self.folder,
                env=os.environ | variables(self.args.device),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            try:
                job.wait(timeout)
            except subprocess.TimeoutExpired:
                raise CheckError(f"{program} took over {timeout} s") from None
            finally:
                job.kill()  # Its workers go with it.
                job.wait()
        if job.returncode != status:
            raise CheckError(f"{program} exited with {job.returncode}")
        # healing.py's workers start with their own learning rates, so their scripts do differ.
        if re.search(r"(?<!script )differ(?!ent)", self.log.read_text().lower()):
            raise CheckError("the replicas' states differed")
        # A fall back on the links would pass every check of NCCL.
        if ("not NCCL" in self.log.read_text()) != bool({"shared", "--half"} & set(arguments)):
            raise CheckError("the gradients took the wrong way")
        values = {}
        for line in report.read_text().splitlines():
            name, value = line.split(": ", 1)
            values.setdefault(name, set()).add(value)
        return values


def only(values, name):
    if len(values.get(name, ())) != 1:
        raise CheckError(f"the workers reported {name} as {sorted(values.get(name, ()))}")
    return next(iter(values.pop(name)))


def once(workers, program, *arguments):
    """A job in which no worker may fail, and that spends no time on checkpoints."""
    flags = ["--max-restarts=0", "--checkpoint-dir=none"]
    return lambda jobs: jobs.run(workers, program, *arguments, flags=flags)


def drill(workers, program, *arguments, shards=1):
    """A job whose workers fail as the arguments say. They must end with the same weights."""

    def check(jobs):
        # One more restart than was planned would be a survivor's crash.
        restarts = f"--max-restarts={1 if shards == 1 else 2}"
        flags = [restarts, f"--ranks-per-replica={shards}"]
        values = jobs.run(workers, program, *arguments, flags=flags)
        only(values, "weights")
        return values

    return check


def exact_mode(jobs):
    disturbed = jobs.run(3, "mixed_precision.py", "exact", "--faults=0:kill")
    calm = jobs.run(1, "mixed_precision.py", "exact", "--steps", only(disturbed, "steps"))
    if only(disturbed, "weights") != only(calm, "weights"):
        raise CheckError("the weights are not those of one undisturbed worker")
    return {}


def preemption(jobs):
    run = partial(jobs.run, 2, "mixed_precision.py", "group", "--steps=12")
    calm = run()
    run("--sigterm-at=7", flags=["--checkpoint-dir=saved"], status=128 + signal.SIGTERM)
    resumed = run(flags=["--checkpoint-dir=saved"])
    if (first := only(resumed, "first step")) != "7":
        raise CheckError(f"the job resumed at step {first}")
    if only(resumed, "weights") != only(calm, "weights"):
        raise CheckError("the weights are not those of an undisturbed run")
    return {}


def state_memory(jobs):
    run = partial(jobs.run, 2, "state_memory.py", flags=["--max-restarts=0"])
    return run(5) | run(6)


def adapter(*arguments):
    """frameworks.py starts four jobs by itself, and ends any that hangs."""

    def check(jobs):
        timeout = jobs.args.timeout
        return jobs.run_under(
            ["env", f"HANG_SECONDS={timeout}"], "frameworks.py", arguments, 9 * timeout
        )

    return check


def lacking(**oldest):
    """Those of the packages that are not installed in that version or a later one."""

    def numbers(version):
        return list(map(int, re.findall(r"\d+", version)))

    def has(name):
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            return False
        return numbers(version) >= numbers(oldest[name])

    return [f"{name}>={oldest[name]}" if oldest[name] else name for name in oldest if not has(name)]


FRAMEWORKS = "trainer", "lightning", "accelerate"
CHECKS = {
    **{f"{name}-float32": adapter(name) for name in FRAMEWORKS},
    "links-drill": drill(3, "kill_drill.py", "links", "--faults=0:kill,2:freeze"),
    "group-drill": drill(3, "kill_drill.py", "group", "--faults=0:kill,2:freeze"),
    "group-drill-with-sync": drill(
        3, "kill_drill.py", "group", "--sync", "--faults=0:kill,2:freeze"
    ),
    "group-drill-while-connecting": drill(3, "kill_drill.py", "group", "--faults=1:connecting"),
    "shared-gpu-drill": drill(2, "kill_drill.py", "shared", "--faults=0:kill"),
    "fsdp-links-drill": drill(4, "kill_drill.py", "links", "--fsdp", "--faults=1:kill", shards=2),
    "fsdp-drill": drill(4, "kill_drill.py", "group", "--fsdp", "--faults=1:kill", shards=2),
    "exact-mode": exact_mode,
    "preemption": preemption,
    "quantized-drill": drill(2, "mixed_precision.py", "quantized", "--faults=0:kill"),
    "diloco-drill": drill(2, "diloco_drill.py", "--faults=0:kill"),
    "jax-drill": drill(2, "jax_drill.py", "--faults=0:kill"),
    **{f"{name}-float16": adapter(name, "--half") for name in FRAMEWORKS},
    "state-memory": state_memory,
    "two-devices": once(2, "streams.py", "links", "two_devices"),
    **{
        f"{way}-streams": once(
            2, "streams.py", way, "side_streams", "other_stream", "blocking_copies"
        )
        for way in ("links", "group")
    },
}
# These have the GPU to themselves, as they time something.
MEASUREMENTS = {
    "healing": once(2, "healing.py"),
    "step-time-1": once(1, "step_time.py"),
    "step-time-2": once(2, "step_time.py"),
}
# By the first word of a check's name. The frameworks' scripts are in one module.
LACKING = {"jax": lacking(jax="")} | dict.fromkeys(
    FRAMEWORKS, lacking(transformers="5.27", accelerate="1.12", lightning="2.6")
)


def run_check(args, name):
    began, log = time.monotonic(), args.logs / f"{name}.log"
    log.write_text("")
    with tempfile.TemporaryDirectory() as folder:
        try:
            values = (CHECKS | MEASUREMENTS)[name](Jobs(Path(folder), log, args))
            passed, lines = True, [f"{key}: {', '.join(sorted(v))}" for key, v in values.items()]
        except CheckError as error:
            passed, lines = False, [f"{error}; {log} ends:", *log.read_text().splitlines()[-6:]]
    heading = f"{'ok' if passed else 'FAILED'} {name} ({time.monotonic() - began:.0f} s)"
    print(heading, *lines, sep="\n    ", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CHECKS | MEASUREMENTS)}")
    parser.add_argument(
        "--device",
        default="cuda",
        choices=["cuda", "stand-in"],
        help="the stand-in leaves out the measurements",
    )
    parser.add_argument("--logs", type=Path, default=Path("build/gpu-logs"))
    parser.add_argument("--timeout", type=int, default=150, help="seconds for each job")
    parser.add_argument("--jobs", type=int, default=max(2, os.cpu_count() // 3))
    args = parser.parse_args()
    if unknown := set(args.names) - set(CHECKS | MEASUREMENTS):
        parser.error(f"there is no check named {min(unknown)}")
    describe = "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"
    if args.device == "cuda" and subprocess.call([sys.executable, "-c", describe]):
        sys.exit(f"{sys.executable} has no torch that sees a GPU")
    args.logs.mkdir(parents=True, exist_ok=True)

    wanted = args.names or (CHECKS | MEASUREMENTS if args.device == "cuda" else CHECKS)
    skipped = {name: lacks for name in wanted if (lacks := LACKING.get(name.split("-")[0]))}
    for name, lacks in skipped.items():
        print(f"skipped {name}, which needs {', '.join(lacks)}", flush=True)

    def chosen(names):
        return [name for name in names if name in wanted and name not in skipped]

    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(partial(run_check, args), chosen(CHECKS)))
    results += [run_check(args, name) for name in chosen(MEASUREMENTS)]
    print(f"{sum(results)} of {len(results)} passed")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
