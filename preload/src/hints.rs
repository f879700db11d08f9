//! Tells the user of `vralloc run` when a framework keeps a pool of its own, so that the preload sees
//! only that pool grow, and which setting would change that.

#![deny(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::{linker, process};

/// Set by `vralloc run`.
const SWITCH: &str = "VRALLOC_RUN_HINTS";

const TORCH: &str = "/libc10_cuda.so";
const TORCH_SHIM: &str = "/libvralloc_torch";
const NO_TORCH_SHIM: &str = "PyTorch keeps a pool of its own despite VRALLOC_TORCH, which works \
    through an adapter that must be built for this very PyTorch. For Python, install the vralloc \
    package beside it. For C++, link the program to vralloc::torch, or preload the \
    libvralloc_torch.so which that target builds";

struct Framework {
    /// A part of the path of one of its libraries.
    library: &'static str,
    /// The hint is not needed if one of these variables holds that text.
    settings: &'static [(&'static str, &'static str)],
    hint: &'static str,
}

const FRAMEWORKS: [Framework; 5] = [
    Framework {
        library: TORCH,
        settings: &[
            ("PYTORCH_NO_CUDA_MEMORY_CACHING", ""),
            ("PYTORCH_ALLOC_CONF", "cudamallocasync"),
            ("PYTORCH_CUDA_ALLOC_CONF", "cudamallocasync"),
        ],
        hint: "PyTorch keeps a pool of its own. To put it on vralloc, install the Python package \
               and set VRALLOC_TORCH=1, link a C++ program to vralloc::torch, or else set \
               PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync",
    },
    Framework {
        library: "/xla_cuda_plugin.so",
        settings: &[
            ("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async"),
            ("XLA_PYTHON_CLIENT_ALLOCATOR", "platform"),
        ],
        hint: "JAX keeps a pool of its own. To put it on vralloc, use vralloc run --jax",
    },
    Framework {
        library: "/libtensorflow_framework.so",
        settings: &[("TF_GPU_ALLOCATOR", "cuda_malloc")],
        hint: "TensorFlow keeps a pool of its own. To put it on vralloc, set \
               TF_GPU_ALLOCATOR=cuda_malloc_async",
    },
    Framework {
        library: "/libonnxruntime_providers_cuda.so",
        settings: &[],
        hint: "ONNX Runtime keeps an arena of its own for each session, unless the program has \
               chosen another allocator. To put it on vralloc, use vralloc::onnxruntime in C++ or \
               vralloc.onnxruntime in Python",
    },
    Framework {
        library: "/cupy/cuda/memory.",
        settings: &[],
        hint: "CuPy keeps a pool of its own, unless the program has chosen another allocator. To \
               put it on vralloc, call vralloc.cupy.install() from the Python package",
    },
];

fn holds(variable: &str, text: &str) -> bool {
    let value = std::env::var(variable).unwrap_or_default().trim().to_ascii_lowercase();
    value.contains(text) && !["", "0", "false", "no", "off"].contains(&value.as_str())
}

fn hint_for(framework: &Framework) -> Option<&'static str> {
    match framework.library {
        TORCH if linker::is_loaded(TORCH_SHIM) => None,
        TORCH if holds("VRALLOC_TORCH", "") => Some(NO_TORCH_SHIM),
        _ => Some(framework.hint),
    }
}

/// For each allocation that could be such a pool's. A look at the loaded libraries is slow, so it
/// comes ever more seldom.
pub fn note_allocation() {
    static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
    static WAS_SEEN: [AtomicBool; FRAMEWORKS.len()] = [const { AtomicBool::new(false) }; _];
    let count = ALLOCATIONS.fetch_add(1, Relaxed) + 1;
    if !count.is_power_of_two() || std::env::var_os(SWITCH).is_none_or(|switch| switch != "1") {
        return;
    }
    for (framework, was_seen) in FRAMEWORKS.iter().zip(&WAS_SEEN) {
        if linker::is_loaded(framework.library)
            && !was_seen.swap(true, Relaxed)
            && !framework.settings.iter().any(|&(variable, text)| holds(variable, text))
            && let Some(hint) = hint_for(framework)
        {
            process::say(format_args!("{hint}. (--no-hints turns this off.)"));
        }
    }
}
