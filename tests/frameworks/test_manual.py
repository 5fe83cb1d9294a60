"""The manual's samples for PyTorch and JAX."""

import difflib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# tests/docs runs the other samples.
SAMPLES = [
    pytest.param(text, id=f"{page.stem}-{index}")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for index, text in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    if re.search(r"import muster\.(torch|jax)\b", text)
]


def test_the_manuals_diff_is_that_of_the_two_scripts(root):
    def body(name):
        text = (root / "examples/torch" / name).read_text()
        return text[text.index("    model = common") : text.index("    common.report")].splitlines()

    changes = [line for line in difflib.ndiff(body("cnn_ddp.py"), body("cnn.py")) if line[0] != "?"]
    shown = re.search(r"```diff\n(.*?)```", (root / "docs/torch.md").read_text(), re.S)[1]
    assert sorted(shown.splitlines()) == sorted(line[0] + line[6:] for line in changes)


def test_the_tutorials_code_is_its_scripts(root):
    blocks = re.findall(r"```py\n(.*?)```", (root / "docs/fine-tuning.md").read_text(), re.S)
    script = (root / "examples/torch/fine_tune.py").read_text()
    assert [block in script for block in blocks] == [True] * 3


def test_each_frameworks_page_has_a_sample():
    pages = {sample.id.rpartition("-")[0] for sample in SAMPLES}
    assert {"README", "getting-started", "torch", "torch-distributed", "jax"} <= pages


@pytest.mark.parametrize("text", SAMPLES)
def test_the_manuals_samples(start, build, frameworks, text):
    python, variables = frameworks
    run = [build / "bin/muster", "run", "-n2", "--max-restarts=0", "--heartbeat-timeout=10m"]
    start(*run, "--", python, "-c", text, **variables).output()
