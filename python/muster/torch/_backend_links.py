"""Links the ranks of a process group, who know each other only through a torch Store."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import secrets
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from muster._collectives import Communicator, Listener
from muster._errors import DeadlineError, FailureError, InvalidArgumentError, MusterError
from muster.torch._store import Store

# For connecting to ranks that have just said that they are there. Only this ends the wait for one
# that dies in between.
_CONNECT_SECONDS = 60.0
_LONGEST_PAUSE = 0.05
_KEYS = "muster/2"  # With the version of what is stored there.
_ALL_INTERFACES = ("::", "[::]", "0.0.0.0")
RECEIVER, SENDER = 0, 1  # The ranks of the link for the messages in one direction.


class Rendezvous:
    """Ranks that exchange texts through a store. `names` has the global rank of each."""

    def __init__(
        self, store: dist.Store, names: Sequence[int], rank: int, timeout: timedelta
    ) -> None:
        self.store, self.names, self.rank, self._timeout = store, names, rank, timeout

    def open(self, note: str = "") -> tuple[int, list[str]]:
        """A random number that is new to the store, and every rank's note.

        The store may hold what earlier processes of these ranks left. So rank 0 opens a new round,
        in which only the living can write, and the others accept only a round with their nonce.
        """
        own = f"{secrets.randbits(64)} {note}"
        if self.rank == 0:
            number = self.store.add(f"{_KEYS}/round", 1)
            # Whoever waits in a round that was never finished is sent on.
            self.store.compare_set(f"{_KEYS}/{number - 1}/all", "", "[]")
            for each in (number - 1, number):
                self.store.set(f"{_KEYS}/{each}/open", "")
        else:
            number = self.store.add(f"{_KEYS}/round", 0) or 1
        offers: list[str] = []
        while own not in offers:
            self._await(f"{_KEYS}/{number}", ["open"])
            offers = self.gather(f"{_KEYS}/{number}", own)
            number += 1
        nonces, notes = zip(*(offer.split(" ", 1) for offer in offers), strict=True)
        return sum(map(int, nonces)) % 2**64, list(notes)

    def gather(self, place: str, own: str) -> list[str]:
        """Every rank's text, by way of rank 0."""
        self.store.set(f"{place}/{self.rank}", own)
        if self.rank != 0:
            return list(json.loads(self._await(place, ["all"])[0]))
        texts = [text.decode() for text in self._await(place, range(len(self.names)))]
        self.store.set(f"{place}/all", json.dumps(texts))
        return texts

    def _await(self, place: str, leaves: Iterable[object]) -> list[bytes]:
        keys = [f"{place}/{leaf}" for leaf in leaves]
        try:
            self.store.wait(keys, self._timeout)
        except dist.DistStoreError as error:
            ranks = enumerate(self.names)
            missing = [name for each, name in ranks if not self.store.check([f"{place}/{each}"])]
            if missing[:1] in ([], [self.names[0]]):  # The others cannot come before rank 0.
                missing = [self.names[0]]
            listed = ", ".join(f"rank {name}" for name in missing[:16])
            raise dist.DistStoreError(
                f"{listed}{' and more' * (len(missing) > 16)} did not join the process group "
                f"within {self._timeout.total_seconds():g}s"
            ) from error
        return list(self.store.multi_get(keys))


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _innermost(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _route(store: dist.Store) -> tuple[str, str]:
    """The address of the store's host, and this host's on the way there."""
    store = _innermost(store)
    if isinstance(store, Store):
        host = _split(store.job.placement.coordinator or "127.0.0.1:0")[0]
    elif isinstance(store, dist.TCPStore):
        host = store.host
    elif isinstance(store, dist.HashStore):
        host = "127.0.0.1"
    else:
        chosen = os.environ.get("MUSTER_LISTEN_HOST", "")
        host = chosen.strip("[]") if chosen not in ("", *_ALL_INTERFACES) else socket.gethostname()
    try:
        candidates = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except OSError:
        candidates = []
    for family, kind, _, _, remote in candidates:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(remote)  # It sends nothing.
            return str(remote[0]), probe.getsockname()[0]
    raise FailureError(f"cannot choose an address to listen on: there is no route to {host!r}")


def _port_variable(name: str) -> int:
    text = os.environ.get(name) or "0"
    if not (text.isascii() and text.isdigit() and int(text) < 2**16):
        raise InvalidArgumentError(
            f"{name} is {text!r}, which is not a whole number from 0 to 65535"
        )
    return int(text)


class _Port:
    """A listener, which serves one `connect` at a time."""

    def __init__(self, local: str, hidden: bool) -> None:
        """`hidden`: `local` is loopback, and some ranks are elsewhere."""
        host = os.environ.get("MUSTER_LISTEN_HOST", "")
        advertised = os.environ.get("MUSTER_ADVERTISED_HOST", "")
        if host in _ALL_INTERFACES or (hidden and not host):
            advertised = advertised or local
        elif not advertised:
            host = host or local
        options: dict[str, Any] = {
            "port": _port_variable("MUSTER_LISTEN_PORT"),
            "advertised_host": advertised or None,
            "advertised_port": _port_variable("MUSTER_ADVERTISED_PORT"),
        }
        try:
            self.listener = Listener(host or "::", **options)
        except MusterError:
            if host:
                raise
            self.listener = Listener("0.0.0.0", **options)
        self.lock = threading.Lock()


# All of a process's groups share the port that MUSTER_LISTEN_PORT names.
_chosen_ports: weakref.WeakValueDictionary[int, _Port] = weakref.WeakValueDictionary()


def _open_port(local: str, hidden: bool) -> _Port:
    number = _port_variable("MUSTER_LISTEN_PORT")
    port = _chosen_ports.get(number) or _Port(local, hidden)
    if number:
        _chosen_ports[number] = port
    return port


class Links:
    """A group's addresses and secret, from which it makes communicators. All ranks make one."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._store, self._size, self._rank = (
            rendezvous.store,
            len(rendezvous.names),
            rendezvous.rank,
        )
        self._port: _Port | None = None
        self._token, self._generation, self._addresses, self._place = "", 0, [""], _KEYS
        if self._size == 1:
            return
        remote, local = _route(self._store)
        self._generation, notes = rendezvous.open(local)
        self._place = f"{_KEYS}/{self._generation:016x}"
        self._port = _open_port(local, _is_loopback(local) and not all(map(_is_loopback, notes)))
        # Anyone can read torch's stores, so with one of those the ranks use their own token.
        secret = secrets.token_hex(16) if isinstance(_innermost(self._store), Store) else ""
        own = f"{secret} {self._port.listener.address}"
        offers = [each.split(" ", 1) for each in rendezvous.gather(self._place, own)]
        self._token = offers[0][0]
        self._addresses = [address for _, address in offers]
        if remote != local and not _is_loopback(remote):
            # Ranks that reach the store over loopback are on its host.
            there = f"[{remote}]" if ":" in remote else remote
            for each, (host, port) in enumerate(map(_split, self._addresses)):
                if _is_loopback(host):
                    self._addresses[each] = f"{there}:{port}"

    def _connect(self, ranks: Sequence[int], number: int, timeout: float) -> Communicator:
        position = ranks.index(self._rank)
        with contextlib.ExitStack() as stack:
            listener = None
            if number and position == SENDER:  # It only dials, and must not wait for the port.
                listener = stack.enter_context(Listener())
            elif port := self._port:
                stack.enter_context(port.lock)
                listener = port.listener
            return Communicator.connect(
                listener,
                position,
                [self._addresses[rank] for rank in ranks],
                token=self._token,
                generation=(self._generation + number) % 2**64,
                timeout=min(timeout, _CONNECT_SECONDS),
            )

    def connect_all(self, timeout: float) -> Communicator:
        return self._connect(range(self._size), 0, timeout)

    def offer(self, receiver: int, timeout: float, stop: threading.Event) -> Communicator:
        """The link on which this rank sends to `receiver`, once that one accepts it."""
        number = 1 + receiver * self._size + self._rank
        key, deadline = f"{self._place}/link/{number}", time.monotonic() + timeout

        def go_on() -> bool:
            return not stop.is_set() and time.monotonic() < deadline

        with self._blaming(receiver, RECEIVER):
            self._store.set(key, "offered")
            if (
                not self._await(receiver, lambda: self._store.get(key) == b"accepted", go_on)
                and self._store.compare_set(key, "offered", "withdrawn") != b"accepted"
            ):
                raise DeadlineError(f"it made no matching call in {timeout:g}s")
        return self._connect([receiver, self._rank], number, timeout)

    def accept(self, sender: int, go_on: Callable[[], bool]) -> Communicator | None:
        """The link on which `sender` sends to this rank, or None once `go_on` is false."""
        number = 1 + self._rank * self._size + sender
        key = f"{self._place}/link/{number}"
        with self._blaming(sender, SENDER):
            if not self._await(sender, lambda: self._store.check([key]), go_on):
                return None
            if self._store.compare_set(key, "offered", "accepted") != b"accepted":
                raise FailureError("it has given up waiting for this rank to receive")
        return self._connect([self._rank, sender], number, _CONNECT_SECONDS)

    @contextlib.contextmanager
    def _blaming(self, peer: int, position: int) -> Iterator[None]:
        try:
            try:
                yield
            except dist.DistError:
                self._dial(peer).close()  # The store may have died with the peer.
                raise
        except MusterError as error:
            error.rank = position
            raise

    def _await(self, peer: int, arrived: Callable[[], bool], go_on: Callable[[], bool]) -> bool:
        """Returns whether the peer has come. `connect` would not notice its death or an abort."""
        pause = 0.001
        lifeline: socket.socket | None = None
        poller = select.poll()
        with contextlib.ExitStack() as held:
            while not arrived():
                time.sleep(pause)
                if not go_on():
                    return False
                pause = min(2 * pause, _LONGEST_PAUSE)
                # A port drops silent callers now and then, so only a refusal proves death.
                if lifeline is None or poller.poll(0):
                    held.close()
                    lifeline = held.enter_context(self._dial(peer))
                    poller = select.poll()
                    poller.register(lifeline, select.POLLIN)
        return True

    def mark_arrival(self, number: int) -> None:
        """Says that this rank has reached the group's monitored barrier of this number."""
        self._store.set(f"{self._place}/arrived/{self._rank}", str(number))

    def has_arrived(self, rank: int, number: int) -> bool:
        key = f"{self._place}/arrived/{rank}"
        return bool(self._store.check([key])) and int(self._store.get(key)) >= number

    def _dial(self, peer: int) -> socket.socket:
        address = self._addresses[peer]
        try:
            return socket.create_connection(_split(address), _CONNECT_SECONDS)
        except OSError as error:
            raise FailureError(f"it has died or left: {address}: {error}") from error

    def close(self) -> None:
        self._port = None
