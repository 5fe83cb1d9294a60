"""Other projects build against what `cmake --install` leaves, wherever it is moved to."""

import re
import shlex
import subprocess

import pytest


@pytest.fixture(scope="module")
def prefix(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    subprocess.run(["cmake", "--install", build, "--prefix", folder / "first"], check=True)
    return (folder / "first").rename(folder / "moved")


def build_project(start, source, prefix):
    start("cmake", "-S", source, "-B", ".", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}").output()
    start("cmake", "--build", ".").output()


def flags(start, prefix, package):
    folder = next(prefix.rglob("pkgconfig"))
    text = start("pkg-config", "--cflags", "--libs", package, PKG_CONFIG_PATH=folder).output()
    return [*shlex.split(text), f"-Wl,-rpath,{folder.parent}"]


def test_a_cpp_project_builds_with_cmake_and_links_with_pkg_config(start, root, prefix, tmp_path):
    build_project(start, root / "tests/install/consumer", prefix)
    start("c++", next(tmp_path.rglob("main.cc.o")), *flags(start, prefix, "muster_cxx")).output()
    for program in ("./consumer", "./a.out"):
        assert start(prefix / "bin/muster", "run", "-n2", "--", program).output() == "OK 4\n" * 2


def test_the_c_example_builds_both_ways_and_survives_kills(start, root, prefix):
    build_project(start, root / "examples/c", prefix)
    start("cc", root / "examples/c/line_fit.c", *flags(start, prefix, "muster")).output()
    alone = start("./a.out", 20_000).output()
    slope, intercept = map(float, re.findall(r"-?[\d.]+", alone))
    assert (round(slope, 2), round(intercept, 2)) == (3, -1)

    drill = ["run", "-n3", "--drill=kill", "--drill-interval=10ms", "--", "./line_fit", 20_000]
    status, out, err = start(prefix / "bin/muster", *drill, MUSTER_TRANSPORT="tcp").finish()
    assert (status, set(out.splitlines())) == (0, {alone.strip()})
    assert "killed by SIGKILL" in err


def test_the_c_library_exports_just_what_its_header_declares(start, prefix):
    symbols = start(
        "nm", "--dynamic", "--defined-only", next(prefix.rglob("libmuster.so"))
    ).output()
    code = re.sub("//.*", "", (prefix / "include/muster.h").read_text())
    assert set(symbols.split()[2::3]) == set(re.findall(r"\b(muster_\w+)\(", code))


def test_the_cpp_library_exports_nothing_of_grpcs(start, prefix):
    library = next(prefix.rglob("libmuster_cxx.so"))
    symbols = start("nm", "--dynamic", "--defined-only", "--demangle", library).output()
    assert {line.split()[2].partition("::")[0] for line in symbols.splitlines()} == {"muster"}


def lacking(start, root, *settings, **variables):
    """The one error of a configuration that fails."""
    status, _, err = start(
        "cmake", "-S", root, "-B", ".", "-GNinja", *settings, **variables
    ).finish()
    assert (status, err.count("CMake Error")) == (1, 1), err
    assert "`make wheel`" in " ".join(err.split())
    return " ".join(err.split())


def test_a_build_names_all_that_the_system_lacks_at_once(start, root, tmp_path):
    compiler = tmp_path / "old-compiler"
    compiler.write_text('#!/bin/sh\nexec g++ -U__GNUC__ -D__GNUC__=8 "$@"\n')
    compiler.chmod(0o755)
    (tmp_path / "hwy-config.cmake").touch()
    (tmp_path / "hwy-config-version.cmake").write_text("set(PACKAGE_VERSION 0.16)")
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("absl", "Python", "gRPC")]
    settings = [*hidden, "-DMUSTER_BUILD_PYTHON=ON", f"-Dhwy_DIR={tmp_path}"]
    message = lacking(start, root, *settings, CXX=compiler)
    assert "(found GNU 8." in message
    assert "hwy 1.0 or later (found 0.16)" in message
    packages = "g++ libabsl-dev libhwy-dev python3-dev libgrpc++-dev protobuf-compiler-grpc"
    assert f"apt-get install {packages} Muster's wheel" in message


def test_a_system_without_a_compiler_is_told_of_every_package(start, root):
    message = lacking(start, root, CXX="/no/such/compiler")
    named = re.search("apt-get install (.*) Muster's wheel", message)[1].split()
    assert {"g++", "libabsl-dev", "libgrpc++-dev", "protobuf-compiler"} <= set(named)
    assert set(named) <= set(
        re.findall(r"[\w.+-]+", (root / "scripts/install-packages").read_text())
    )
