"""The processes that train together: those that torchrun started, or just this one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed


@dataclass(frozen=True)
class Team:
    """This process's device, and its place among those that train together."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def mean(self, *values: float) -> list[float]:
        tensor = torch.tensor(values, device=self.device)
        if self.size > 1:
            distributed.all_reduce(tensor)
        return (tensor / self.size).tolist()


ALONE = Team(torch.device("cpu"))


@contextmanager
def join_team() -> Iterator[Team]:
    size = int(os.environ.get("WORLD_SIZE", "1"))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if size == 1:
        yield Team(device)
        return
    ours = not distributed.is_initialized()
    if ours:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Team(device, distributed.get_rank(), size)
        distributed.barrier()  # nobody opens the checkpoint before it is written
    finally:
        if ours:
            distributed.destroy_process_group()
