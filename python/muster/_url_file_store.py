"""The calls by which the extension module keeps checkpoints in an object store, through fsspec."""

import contextlib
import importlib
from typing import Any

_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}


def _open(url: str) -> tuple[Any, str]:
    try:
        # Other processes write there too.
        system, path = importlib.import_module("fsspec").url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        if package := _PACKAGES.get(url.partition(":")[0]):
            raise ImportError(f"{error}; run `pip install {package}`") from error
        raise
    return system, path


def entries(url: str) -> list[tuple[str, bool]]:
    """Each one's name, and whether it is a directory."""
    system, path = _open(url)
    try:
        found = system.ls(path, detail=True)
    except FileNotFoundError:
        return []
    names = {each["name"].strip("/"): each["type"] == "directory" for each in found}
    names.pop(path.strip("/"), None)  # Some tools make an object that stands for the directory.
    return [(name.rpartition("/")[2], is_directory) for name, is_directory in names.items()]


def modified(url: str) -> float:
    system, path = _open(url)
    return float(system.modified(path).timestamp())


def size(url: str) -> int:
    system, path = _open(url)
    return int(system.size(path))


def read(url: str, begin: int, end: int) -> bytes:
    system, path = _open(url)
    return bytes(system.cat_file(path, start=begin, end=end))


def put(url: str, content: bytes) -> None:
    system, path = _open(url)
    system.pipe_file(path, content)


def copy(url: str, to: str) -> None:
    system, path = _open(url)
    system.cp_file(path, _open(to)[1])


def remove(url: str) -> None:
    system, path = _open(url)
    system.rm_file(path)


class Upload:
    def __init__(self, url: str) -> None:
        system, path = _open(url)
        self._file = system.open(path, "wb")

    def append(self, content: bytes) -> None:
        self._file.write(content)

    def finish(self) -> None:
        self._file.close()

    def discard(self) -> None:
        with contextlib.suppress(AttributeError):
            self._file.closed = True  # Or its destructor would finish it.
        self._file.discard()
