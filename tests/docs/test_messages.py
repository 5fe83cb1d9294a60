"""The messages that docs/troubleshooting.md explains are ones that the code has."""

import re


def test_every_explained_message_exists(root):
    sources = "".join(
        path.read_text() for path in (root / "src").rglob("*") if path.suffix in (".cc", ".h")
    )
    code = re.sub(r"(^|\s)// .*", "", sources)
    texts = re.sub(r"%[sd]", "…", re.sub(r'"\s+"', "", code))
    page = (root / "docs/troubleshooting.md").read_text()
    cells = "".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE))
    messages = re.findall("`(.*?)`", cells)
    assert len(messages) > 80
    assert [message for message in messages if message not in texts] == []
