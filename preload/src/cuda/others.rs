//! The CUDA calls that take memory around the cache. They get it back before they fail.

use super::driver::Cuda;
use crate::hook::wrapped_hooks;

wrapped_hooks! { crate::cuda::driver::LIBRARY, &Cuda;
    pass_allocation cuArrayCreate_v2(out, shape) since 3020;
    pass_allocation cuArray3DCreate_v2(out, shape) since 3020;
    pass_allocation cuMipmappedArrayCreate(out, shape, levels) since 5000;

    with_room cuMemHostRegister_v2(address, bytes, flags) since 6050;
    with_room cuCtxSetLimit(limit, value) since 3010;
    with_room cuStreamCreate(out, flags) since 2000;
    with_room cuStreamCreateWithPriority(out, flags, priority) since 5050;
    with_room cuModuleLoad(out, path) since 2000;
    with_room cuModuleLoadData(out, image) since 2000;
    with_room cuModuleLoadDataEx(out, image, count, options, values) since 2010;
    with_room cuModuleLoadFatBinary(out, image) since 2000;
    with_room cuModuleGetFunction(out, module, name) since 2000;
    with_room cuLibraryGetModule(out, library) since 12000;
    with_room cuKernelGetFunction(out, kernel) since 12000;
    with_room cuFuncLoad(function) since 12040;
    with_room cuGraphInstantiateWithFlags(out, graph, flags) since 11040;
    with_room cuGraphInstantiateWithParams(out, graph, parameters) since 12000;
    with_room cuGraphInstantiateWithParams_ptsz(out, graph, parameters) since 12000;

    // A launch loads its kernel, grows the threads' stacks or backs a graph's allocations.
    with_room cuGraphLaunch(graph, stream) since 10000;
    with_room cuGraphLaunch_ptsz(graph, stream) since 10000;
    with_room cuLaunchKernel(kernel, gx, gy, gz, bx, by, bz, shared, stream, values, extra)
        since 4000;
    with_room cuLaunchKernel_ptsz(kernel, gx, gy, gz, bx, by, bz, shared, stream, values, extra)
        since 7000;
    with_room cuLaunchCooperativeKernel(kernel, gx, gy, gz, bx, by, bz, shared, stream, values)
        since 9000;
    with_room cuLaunchCooperativeKernel_ptsz(kernel, gx, gy, gz, bx, by, bz, shared, stream, values)
        since 9000;
    with_room cuLaunchKernelEx(shape, kernel, values, extra) since 11060;
    with_room cuLaunchKernelEx_ptsz(shape, kernel, values, extra) since 11060;
}
