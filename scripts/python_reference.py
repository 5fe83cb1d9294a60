#!/usr/bin/env python3
"""Writes docs/python-reference.md from the docstrings in python/muster.

It parses the sources and imports nothing, so it needs no build, torch or JAX. It fails if a public
name or an option has no description. A class or a function describes each argument under "Args:",
and a class each field under "Attributes:". A method names each of its options in its text.
"""

import ast
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "python-reference.md"
MODULES = (
    *("muster", "muster.torch", "muster.transformers", "muster.lightning", "muster.accelerate"),
    *("muster.jax", "muster.torchft"),
)
# Programs get these objects from other calls, or their constructors are their bases'.
NOT_CONSTRUCTED = {
    "muster.Communicator",
    "muster.Job",
    "muster.Step",
    "muster.Store",
    "muster.Work",
    "muster.jax.Step",
    "muster.torch.LocalStep",
    "muster.torch.ProcessGroup",
    "muster.torch.Step",
    "muster.transformers.Seq2SeqTrainer",
}
INTRODUCTION = """\
# Python reference

`scripts/python_reference.py` makes this page from the docstrings, so `help()` shows the same text.
To change the page, edit a docstring and run the script.

A duration is a number of seconds or a `timedelta`, and `math.inf` means no limit.
[Concepts](concepts.md) defines the terms."""

Definition = ast.ClassDef | ast.FunctionDef


class DescriptionError(Exception):
    """A description is missing, or is of something that does not exist."""


def parse(sources: Path, module: str) -> ast.Module:
    path = sources.joinpath(*module.split("."))
    return ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    )


def exports(tree: ast.Module) -> list[str]:
    return next(
        list(ast.literal_eval(node.value))
        for node in tree.body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    )


def find(sources: Path, tree: ast.Module, name: str) -> tuple[ast.Module, Definition] | None:
    """Follows imports within the package to the definition of `name`, and its module."""
    for node in tree.body:
        if isinstance(node, Definition) and node.name == name:
            return tree, node
        if (
            isinstance(node, ast.ImportFrom)
            and (module := node.module or "").startswith("muster.")
            and any(alias.name == name for alias in node.names)
        ):
            return find(sources, parse(sources, module), name)
    return None


def docstring(node: Definition | ast.Module, name: str) -> tuple[str, dict[str, str]]:
    """The text, and the entries under "Args:" or "Attributes:"."""
    text, *section = re.split(r"\n\n(?:Args|Attributes):\n", ast.get_docstring(node) or "")
    if not text:
        raise DescriptionError(f"{name} has no docstring")
    entries = re.findall(r"^    \**(\w+): (.+(?:\n {8}.+)*)", "".join(section), re.MULTILINE)
    return text, {key: " ".join(value.split()) for key, value in entries}


def parameters(function: ast.FunctionDef) -> list[tuple[str, str | None]]:
    """Each parameter as a signature shows it, with its default. A lone "*" is one of them."""
    args = function.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + list(args.defaults)
    found = list(zip((each.arg for each in positional), defaults, strict=True))
    if args.vararg or args.kwonlyargs:
        found.append(("*" + (args.vararg.arg if args.vararg else ""), None))
    found += zip((each.arg for each in args.kwonlyargs), args.kw_defaults, strict=True)
    if args.kwarg:
        found.append(("**" + args.kwarg.arg, None))
    return [
        (name, ast.unparse(default).replace("'", '"') if default else None)
        for name, default in found
        if name not in ("self", "cls")
    ]


def check_entries(owner: str, names: list[str], entries: dict[str, str]) -> None:
    if missing := [name for name in names if name not in entries]:
        raise DescriptionError(f"{owner} does not describe {', '.join(missing)}")
    if unknown := [name for name in entries if name not in names]:
        raise DescriptionError(f"{owner} describes {', '.join(unknown)}, which it does not have")


def arguments(owner: str, function: ast.FunctionDef, entries: dict[str, str]) -> Iterator[str]:
    """A short signature, and a table of the arguments."""
    given = parameters(function)
    named = [(name, default) for name, default in given if name != "*"]
    check_entries(owner, [name.lstrip("*") for name, _ in named], entries)
    names = [name for name, _ in given]
    shown = [*names[: names.index("*") + 1], "..."] if "*" in names else names
    yield f"`{owner}({', '.join(shown)})`"
    if named:
        rows = [
            f"| `{name}` | {f'`{default}`' if default else ''} | {entries[name.lstrip('*')]} |"
            for name, default in named
        ]
        yield "\n".join(["| Argument | Default | Meaning |", "|---|---|---|", *rows])


def method(owner: str, function: ast.FunctionDef) -> str:
    name = f"{owner}.{function.name}"
    text, entries = docstring(function, name)
    given = parameters(function)
    for option, default in given:
        if default and option not in entries and not re.search(rf"`{option}\b", text):
            raise DescriptionError(f"{name} does not describe {option}")
    call = ", ".join(f"{each}={default}" if default else each for each, default in given)
    is_property = "property" in map(ast.unparse, function.decorator_list)
    title = function.name if is_property else f"{function.name}({call})"
    details = "".join(f"\n  - `{key}`: {value}" for key, value in entries.items())
    return f"- **`{title}`** {' '.join(text.split())}{details}"


def methods(
    sources: Path, tree: ast.Module, node: ast.ClassDef, public: set[str]
) -> dict[str, ast.FunctionDef]:
    """The public methods of a class, and those of its bases that have no section of their own."""
    # torch documents what a class of ours implements for it, and a framework what one overrides.
    for_torch = any(ast.unparse(base).startswith("dist.") for base in node.bases)
    found: dict[str, ast.FunctionDef] = {}
    for each in node.body:
        if not isinstance(each, ast.FunctionDef) or each.name.startswith("_"):
            continue
        if "override" in map(ast.unparse, each.decorator_list):
            continue
        if not for_torch or ast.get_docstring(each):
            found.setdefault(each.name, each)  # A property's setter comes second.
    for base in node.bases:
        name = ast.unparse(base).partition("[")[0]
        match None if name in public else find(sources, tree, name):
            case (module, ast.ClassDef() as parent):
                for key, function in methods(sources, module, parent, public).items():
                    found.setdefault(key, function)
    return found


def fields(owner: str, node: ast.ClassDef, entries: dict[str, str]) -> list[str]:
    names = [ast.unparse(each.target) for each in node.body if isinstance(each, ast.AnnAssign)]
    names = [name for name in names if not name.startswith("_")]
    check_entries(owner, names, entries)
    return [f"- **`{name}`** {entries[name]}" for name in names]


def section(sources: Path, module: str, name: str) -> Iterator[str]:
    owner, package = f"{module}.{name}", parse(sources, module)
    if not (found := find(sources, package, name)):
        raise DescriptionError(f"{owner} is in __all__, but is no class or function")
    tree, node = found
    text, entries = docstring(node, owner)
    yield from (f"### {owner}", text)
    if isinstance(node, ast.FunctionDef):
        yield from arguments(owner, node, entries)
        return
    constructors = [
        each
        for each in node.body
        if isinstance(each, ast.FunctionDef) and each.name in ("__init__", "__new__")
    ]
    items = []
    if constructors and owner not in NOT_CONSTRUCTED:
        yield from arguments(owner, constructors[0], entries)
    else:
        items = fields(owner, node, entries)
    public = set(exports(package))
    items += [method(owner, each) for each in methods(sources, tree, node, public).values()]
    if items:
        yield "\n".join(items)


def render(sources: Path = ROOT / "python", modules: tuple[str, ...] = MODULES) -> str:
    contents, blocks = [], []
    for module in modules:
        tree = parse(sources, module)
        names = exports(tree)
        links = [f"[{name}](#{(module + name).replace('.', '').lower()})" for name in names]
        line = f"- `{module}`: {', '.join(links)}"
        contents.append(textwrap.fill(line, 120, subsequent_indent="  "))
        blocks += [f"## {module}", docstring(tree, module)[0]]
        for name in names:
            blocks += section(sources, module, name)
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *blocks]) + "\n"


if __name__ == "__main__":
    try:
        PAGE.write_text(render())
    except DescriptionError as error:
        sys.exit(f"python_reference: {error}")
