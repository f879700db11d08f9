"""Two jobs whose data grows and shrinks as they run, and a command that records both.

    python adaptive_workloads.py FOLDER

Writes FOLDER/NAME.csv.xz and FOLDER/NAME.json for each. They belong in bench/traces/extra.
"""

import argparse
import itertools
import math
import multiprocessing
import random
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from extra_workloads import Job, plain_rows, record_torch, save
from torch.nn import functional

DEVICE = "cuda"


def splat_fit(points: int = 400_000, steps: int = 280, side: int = 1024) -> Job:
    """Fits a cloud of coloured points to views of a scene, as Gaussian splatting does. Each view sees another part
    of it, and every 20 steps points are pruned and cloned, so the parameters and the optimiser's state grow."""
    widths = {"place": 3, "radius": 1, "opacity": 1, "colour": 48}
    cloud = {name: torch.randn(points, width, device=DEVICE, requires_grad=True) for name, width in widths.items()}
    moments = {name: [torch.zeros_like(values) for _ in range(2)] for name, values in cloud.items()}

    def render(direction: torch.Tensor, nearest: float) -> torch.Tensor:
        seen = ((cloud["place"].detach() * direction).sum(1) > nearest).nonzero()[:, 0]
        place, radius, opacity, colour = (values.index_select(0, seen) for values in cloud.values())
        colour = (colour.view(-1, 16, 3) * direction).sum(1).sigmoid()
        # One fragment for each pixel that a point covers.
        owner = torch.repeat_interleave((radius.detach()[:, 0].exp() * 4).clamp(1, 32).long())
        centre = place[:, :2].sigmoid().index_select(0, owner) * side
        pixel = (centre.detach() + torch.randn_like(centre)).clamp(0, side - 1).long()
        spread = (centre - pixel).square().sum(1, keepdim=True) * (-radius).exp().index_select(0, owner)
        light = (-spread).exp() * (opacity.sigmoid() * colour).index_select(0, owner)
        return torch.zeros(side * side, 3, device=DEVICE).index_add(0, pixel[:, 0] * side + pixel[:, 1], light)

    def descend(name: str) -> None:
        values, (mean, square) = cloud[name], moments[name]
        assert values.grad is not None
        mean.lerp_(values.grad, 0.1)
        square.lerp_(values.grad.square(), 0.001)
        values.detach().addcdiv_(mean, square.sqrt().add_(1e-8), value=-1e-3)
        values.grad = None

    def densify() -> None:
        count = len(cloud["place"])
        opaque = cloud["opacity"].detach()[:, 0].argsort(descending=True)[: int(count * random.uniform(0.9, 0.98))]
        strained = moments["place"][1].sum(1).argsort(descending=True)[: int(count * random.uniform(0.15, 0.35))]
        for name, values in cloud.items():
            cloud[name] = torch.cat([values.detach()[opaque], values.detach()[strained]]).requires_grad_()
            moments[name] = [functional.pad(each[opaque], (0, 0, 0, len(strained))) for each in moments[name]]

    for step in range(1, steps + 1):
        direction = functional.normalize(torch.randn(3, device=DEVICE), dim=0)
        (render(direction, random.uniform(-0.5, 1.5)) - 0.5).abs().mean().backward()
        for name in widths:
            descend(name)
        if step % 20 == 0:
            densify()
        yield


def adaptive_mesh(finest: int = 176, steps: int = 60, tiles: int = 5) -> Job:
    """Five fields diffuse on a mesh of patches that follows a blast wave. Patches near the front are refined and
    those behind it coarsened, so a hundred arrays of unlike sizes are replaced in no fixed order."""
    centres = list(itertools.product([(index + 0.5) / tiles for index in range(tiles)], repeat=3))

    def level(centre: tuple[float, ...], step: int) -> int:
        front = 0.05 + 0.9 * step / steps
        return min(3, int(abs(math.dist(centre, (0.3, 0.4, 0.35)) - front) * 12))

    def shape(coarseness: int) -> list[int]:
        """A patch is trimmed to the cells that need it."""
        return [max(4, int(finest * random.uniform(0.6, 1)) >> coarseness) for _ in range(3)]

    def advance(patch: torch.Tensor) -> None:
        with_ghosts = functional.pad(patch, (1,) * 6, mode="replicate")
        change = torch.zeros_like(patch)
        for axis in (2, 3, 4):
            inner = [slice(None) if each in (0, 1, axis) else slice(1, -1) for each in range(5)]
            change += with_ghosts[tuple(inner)].diff(dim=axis).diff(dim=axis)
        patch.add_(change, alpha=0.1)

    levels = {centre: level(centre, 0) for centre in centres}
    patches = {centre: torch.rand(1, 5, *shape(levels[centre]), device=DEVICE) for centre in centres}
    for step in range(1, steps + 1):
        for patch in patches.values():
            advance(patch)
        del patch
        if step % 3 == 0:
            moved = {centre: new for centre in centres if (new := level(centre, step)) != levels[centre]}
            # The old mesh stays whole until the new one is filled from it.
            patches |= {
                centre: functional.interpolate(patches[centre], shape(new), mode="trilinear")
                for centre, new in moved.items()
            }
            levels |= moved
        if step % 15 == 0:
            torch.cat([patch[0, 0].flatten() for patch in patches.values()]).std().item()
        yield


WORKLOADS: dict[str, Callable[[], Job]] = {"splat_fit": splat_fit, "adaptive_mesh": adaptive_mesh}


def record(name: str, folder: Path) -> None:
    random.seed(0)
    seconds, events = record_torch(WORKLOADS[name]())
    save(folder, name, seconds, plain_rows(events))
    print(f"{name}: {seconds:.1f} s, {len(events):,} events, {torch.cuda.max_memory_allocated() >> 20:,} MiB live")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    failed = []
    for name in WORKLOADS:
        # Each starts from an empty allocator, and forking saves importing PyTorch again.
        process = multiprocessing.get_context("fork").Process(target=record, args=(name, folder))
        process.start()
        process.join()
        if process.exitcode:
            failed.append(name)
    if failed:
        sys.exit(f"error: could not record {', '.join(failed)}")


if __name__ == "__main__":
    main()
