//! What a CUDA device is, and which kind of page it accepts.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

use cudarc::driver::sys::{
    CUdevice_attribute as Attribute, CUmemAllocationGranularity_flags, CUmemAllocationHandleType,
    CUmemAllocationProp, CUmemAllocationProp_st__bindgen_ty_1, CUmemAllocationType, CUmemLocation,
    CUmemLocationType, CUresult,
};
use parking_lot::Mutex;

use super::CudaDriver;
use super::api::Api;
use crate::driver::vendor::device_name;
use crate::driver::{PageHandle, Properties};
use crate::error::{Error, Result};
use crate::units::GRANULE;

const EXPORTABLE: u8 = 1;
const RDMA_CAPABLE: u8 = 2;

pub struct Device {
    /// The primary context, once we have retained it.
    pub primary: AtomicUsize,
    pub retaining: Mutex<()>,
    page_features: AtomicU8,
}

impl Device {
    pub fn new(api: &Api, device: u32) -> Device {
        let feature = |bit, which| match attribute(api, device, which) {
            0 => 0,
            _ => bit,
        };
        let exportable = feature(
            EXPORTABLE,
            Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
        );
        let rdma_capable = feature(
            RDMA_CAPABLE,
            Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
        );
        Device {
            primary: AtomicUsize::new(0),
            retaining: Mutex::new(()),
            page_features: AtomicU8::new(exportable | rdma_capable),
        }
    }

    /// The rarer need goes first.
    pub fn drop_page_feature(&self) -> bool {
        let drop =
            |feature: u8| self.page_features.fetch_and(!feature, Ordering::Relaxed) & feature != 0;
        drop(RDMA_CAPABLE) || drop(EXPORTABLE)
    }
}

/// Zero where the driver does not know the attribute.
fn attribute(api: &Api, device: u32, which: Attribute) -> u32 {
    let value = api.get(|api, out| api.cuDeviceGetAttribute(out, which, device as i32));
    value.unwrap_or(0) as u32
}

pub fn location(device: u32) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device as i32 }
}

/// The NUMA node nearest to the device. A machine without NUMA reports -1, and accepts 0.
fn host_location(api: &Api, device: u32) -> CUmemLocation {
    let node = attribute(api, device, Attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID) as i32;
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA, id: node.max(0) }
}

/// Some containers refuse every node by name. From CUDA 13 on, the driver can choose instead.
const ANYWHERE_ON_HOST: CUmemLocation =
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST, id: 0 };

pub fn create_host_page(api: &Api, device: u32, bytes: u64) -> Result<PageHandle> {
    let create = |location| {
        let kind = CUmemAllocationProp { location, ..page_kind(device, 0) };
        api.get(|api, page| api.cuMemCreate(page, bytes, &kind, 0)).map(PageHandle)
    };
    create(host_location(api, device)).or_else(|first| create(ANYWHERE_ON_HOST).or(Err(first)))
}

fn page_kind(device: u32, features: u8) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: match features & EXPORTABLE {
            0 => CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            _ => CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        },
        location: location(device),
        win32HandleMetaData: std::ptr::null_mut(),
        allocFlags: CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: u8::from(features & RDMA_CAPABLE != 0),
            usage: 0,
            reserved: [0; 4],
        },
    }
}

impl CudaDriver {
    pub(super) fn device(&self, device: u32) -> Result<&Device> {
        self.devices
            .get(device as usize)
            .ok_or_else(|| Error::invalid_argument(format!("there is no gpu:{device}")))
    }

    pub(super) fn describe_device(&self, device: u32) -> Result<Properties> {
        self.device(device)?;
        let api = &self.api;
        let attribute = |which| attribute(api, device, which);
        let mut name = [0; 256];
        api.check(api.cuDeviceGetName(name.as_mut_ptr(), name.len() as i32, device as i32))?;
        let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let has_virtual_memory =
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED) != 0
                && api
                    .get(|api, out| {
                        api.cuMemGetAllocationGranularity(out, &page_kind(device, 0), minimum)
                    })
                    .is_ok_and(|granularity| GRANULE.is_multiple_of(granularity));
        let driver_version = api.get(|api, out| api.cuDriverGetVersion(out))? as u32;
        Ok(Properties {
            name: device_name(&name),
            total_bytes: api.get(|api, out| api.cuDeviceTotalMem_v2(out, device as i32))?,
            capability: (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            ),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
            driver_version,
            knows_host_pages: driver_version >= 12020,
            has_virtual_memory,
            prefers_pages: has_virtual_memory,
            uuid: api
                .get(|api, out| api.cuDeviceGetUuid_v2(out, device as i32))
                .map_or(0, u128::from_be_bytes),
        })
    }

    /// Some virtualised drivers advertise a feature and then refuse it, so a refusal is answered
    /// with fewer features, and whatever works is remembered.
    pub(super) fn create_best_page(&self, device: u32, bytes: u64) -> Result<PageHandle> {
        const REFUSALS: [CUresult; 4] = [
            CUresult::CUDA_ERROR_INVALID_VALUE,
            CUresult::CUDA_ERROR_INVALID_DEVICE,
            CUresult::CUDA_ERROR_NOT_PERMITTED,
            CUresult::CUDA_ERROR_NOT_SUPPORTED,
        ];
        let remembered = &self.device(device)?.page_features;
        let wanted = remembered.load(Ordering::Relaxed);
        let mut features = wanted;
        loop {
            let mut page = 0;
            let kind = page_kind(device, features);
            let status = self.api.cuMemCreate(&mut page, bytes, &kind, 0);
            if features == 0 || !REFUSALS.into_iter().any(|refusal| status.is(refusal)) {
                self.api.check(status)?;
                remembered.store(features, Ordering::Relaxed);
                return Ok(PageHandle(page));
            }
            // The next smaller subset of `wanted`.
            features = (features - 1) & wanted;
        }
    }
}
