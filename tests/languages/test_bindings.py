"""Python and Julia repeat some of muster.h by hand: these tests hold the copies equal to it."""

import ctypes
import inspect
import os
import re
from pathlib import Path

import pytest

import muster
from muster import _arguments

ROOT = Path(__file__).parents[2]
HEADER = re.sub(r"//.*", "", (ROOT / "include/muster.h").read_text())
JULIA = "".join(path.read_text() for path in (ROOT / "julia/src").glob("*.jl"))

# A type of C, as ctypes and Julia write it.
TYPES = {
    "size_t": (ctypes.c_size_t, "Csize_t"),
    "int32_t": (ctypes.c_int32, "Int32"),
    "int64_t": (ctypes.c_int64, "Int64"),
    "uint64_t": (ctypes.c_uint64, "UInt64"),
    "double": (ctypes.c_double, "Cdouble"),
    "const char*": (ctypes.c_char_p, "Cstring"),
}
POINTER = (ctypes.c_void_p, "Ptr")


def fields_of(kind):
    body = re.search(rf"struct muster_{kind}_options {{(.*?)}}", HEADER, re.DOTALL)[1]
    body = re.sub(r"void \(\*(\w+)\)\(.*?\)", r"void* \1", body)
    return [(name, TYPES.get(c, POINTER)) for c, name in re.findall(r"(\w.*) (\w+);", body)]


def defaults_of(kind):
    class Options(ctypes.Structure):
        _fields_ = tuple((name, types[0]) for name, types in fields_of(kind))

    options = Options()
    library = ctypes.CDLL(f"{os.environ['BUILD_FOLDER']}/lib/libmuster.so.1")
    init = getattr(library, f"muster_{kind}_options_init")
    init(ctypes.byref(options), ctypes.c_size_t(ctypes.sizeof(options)))
    return {name: getattr(options, name) for name, _ in fields_of(kind)[1:]}


def numbers_of(enum):
    body = re.search(rf"enum muster_{enum} {{(.*?)}}", HEADER, re.DOTALL)[1]
    pairs = re.findall(rf"MUSTER_(?:{enum.upper()}_)?(\w+) = (\d+)", body)
    return {name.lower().replace("_", "-"): int(number) for name, number in pairs}


@pytest.mark.parametrize("enum", ["op", "algorithm", "transport", "hosting"])
def test_pythons_choices_have_the_headers_numbers(enum):
    assert getattr(_arguments, f"{enum.upper()}S") == numbers_of(enum)


@pytest.mark.parametrize("enum", ["algorithm", "transport", "hosting"])
def test_julias_choices_are_in_the_headers_order(enum):
    names = re.findall(r":(\w+)", re.search(rf"const {enum.upper()}S = \([^)]*", JULIA)[0])
    assert {name.replace("_", "-"): i for i, name in enumerate(names)} == numbers_of(enum)


@pytest.mark.parametrize("kind", ["replica", "job", "service", "client", "communicator"])
def test_julias_structs_have_the_headers_fields(kind):
    body = re.search(rf"struct {kind.title()}Options\n(.*?)\nend", JULIA, re.DOTALL)[1]
    assert re.findall(r"(\w+)::(\w+)", body) == [
        (name, types[1]) for name, types in fields_of(kind)
    ]


def test_a_python_replica_takes_every_option_and_shows_its_true_default():
    parameters = inspect.signature(muster.Replica).parameters
    defaults = defaults_of("replica")
    del defaults["runtime_handles_sigint"]  # The package works that out.
    assert defaults.pop("shares_by_speed") == 0  # In Python, it depends on the loop.
    for name, default in defaults.items():
        shown = parameters[name].default
        if isinstance(shown, str):
            shown = numbers_of(name)[shown]
        assert shown == (None if default == -1 else default), name
