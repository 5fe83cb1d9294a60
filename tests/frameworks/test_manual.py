"""The manual's pages on PyTorch and JAX."""

import difflib
import re

import pytest


def test_the_manuals_diff_is_that_of_the_two_scripts(root):
    def body(name):
        text = (root / "examples/torch" / name).read_text()
        return text[text.index("    model = common") : text.index("    common.report")].splitlines()

    changes = [line for line in difflib.ndiff(body("cnn_ddp.py"), body("cnn.py")) if line[0] != "?"]
    shown = re.search(r"```diff\n(.*?)```", (root / "docs/torch.md").read_text(), re.S)[1]
    assert sorted(shown.splitlines()) == sorted(line[0] + line[6:] for line in changes)


@pytest.mark.parametrize("page", ["torch.md", "jax.md"])
def test_the_manuals_samples(start, root, build, frameworks, page):
    python, variables = frameworks
    samples = re.findall(r"```python\n(.*?)```", (root / "docs" / page).read_text(), re.S)
    # tests/interop/test_torch_distributed.py runs the backend's.
    samples = [text for text in samples if 'init_process_group("muster"' not in text]
    assert samples
    for text in samples:
        run = [build / "bin/muster", "run", "-n2", "--max-restarts=0", "--heartbeat-timeout=10m"]
        start(*run, "--", python, "-c", text, **variables).output()
