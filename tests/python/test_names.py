"""Two classes of one name link without complaint, and then run each other's destructors."""

import collections
import re

_SCOPE = re.compile(r"namespace ?([\w:]*) \{$")
_TYPE = re.compile(
    r"(?:class|struct|enum class) (?:\[\[\w+\]\] |alignas\(\w+\) )?([\w:]+(?:<\w+>::\w+)?)\b[^;]*\{"
)


def types_in(path):
    """Those that other files could see. The format puts each at the start of its line."""
    scopes = []
    for line in path.read_text().splitlines():
        if opened := _SCOPE.match(line):
            scopes.append(opened[1])
        elif line.startswith("}  // namespace"):
            scopes.pop()
        elif (defined := _TYPE.match(line)) and all(scopes):
            yield "::".join([*scopes, defined[1]])


def test_no_two_files_define_a_type_of_the_same_name(root):
    files = collections.defaultdict(set)
    for folder in ("include", "src", "python/native"):
        for path in (root / folder).rglob("*"):
            for name in types_in(path) if path.suffix in (".h", ".cc") else ():
                files[name].add(str(path.relative_to(root)))
    assert "muster::Replica" in files
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
