"""The allocators that are compared."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Allocator:
    name: str
    label: str
    program: str  # a file of harness/allocators/
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def is_peer(self) -> bool:
        return self.program != "vralloc"

    @property
    def can_start_afresh(self) -> bool:
        """Without a new process. The arena cannot take the whole card a second time."""
        return self.is_peer and self.name != "rmm-arena"


DEVICE = (
    Allocator("vralloc", "vralloc attached", "vralloc"),
    Allocator("vralloc-plain", "vralloc ordinary", "vralloc"),
    Allocator("vralloc-announcing", "vralloc announcing", "vralloc"),
    Allocator("torch", "PyTorch", "torch"),
    Allocator("expandable", "PyTorch expandable", "torch", {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}),
    Allocator("async", "cudaMallocAsync", "cuda"),
    Allocator("rmm-pool", "RMM pool", "rmm"),
    Allocator("cub", "CUB", "cub"),
    Allocator("malloc", "cudaMalloc", "cuda"),
    # It takes the whole card, so it goes last: the driver wipes that while the next processes start.
    Allocator("rmm-arena", "RMM arena", "rmm"),
)
PINNED = (
    Allocator("vralloc-pinned", "vralloc", "vralloc"),
    Allocator("malloc-host", "cudaMallocHost", "cuda"),
)
# The program of `async`, started by `vralloc run`.
PRELOADED = Allocator("async-preloaded", "cudaMallocAsync under vralloc", "cuda")
ALLOCATORS = {allocator.name: allocator for allocator in (*DEVICE, *PINNED, PRELOADED)}
PYTORCH = ("torch", "expandable")
# The peers that are tightest or fastest on the traces. Not for `churn`, where the fastest is RMM's arena.
ALLOCATOR_GROUPS = {"rivals": ["vralloc", "vralloc-plain", *PYTORCH, "async", "rmm-pool"]}
