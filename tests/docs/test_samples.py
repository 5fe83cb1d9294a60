"""Runs the manual's Python and C samples on two ranks. tests/frameworks has the frameworks'."""

import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(language):
    return [
        pytest.param(text, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, text in enumerate(re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S))
        if not re.search(r"import muster\.(torch|jax)\b", text)
    ]


def run_on_two_ranks(start, build, *program):
    return start(build / "bin/muster", "run", "-n2", "--max-restarts=0", "--", *program).output()


@pytest.mark.parametrize("text", samples("python"))
def test_python(start, build, text):
    run_on_two_ranks(start, build, sys.executable, "-c", text)


@pytest.mark.parametrize("text", samples("c"))
def test_c(start, build, tmp_path, text):
    (tmp_path / "sample.c").write_text(text)
    library = [f"-I{ROOT}/include", f"-L{build}/lib", f"-Wl,-rpath,{build}/lib", "-lmuster"]
    start("cc", "-std=c99", "-pedantic", "-Wall", "-Werror", "sample.c", *library).output()
    assert run_on_two_ranks(start, build, "./a.out")


def test_no_cpp_sample_is_left_out():
    included = re.findall(
        r'"samples/(\w+)\.inc"', (ROOT / "tests/docs/samples_test.cc").read_text()
    )
    assert sorted(sample.id for sample in samples("cpp")) == sorted(f"{n}-0" for n in included)
