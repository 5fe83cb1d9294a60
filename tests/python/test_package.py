import inspect
import re
import sys

import muster


def test_the_extension_exports_nothing_but_its_entry_point(start):
    symbols = start("nm", "--dynamic", "--defined-only", muster._core.__file__).output()
    assert symbols.split()[2::3] == ["PyInit__core"]


def test_the_stubs_match_the_modules(start, root):
    stubtest = [sys.executable, "-m", "mypy.stubtest", "muster._core"]
    assert "Success" in start(*stubtest, MYPYPATH=root / "python").output()


def test_every_public_name_is_documented(root):
    manual = (root / "docs" / "python.md").read_text()
    for name in muster.__all__:
        assert inspect.getdoc(getattr(muster, name)), name
        assert name in manual


def test_every_package_has_the_same_version(root):
    for project in ("pyproject.toml", "julia/Project.toml"):
        version = re.search(r'^version = "(.*)"', (root / project).read_text(), re.MULTILINE)
        assert version[1] == muster.__version__
