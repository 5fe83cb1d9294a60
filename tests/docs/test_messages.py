"""The messages that docs/troubleshooting.md explains are ones that the code has."""

import re


def _texts(folder, suffixes, comment, blank):
    """The code without its comments, with adjacent strings joined and "…" for each blank."""
    sources = "".join(path.read_text() for path in folder.rglob("*") if path.suffix in suffixes)
    code = re.sub(rf"(^|\s){comment} .*", "", sources)
    return re.sub(blank, "…", re.sub(r'"\s+f?"', "", code))


def test_every_explained_message_exists(root):
    texts = _texts(root / "src", (".cc", ".h"), "//", "%[sd]")
    texts += _texts(root / "python", (".py",), "#", r"\{[\w.\[\]]+\}")
    page = (root / "docs/troubleshooting.md").read_text()
    cells = "".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    messages = re.findall("`(.*?)`", cells)
    assert len(messages) > 80
    assert [message for message in messages if message not in texts] == []
