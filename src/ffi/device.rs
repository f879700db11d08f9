//! Naming devices and asking about them.

use std::ffi::c_char;

use super::arguments::{Output, text, text_array, write_array, write_sized};
use super::process;
use super::status::{call, guarded};
use super::types::{
    VRALLOC_CUDA, VRALLOC_CURRENT, VRALLOC_GPU, VRALLOC_HIP, VRALLOC_HOST, VRALLOC_PINNED,
    vralloc_device, vralloc_status,
};
use crate::allocator::{Allocator, Target};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::units::{DeviceId, Kind};

#[repr(C)]
pub struct vralloc_device_info {
    pub struct_size: usize,
    pub device: vralloc_device,
    pub name: [c_char; 256],
    pub total_bytes: u64,
    pub capability_major: u32,
    pub capability_minor: u32,
    pub multiprocessors: u32,
    /// As the vendor encodes it.
    pub driver_version: u32,
    pub has_virtual_memory: bool,
}

impl vralloc_device {
    pub(super) fn target(self) -> Result<Target> {
        let index = match self.index {
            VRALLOC_CURRENT => None,
            index @ 0.. => Some(index as u32),
            _ => return Err(self.unknown()),
        };
        match (self.kind, index) {
            (VRALLOC_GPU, _) => Ok(Target::Gpu { vendor: None, index }),
            (VRALLOC_CUDA, _) => Ok(Target::Gpu { vendor: Some(Kind::Cuda), index }),
            (VRALLOC_HIP, _) => Ok(Target::Gpu { vendor: Some(Kind::Hip), index }),
            (VRALLOC_HOST, None | Some(0)) => Ok(Target::Host),
            (VRALLOC_PINNED, None | Some(0)) => Ok(Target::Pinned),
            _ => Err(self.unknown()),
        }
    }

    /// The device, if it is a GPU that has been asked for before.
    #[inline(always)]
    pub(super) fn known_gpu(self, allocator: &Allocator) -> Option<&Device> {
        let index = (self.index != VRALLOC_CURRENT).then_some(self.index as u32);
        let is_gpu = matches!(self.kind, VRALLOC_GPU | VRALLOC_CUDA | VRALLOC_HIP);
        let device = is_gpu.then(|| allocator.known_gpu(index))??;
        [VRALLOC_GPU, vralloc_device::from(device.id).kind].contains(&self.kind).then_some(device)
    }

    pub(super) fn find(self, allocator: &Allocator) -> Result<&Device> {
        allocator.device(self.target()?)
    }

    /// `None` for a device that has never been asked for. It loads no driver.
    pub(super) fn known(self, allocator: &Allocator) -> Result<Option<&Device>> {
        allocator.known_device(self.target()?)
    }

    #[cold]
    fn unknown(self) -> Error {
        let vralloc_device { kind, index } = self;
        Error::invalid_argument(format!("there is no device of kind {kind} with index {index}"))
    }
}

fn kind_number(kind: Kind) -> i32 {
    match kind {
        Kind::Cuda => VRALLOC_CUDA,
        Kind::Hip => VRALLOC_HIP,
        Kind::Host => VRALLOC_HOST,
        Kind::Pinned => VRALLOC_PINNED,
    }
}

impl From<DeviceId> for vralloc_device {
    #[inline(always)]
    fn from(id: DeviceId) -> vralloc_device {
        vralloc_device { kind: kind_number(id.kind), index: id.index as i32 }
    }
}

/// VRALLOC_CUDA or VRALLOC_HIP; VRALLOC_CUDA when there is no GPU.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_gpu_kind() -> i32 {
    let mut kind = Kind::Cuda;
    guarded(|| {
        let driver = process::allocator().and_then(Allocator::gpu_driver);
        kind = driver.map_or(kind, |driver| driver.kind());
        Ok(())
    });
    kind_number(kind)
}

#[unsafe(no_mangle)]
pub extern "C" fn vralloc_kind_is_gpu(kind: i32) -> bool {
    matches!(kind, VRALLOC_GPU | VRALLOC_CUDA | VRALLOC_HIP)
}

fn device_count(allocator: &Allocator, kind: i32) -> Result<u32> {
    let first = vralloc_device { kind, index: 0 }.find(allocator);
    match first {
        Ok(device) if vralloc_kind_is_gpu(kind) => Ok(device.driver.device_count()),
        Ok(_) => Ok(1),
        Err(error) if error.kind() == ErrorKind::NoDevice => Ok(0),
        Err(error) => Err(error),
    }
}

/// The number of devices of a kind: 0, and no error, when there are none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_device_count(kind: i32, count: *mut i32) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the header's contract.
        unsafe { Output::new(count, "count") }?.set(device_count(allocator, kind)? as i32)
    })
}

/// Reads "gpu", "gpu:1", "host" or "pinned". "cuda:1" and "hip:1" both mean "gpu:1". It touches
/// no driver, so the device need not exist.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_device_parse(
    name: *const c_char,
    out: *mut vralloc_device,
) -> vralloc_status {
    guarded(|| {
        // SAFETY: the header's contract.
        let (name, out) = unsafe { (text(name, "name")?, Output::new(out, "out")?) };
        let (kind, index) = match name.parse()? {
            Target::Gpu { index, .. } => {
                (VRALLOC_GPU, index.map_or(VRALLOC_CURRENT, |index| index as i32))
            }
            Target::Host => (VRALLOC_HOST, 0),
            Target::Pinned => (VRALLOC_PINNED, 0),
        };
        out.set(vralloc_device { kind, index })
    })
}

/// A device's properties. It creates no context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_device_info_get(
    device: vralloc_device,
    out: *mut vralloc_device_info,
) -> vralloc_status {
    let describe = |Device { id, properties, .. }: &Device| vralloc_device_info {
        struct_size: 0,
        device: (*id).into(),
        name: text_array(&properties.name),
        total_bytes: properties.total_bytes,
        capability_major: properties.capability.0,
        capability_minor: properties.capability.1,
        multiprocessors: properties.multiprocessors,
        driver_version: properties.driver_version,
        has_virtual_memory: properties.has_virtual_memory,
    };
    // SAFETY: the header's contract.
    call(|allocator| unsafe { write_sized(out, || device.find(allocator).map(describe)) })
}

/// Free and total memory as the driver sees them, so vralloc's cache counts as used. It creates
/// the device's context if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_device_memory_get(
    device: vralloc_device,
    free_bytes: *mut usize,
    total_bytes: *mut usize,
) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the header's contract.
        let (free, total) = unsafe {
            (Output::new(free_bytes, "free_bytes")?, Output::new(total_bytes, "total_bytes")?)
        };
        let memory = device.find(allocator)?.memory_info()?;
        free.set(memory.free as usize).and(total.set(memory.total as usize))
    })
}

/// Writes the number of GPUs, N, and unless `matrix` is NULL the N*N matrix in which
/// `matrix[i * N + j]` says whether GPU i can access the memory of GPU j. The diagonal is true.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vralloc_peer_matrix_get(
    matrix: *mut bool,
    capacity: usize,
    count: *mut i32,
) -> vralloc_status {
    call(|allocator| {
        // SAFETY: the header's contract.
        let count = unsafe { Output::new(count, "count") }?;
        let gpus = device_count(allocator, VRALLOC_GPU)?;
        let pairs = (0..gpus).flat_map(|device| (0..gpus).map(move |peer| (device, peer)));
        let cells = pairs.map(|(device, peer)| {
            Ok(device == peer || allocator.gpu_driver()?.can_access_peer(device, peer)?)
        });
        let cells = cells.collect::<Result<Vec<bool>>>()?;
        // SAFETY: the header's contract.
        unsafe { write_array(&cells, matrix, capacity) }?;
        count.set(gpus as i32)
    })
}

/// Lets `device` use the blocks of `owner`, old and future. The driver's own call for peer access
/// does not cover blocks on pages.
#[unsafe(no_mangle)]
pub extern "C" fn vralloc_peer_enable(
    device: vralloc_device,
    owner: vralloc_device,
) -> vralloc_status {
    call(|allocator| {
        if !vralloc_kind_is_gpu(device.kind) || !vralloc_kind_is_gpu(owner.kind) {
            return Err(Error::invalid_argument("only GPUs have peers"));
        }
        let (device, owner) = (device.find(allocator)?, owner.find(allocator)?);
        if device.id == owner.id { Ok(()) } else { owner.open_to(device) }
    })
}
