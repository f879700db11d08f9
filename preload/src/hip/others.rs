//! The HIP calls that take memory around the cache. They get it back before they fail.

use super::runtime::Hip;
use crate::hook::wrapped_hooks;

wrapped_hooks! { crate::hip::runtime::LIBRARY, &Hip;
    pass_allocation hipExtMallocWithFlags(out, bytes, flags);
    pass_allocation hipMallocPitch(out, pitch, width, height);
    pass_allocation hipMemAllocPitch(out, pitch, width, height, element);
    pass_allocation hipMallocManaged(out, bytes, flags);
    pass_allocation hipMemCreate(out, bytes, properties, flags);
    pass_allocation hipMallocArray(out, format, width, height, flags);
    pass_allocation hipArrayCreate(out, shape);
    pass_allocation hipArray3DCreate(out, shape);

    with_room hipHostRegister(address, bytes, flags);
    with_room hipModuleLoad(out, path);
    with_room hipModuleLoadData(out, image);
}
