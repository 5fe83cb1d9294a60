"""The buffers that a forward pass changes, such as BatchNorm's statistics."""

import itertools
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from muster._arrays import to_bytes
from muster._errors import FailureError
from muster._step import Step
from muster.torch._shards import is_sharded, local, sharded_as


class _Copy:
    """Room for tensors on their own devices, which reaches the host in one copy for each device."""

    def __init__(self, tensors: list[Tensor], pinned: bool = False) -> None:
        # Each starts at a multiple of 16 bytes, the longest element.
        words = [2 * -(-each.numel() * each.element_size() // 16) for each in tensors]
        starts = [0, *itertools.accumulate(words)]
        self.host = torch.zeros(starts[-1], dtype=torch.int64, device="cpu", pin_memory=pinned)
        self.parts: list[Tensor] = []
        self._mirrors: list[tuple[Tensor, Tensor]] = []  # A part of `host`, and a device's copy.
        for run in _runs([each.device for each in tensors]):
            on_host = self.host[starts[run.start] : starts[run.stop]]
            flat = on_host
            if not tensors[run.start].is_cpu:
                flat = torch.zeros_like(on_host, device=tensors[run.start].device)
                self._mirrors.append((on_host, flat))
            for each, part in zip(tensors[run], flat.split(words[run]), strict=True):
                self.parts.append(part.view(each.dtype)[: each.numel()].view(each.shape))
        # One kernel can copy tensors of one type.
        self._runs = _runs([(each.device, each.dtype) for each in tensors])

    @torch.no_grad()
    def read(self, tensors: list[Tensor]) -> None:
        for run in self._runs:
            torch._foreach_copy_(self.parts[run], tensors[run])

    @torch.no_grad()
    def write(self, tensors: list[Tensor]) -> None:
        for run in self._runs:
            torch._foreach_copy_(tensors[run], self.parts[run])

    def to_host(self) -> None:
        for on_host, flat in self._mirrors:
            on_host.copy_(flat, non_blocking=True)

    def to_devices(self) -> None:
        for on_host, flat in self._mirrors:
            flat.copy_(on_host, non_blocking=True)

    def mark(self) -> list[torch.Event]:
        """Once these have passed, the copies so far have ended, and `host` may be used."""
        devices = dict.fromkeys(flat.device for _, flat in self._mirrors)
        return [torch.accelerator.current_stream(each).record_event() for each in devices]


def _runs(keys: list[object]) -> list[slice]:
    lengths = (len(list(run)) for _, run in itertools.groupby(keys))
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(lengths)])))


class Buffers:
    """Puts them back when a step does not commit, and makes them one member's if it does."""

    def __init__(
        self,
        names: Mapping[tuple[nn.Module, str], str],
        devices: Iterable[torch.device],
        exact: bool,
    ) -> None:
        found = [(module._buffers[key], name, module, key) for (module, key), name in names.items()]
        dense = [each for each in found if getattr(each[0], "layout", None) == torch.strided]
        dense.sort(key=lambda each: (str(getattr(each[0], "dtype", "")), each[1]))
        # Not the tensors, since a module may replace those.
        self._places = {(module, key): name for _, name, module, key in dense}
        self._exact = exact and bool(dense)
        self.on_device = not all(each.is_cpu for each in self._live())
        self._copied: list[torch.Event] | None = None  # While the members are agreeing.
        self._at_loop = _Copy([])
        self._before = self._after = _Copy([])
        self._in_step = self._is_first = self._has_first = False
        self._events = {each: torch.Event(each) for each in set(devices) if each.type != "cpu"}

    def _live(self) -> list[Tensor]:
        buffers = (module._buffers[name] for module, name in self._places)
        return [local(each) if is_sharded(each) else each for each in buffers]

    def _unversioned(self) -> list[Tensor]:
        """Writing to these leaves a graph valid that the program holds for a later loop."""
        return [each.data for each in self._checked()]

    def _checked(self) -> list[Tensor]:
        live = self._live()
        for name, now, before in zip(self._places.values(), live, self._before.parts, strict=True):
            if now is None or now.shape != before.shape or now.dtype != before.dtype:
                raise FailureError(
                    f"the buffer {name!r} changed its shape or type during a step; give it its "
                    "final ones before the loop, or register it with persistent=False"
                )
        return live

    def remember(self) -> None:
        if self._places and not self._before.parts:
            self._before, self._after = _Copy(self._live()), _Copy(self._live(), self.on_device)
        if self._places:
            self._before.read(self._checked())
        for device, event in self._events.items():
            event.record(torch.accelerator.current_stream(device))
        self._in_step, self._has_first = True, False

    def begin_loop(self) -> None:
        """In exact mode all micro-batches start from these buffers, and the first one's count."""
        if self._exact:
            if not self._at_loop.parts:
                self._at_loop = _Copy(self._live())
            self._at_loop.read(self._checked())

    def end_micro_batch(self, index: int) -> None:
        if self._exact:
            if index == 0:
                self._after.read(self._checked())
                self._has_first = True
            self._at_loop.write(self._unversioned())

    def end_phase(self, step: Step, is_first: bool) -> None:
        """A later loop must start from the same buffers on all members too."""
        if self._exact:
            if self._has_first:
                self._after.write(self._unversioned())
            self.start_agreeing(step, is_first)
            self.agree(step)
            if not step._call_failed:
                self.apply()
        self._has_first = False

    def check_unchanged(self) -> None:
        """For an exact step that has no loop over micro-batches."""
        live = self._checked() if self._exact else []
        for name, now, before in zip(self._places.values(), live, self._before.parts, strict=False):
            if to_bytes(now) != to_bytes(before):
                raise FailureError(
                    f"the buffer {name!r} changes in the forward pass, so exact mode needs a loop "
                    "over step.micro_batches() or step.batches()"
                )

    def stand_ins(self) -> dict[int, Tensor] | None:
        """During a step, each buffer's value as of the last commit, by the buffer's `id`."""
        if not self._in_step:
            return None
        for event in self._events.values():  # The caller's stream may not be the program's.
            event.synchronize()
        live = (module._buffers[name] for module, name in self._places)
        return {
            id(now): sharded_as(now, before) if is_sharded(now) else before
            for now, before in zip(live, self._before.parts, strict=True)
        }

    def restore(self) -> None:
        if self._places:
            self._before.write(self._checked())
        self._in_step = False

    def start_agreeing(self, step: Step, is_first: bool) -> None:
        """All are to get the buffers of the member that `is_first`. It waits for no device."""
        self._copied = None
        if not self._places:
            return
        self._is_first = is_first and not step.learner
        if self._is_first:
            self._after.read(self._checked())
        if step.members > 1 or step._has_learners:
            if self._is_first:
                self._after.to_host()
            self._copied = self._after.mark()

    def agree(self, step: Step) -> None:
        """With zeros from all the others, a sum has the bits of the first member."""
        if self._copied is None:
            return
        for event in self._copied:
            event.synchronize()
        if not self._is_first:
            self._after.host.zero_()
        step.allreduce(self._after.host)

    def apply(self) -> None:
        if self._places:
            if not self._is_first:
                self._after.to_devices()
            self._after.write(self._unversioned() if self._exact else self._live())
