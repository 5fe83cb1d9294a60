"""One rank of two replicas of two, which checks FSDP2's gradients against the whole batch's."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import muster.torch

dist.init_process_group("gloo")
torch.manual_seed(0)
whole, data = torch.nn.Linear(4, 5), torch.randn(3, 2, 9, 4)  # By micro-batch and shard.
model = fully_shard(copy.deepcopy(whole), mesh=init_device_mesh("cpu", (2,)))
shadow = torch.nn.Module()  # A moving average may be kept in buffers, which are then sharded too.
shadow.register_buffer("weight", model.weight.detach().clone())
with muster.torch.Replica(model, shadow) as replica:
    for step in replica.steps(4):
        weighted, held_back = divmod(step.number, 2)
        lengths = [1, 9] if weighted else [9, 9]
        for index in step.micro_batches(3):
            model.set_requires_gradient_sync(not held_back or index == step.share(3)[-1])
            loss = model(data[index, replica.shard, : lengths[replica.shard]]).square().mean()
            step.backward(loss, lengths[replica.shard]) if weighted else loss.backward()
        assert step.commit()
        whole.zero_grad()
        whole(torch.cat([data[:, 0, : lengths[0]], data[:, 1]], 1)).square().mean().backward()
        assert_close(model.weight.grad.full_tensor(), whole.weight.grad)
assert_close(shadow.weight.full_tensor(), whole.weight)
dist.destroy_process_group()
