"""Reports PyTorch's allocator settings that have no effect under vralloc."""

import os
import re
import warnings

_HONOURED = ("backend", "expandable_segments", "per_process_memory_fraction")
_NCCL_HOOKS = ("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK")


def from_environment() -> str:
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")


def is_expandable(settings: str) -> bool:
    return bool(re.search(r"expandable_segments\s*:\s*True", settings))


def warn_of_ignored() -> None:
    """Only of those in the environment. The ones that a framework sets as it runs are not the user's to change."""
    names = re.findall(r"(\w+)\s*:", re.sub(r"\[.*?\]", "", from_environment()))
    # PyTorch's pinned allocator reads its settings as ever.
    ignored = [name for name in names if name not in _HONOURED and not name.startswith("pinned_")]
    if ignored:
        warnings.warn(f"vralloc ignores these allocator settings of PyTorch: {', '.join(ignored)}", stacklevel=4)


def disable_nccl_registration() -> None:
    """NCCL would keep using the pages that were under a buffer when it was registered.

    In a graph it can also hang, if one rank's buffer spans two pages and another's does not.
    """
    if os.environ.setdefault("NCCL_GRAPH_REGISTER", "0").strip() != "0":
        warnings.warn(
            "with NCCL_GRAPH_REGISTER on, a graphed collective can hang unless its tensors were allocated "
            "in a capture or a MemPool, since vralloc keeps all others on pages",
            stacklevel=3,
        )
    for name in _NCCL_HOOKS:
        if os.environ.get(name, "0").lower() not in ("", "0", "n", "no", "f", "false"):
            os.environ[name] = "0"
            warnings.warn(f"vralloc ignores {name}, since it moves pages; register a MemPool instead", stacklevel=3)
