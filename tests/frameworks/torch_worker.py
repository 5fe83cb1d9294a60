"""One rank that trains a torch model with lazy optimizer state, BatchNorm and a data loader."""

import hashlib

import torch

import muster

torch.set_num_threads(1)
job = muster.init()
communicator = job.communicator()
parameter = torch.nn.Parameter(torch.ones(2, 3))
communicator.allreduce(parameter)
assert parameter.sum() == 12
for bad, text in [
    (torch.ones(2, 3).T, "contiguous"),
    (torch.ones(1, dtype=torch.bool), "bool"),
]:
    try:
        communicator.allreduce(bad)
    except ValueError as error:
        assert text in str(error), error
    else:
        raise AssertionError(text)

torch.manual_seed(job.rank)
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
if job.rank == 0:  # So that the other heals to a state with parts that it does not have yet.
    model(torch.randn(8, 3)).sum().backward()
    optimizer.step()


def save():
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def load(state):
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


loader = torch.utils.data.DataLoader(
    torch.randn(64, 3), 8, num_workers=1, multiprocessing_context="fork"
)
replica = muster.Replica((save, load), buffers=dict(model.named_buffers()), hash_interval=1)
for step in replica.steps(3):
    optimizer.zero_grad()
    model(next(iter(loader))).square().mean().backward()
    for each in model.parameters():
        step.allreduce(each.grad)
    assert step.commit()
    optimizer.step()

tensors = [*model.state_dict().values(), *(each["exp_avg"] for each in optimizer.state.values())]
print(hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest())
