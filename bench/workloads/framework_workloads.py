"""PyTorch jobs that shard a model over ranks, or pin host memory. Each step has a new shape."""

import random
from collections.abc import Iterator

import torch
from torch import nn
from torch_workloads import DEVICE, Steps, train

WIDTH = 1024


def encoder(layers: int) -> nn.Sequential:
    with torch.device(DEVICE):
        return nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, 0.0, batch_first=True) for _ in range(layers))
        )


def loss_on_a_new_length(model: nn.Module, batch: int) -> torch.Tensor:
    inputs = torch.randn(batch, random.randint(200, 1000), WIDTH, device=DEVICE)
    return (model(inputs) - 1).square().mean()


def fsdp2() -> Steps:
    """The caller has joined a process group."""
    from torch.distributed.fsdp import fully_shard

    model = encoder(4)
    for module in (*model, model):
        fully_shard(module)
    random.seed(torch.distributed.get_rank())
    return train(model, lambda: loss_on_a_new_length(model, 16), 12)


def activation_offload() -> Steps:
    model = encoder(4)

    def loss() -> torch.Tensor:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return loss_on_a_new_length(model, 8)

    return train(model, loss, 20)


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self) -> Iterator[torch.Tensor]:
        for _ in range(60):
            side = random.randrange(160, 353, 16)
            yield torch.full((64, 3, side, side), 1 / side)


def data_loader() -> Steps:
    """Two workers make batches of images, which the loader's thread pins."""
    model = nn.Conv2d(3, 32, 7, stride=2, device=DEVICE)
    loader = torch.utils.data.DataLoader(
        Batches(), None, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    for images in loader:
        with torch.no_grad():
            result = model(images.to(DEVICE, non_blocking=True)).mean()
        yield result


WORKLOADS = {job.__name__: job for job in (fsdp2, activation_offload, data_loader)}
