"""docs/python-reference.md is what the docstrings give, and they describe every public name."""

import pytest

import python_reference


def test_the_reference_is_current():
    current = python_reference.PAGE.read_text() == python_reference.render()
    assert current, "the docstrings have changed: run scripts/python_reference.py"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def thing(): ...", "thing has no docstring"),
        ('def thing(size=1): "Text."', "thing does not describe size"),
        (r'def thing(): "Text.\n\nText.\n\nArgs:\n    size: Gone."', "thing describes size"),
        ('class thing:\n "Text."\n def __init__(self, *, size): ...', "does not describe size"),
        ('class thing:\n "Text."\n size: int', "thing does not describe size"),
        ('class thing:\n "Text."\n def call(self): ...', "thing.call has no docstring"),
        ('class thing:\n "Text."\n def call(self, size=1): "Text."', "call does not describe size"),
        ('class Base:\n def call(self): ...\nclass thing(Base): "Text."', "call has no docstring"),
    ],
)
def test_a_missing_or_stale_description_is_refused(tmp_path, source, message):
    (tmp_path / "sample.py").write_text(f'"Text."\n__all__ = ["thing"]\n{source}\n')
    with pytest.raises(python_reference.DescriptionError, match=message):
        python_reference.render(tmp_path, ("sample",))
