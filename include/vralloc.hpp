// The C++ interface of vralloc. It needs C++17 and no CUDA or HIP header.
// The adapters in <vralloc/> are included on their own: thrust, cccl, rmm, onnxruntime and dlpack.hpp.
#pragma once

#include <vralloc/buffer.hpp>
#include <vralloc/core.hpp>
#include <vralloc/observe.hpp>
#include <vralloc/parked.hpp>
#include <vralloc/pinned.hpp>
#include <vralloc/pool.hpp>
#include <vralloc/stream.hpp>
