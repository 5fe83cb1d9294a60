"""Has kills_plot.py draw runs, with the Python that has Matplotlib."""

import json
from pathlib import Path

from setting import HERE, ROOT, log, output_of
from stalls import Run


def plotter() -> str:
    """It may download, so it comes before the network is left."""
    requirements = HERE.parent / "collectives/requirements.txt"
    return output_of(ROOT / "scripts/python-env", requirements).strip()


def plot(python: str, runs: list[Run], file: Path, kind: str = "samples") -> None:
    curves = [
        {
            "name": run.name,
            "seconds": run.seconds,
            "kills": run.kills,
            "progress": run.progress(),
            **({} if kind == "samples" else run.losses()._asdict()),
        }
        for run in runs
    ]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.with_suffix(".json").write_text(json.dumps(curves))
    output_of(python, HERE / "kills_plot.py", kind, file.with_suffix(".json"), file)
    log(f"The plot is in {file}")
