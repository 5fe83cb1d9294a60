"""The package as users install it, alone and beside the frameworks."""

import contextlib
import itertools
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys

import pytest

STEPS = 400
# Muster before and after every subset of the others.
OTHERS = ("torch", "jax", "grpc")
ORDERS = [
    (*before, "muster", *(name for name in reversed(OTHERS) if name not in before))
    for count in range(len(OTHERS) + 1)
    for before in itertools.combinations(OTHERS, count)
]
APACHE = "TERMS AND CONDITIONS FOR USE, REPRODUCTION, AND DISTRIBUTION"
BSD = "Redistributions in binary form must reproduce"
MIT = "Permission is hereby granted, free of charge"
LICENCES = {
    **dict.fromkeys(["abseil", "grpc", "highway", "openssl"], APACHE),
    **dict.fromkeys(["grpc/upb", "libcli11", "nanobind", "protobuf", "xxhash"], BSD),
    **dict.fromkeys(["nlohmann-json3", "robin-map"], MIT),
    "libboost1.81": "to any person or organization obtaining a copy of the software",
    "libstdc++": "GCC RUNTIME LIBRARY EXCEPTION",
    "zlib": "Altered source versions must be plainly marked",
}
SETTINGS_THAT_ALLOW_NO_ALGORITHM = """
openssl_conf = init
[init]
alg_section = algorithms
[algorithms]
default_properties = provider=absent
"""


def install(python, wheel, folder):
    pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--target", folder, wheel], check=True)


def fresh_environment(folder, *packages, python=sys.executable):
    subprocess.run([python, "-m", "venv", folder], check=True)
    pip = [folder / "bin/pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, *packages], check=True, cwd=folder, env={"CXX": "c++", **os.environ})
    return folder / "bin"


def expect_a_drill_to_change_nothing(start, root, programs):
    example = [programs / "python", root / "examples/python/fashion_mnist.py", "--steps", STEPS]
    alone = start(*example).output()
    assert float(re.search(r"accuracy ([\d.]+)%", alone)[1]) > 78
    drill = [programs / "muster", "run", "-n3", "--drill=kill", "--drill-interval=100ms", "--"]
    status, out, err = start(*drill, *example).finish()
    assert (status, set(out.splitlines())) == (0, {alone.strip()}), err
    assert "killed by SIGKILL" in err


@pytest.fixture(scope="module")
def site(wheel_for, peer, tmp_path_factory):
    """A folder in which the wheel for the stable ABI is installed."""
    folder = tmp_path_factory.mktemp("site")
    install(peer("python-3.12") / "bin/python", wheel_for(), folder)
    return folder


def test_the_wheel_is_small_and_its_tag_is_true(start, wheel_for):
    wheel, platform = wheel_for(), f"manylinux_2_28_{os.uname().machine}"
    assert wheel.name.endswith(f"-cp312-abi3-{platform}.whl")
    assert wheel.stat().st_size < 25e6
    verdict = " ".join(start(sys.executable, "-m", "auditwheel", "show", wheel).output().split())
    assert int(re.search(r'with the following platform tag: "manylinux_2_(\d+)_', verdict)[1]) <= 28


def test_it_needs_only_glibc_and_exports_only_its_module(start, site):
    module = site / "muster/_core.abi3.so"
    assert start("nm", "--dynamic", "--defined-only", module).output().split()[2::3] == [
        "PyInit__core"
    ]
    # The linker lets a module leave a symbol open, which another library might then supply.
    wanted = re.findall(r" U (\S+)", start("nm", "--dynamic", module).output())
    assert wanted
    assert [name for name in wanted if not re.search("^_?Py|@GLIBC_|@GCC_", name)] == []
    for binary in (module, site / "muster/bin/muster"):
        entries = start("readelf", "--dynamic", binary).output()
        assert "PATH" not in entries
        needed = set(re.findall(r"Shared library: \[lib(\w+)", entries))
        assert {"c"} <= needed <= {"c", "dl", "gcc_s", "m", "pthread", "rt"}


def test_it_has_the_licences_of_what_it_holds(site):
    folder = next(site.glob("*.dist-info")) / "licenses"
    for library, words in LICENCES.items():
        texts = [file.read_text() for file in (folder / library).iterdir() if file.is_file()]
        assert any(words in " ".join(text.split()) for text in texts), library


@pytest.mark.parametrize("version", ["3.12", "3"], ids=["3.12", "newest"])
def test_it_trains_through_kills_beside_torch_and_jax_on_glibc_2_28(
    start, root, peer, wheel_for, tmp_path, version
):
    python = peer(f"frameworks-{version}") / "bin/python"
    install(python, wheel_for(), tmp_path / "site")
    variables = {"PYTHONPATH": tmp_path / "site", "JAX_PLATFORMS": "cpu"}
    there = [root / "tests/interop/on_old_glibc", python]
    script = [root / "tests/interop/train_beside_frameworks.py", STEPS]

    alone = start(*there, *script, 0, **variables).output()
    assert alone.startswith(f"glibc 2.28 {version}.")
    assert list(map(float, alone.split()[-2:])) == pytest.approx([3, -1], abs=1e-3)
    # Each step takes 50 ms, so that a killed worker has imported both again before the end.
    drill = ["-m", "muster", "run", "-n2", "--drill=kill", "--drill-interval=1s", "--", python]
    status, out, err = start(*there, *drill, *script, 0.05, **variables).finish()
    assert (status, set(out.splitlines())) == (0, {alone.strip()}), err
    assert "killed by SIGKILL" in err


@pytest.mark.parametrize("version", ["3.12", "3"], ids=["3.12", "newest"])
def test_it_passes_the_packages_own_tests(start, root, peer, site, version):
    pytest_there = [peer(f"frameworks-{version}") / "bin/python", "-m", "pytest", "--quiet"]
    tests = [root / "tests/python", "-k", "not stubs"]  # That one needs mypy.
    start(*pytest_there, *tests, PYTHONPATH=site, BUILD_FOLDER=site / "muster").output()


@pytest.mark.parametrize("version", ["3.10", "3.11"])
def test_an_older_python_has_a_wheel_of_its_own(start, root, peer, wheel_for, tmp_path, version):
    python = peer(f"python-{version}") / "bin/python"
    wheel = wheel_for(python)
    assert f"-cp{version.replace('.', '')}-manylinux_2_28_" in wheel.name
    programs = fresh_environment(tmp_path / "venv", wheel, "numpy", python=python)
    expect_a_drill_to_change_nothing(start, root, programs)


def test_it_ignores_the_hosts_openssl_settings(start, site, tmp_path):
    (tmp_path / "openssl.cnf").write_text(SETTINGS_THAT_ALLOW_NO_ALGORITHM)
    assert start("openssl", "rand", "-hex", 1, OPENSSL_CONF="openssl.cnf").finish()[0] != 0
    start(site / "muster/bin/muster", "run", "-n1", "true", OPENSSL_CONF="openssl.cnf").output()


@pytest.mark.parametrize(
    ("bundle", "trusted"),
    [
        ("etc/ssl/certs/ca-certificates.crt", True),
        ("etc/pki/tls/certs/ca-bundle.crt", True),
        ("etc/pki/tls/certs/ca-bundle.crt", False),
    ],
    ids=["Debian", "RHEL", "stranger"],
)
def test_it_trusts_the_systems_authorities_for_etcd(start, root, site, tmp_path, bundle, trusted):
    (tmp_path / bundle).parent.mkdir(parents=True)
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    shown = bundle if trusted else "stranger.crt"
    for file in (bundle, shown):
        start(
            "openssl", "req", "-x509", "-nodes", *subject, "-keyout", "key", "-out", file
        ).output()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / shown, tmp_path / "key")
    tls.set_alpn_protocols(["h2"])
    shutil.copy(site / "muster/bin/muster", tmp_path)

    with socket.create_server(("127.0.0.1", 0)) as etcd:
        etcd.settimeout(120)
        serve = ["./muster", "serve", "--bind=127.0.0.1:0"]
        serve.append(f"--etcd=https://127.0.0.1:{etcd.getsockname()[1]}")
        start(root / "tests/interop/on_old_glibc", *serve)
        plain, spoke = etcd.accept()[0], False
        with (
            contextlib.suppress(ssl.SSLError, ConnectionError),
            tls.wrap_socket(plain, server_side=True) as connection,
        ):
            spoke = connection.recv(3) == b"PRI"  # As HTTP/2 begins.
    assert spoke == trusted


def test_an_installation_from_the_repository_trains_through_kills(start, root, tmp_path):
    # A repository of the files as they are now, committed or not.
    listing = ["git", "-C", root, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in start(*listing).output().split("\0"):
        if (root / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / name, tmp_path / "source" / name)
    git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        start(*git, *command).output()
    programs = fresh_environment(tmp_path / "venv", f"git+file://{tmp_path}/source", "numpy")
    expect_a_drill_to_change_nothing(start, root, programs)


def test_pip_shows_all_that_the_system_lacks_in_one_message(start, root, tmp_path):
    """Debian's packages are hidden for real, as other tests only tell CMake to pass over them."""
    hide = "for f in /usr/lib/*/cmake /usr/include/google; do mount -t tmpfs none $f; done"
    hidden = ["unshare", "--map-root-user", "--mount", "sh", "-ec", f'{hide}; "$@"', "sh"]
    pip = [sys.executable, "-m", "pip", "install", "--target=site", f"-Cbuild-dir={tmp_path}/build"]
    status, _, err = start(*hidden, *pip, root).finish()
    assert (status, err.count("CMake Error")) == (1, 1), err
    named = set(re.search("apt-get install (.*)", err)[1].split())
    assert {"libabsl-dev", "libgrpc++-dev", "libhwy-dev", "libprotobuf-dev"} <= named
    assert not {"g++", "libssl-dev", "python3-dev"} & named


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_real_calls_succeed_in_each_import_order(start, root, frameworks, order):
    python, variables = frameworks
    script = root / "tests/interop/beside_frameworks.py"
    assert start(python, script, *order, **variables).output() == "ok\n"


@pytest.mark.parametrize("order", [("muster", "torch"), ("torch", "muster")], ids="-".join)
def test_and_when_libraries_are_loaded_globally(start, root, frameworks, order):
    python, variables = frameworks
    script = root / "tests/interop/beside_frameworks.py"
    assert start(python, script, "global", *order, **variables).output() == "ok\n"
