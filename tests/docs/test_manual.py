"""The manual's links lead somewhere, and it names every flag of the `muster` command."""

import re


def pages(root):
    return [*root.glob("*.md"), *(root / "docs").glob("*.md")]


def prose(page):
    return re.sub("```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall("^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_leads_to_a_file_and_a_heading(root):
    links = [
        (page, link) for page in pages(root) for link in re.findall(r"\]\(([^:)]*)\)", prose(page))
    ]
    assert len(links) > 100
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []


def test_every_flag_is_in_the_manual(root, build, start):
    def flags_of(*command):
        text = start(build / "bin/muster", *command, "--help").output().partition("\nExample")[0]
        own, _, inner = text.partition("\nCommands:")
        found = set(re.findall(r"^  (?:-\w,)?(--[\w-]+)", own, re.M))
        return found.union(*(flags_of(*command, n) for n in re.findall(r"^  (\S+)", inner, re.M)))

    flags = flags_of()
    assert {"--workers", "--fixed-root"} <= flags
    manual = "".join(page.read_text() for page in pages(root))
    assert flags - set(re.findall(r"--[\w-]+", manual)) == set()


def test_the_readme_links_every_page(root):
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", (root / "README.md").read_text()))
    assert {page.name for page in (root / "docs").glob("*.md")} - linked == set()
