"""Gives a torch worker a GPU, which it shares if the machine has too few."""

import hashlib
import os

import torch

from faults import RANK
from nccl_settings import sharing_for_nccl

os.environ |= sharing_for_nccl(RANK)
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}

DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())
BACKENDS = {"links": "muster", "group": "auto"}
torch.cuda.set_device(DEVICE)


def digest(tensors):
    values = [each.detach().double().flatten().cpu() for each in tensors]
    return hashlib.sha256(repr(torch.cat(values).tolist()).encode()).hexdigest()[:16]
