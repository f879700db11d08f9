//! Which processes use a GPU, from NVIDIA's management library. Some containers lack it.
#![allow(non_snake_case)]

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::driver::GpuUser;
use crate::driver::vendor::{Library, Status, function_table};

const MOST_PROCESSES: usize = 256;
/// What the library reports when it may not tell a process's size.
const UNKNOWN_SIZE: u64 = u64::MAX;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ProcessInfo {
    id: u32,
    bytes: u64,
}

function_table! {
    required {
        fn nvmlInit_v2();
        fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, device: &mut *mut c_void);
        fn nvmlDeviceGetComputeRunningProcesses(device: *mut c_void, count: &mut u32,
            list: *mut ProcessInfo);
    }
    optional {}
}

pub(super) fn on_gpu(uuid: u128) -> Option<Vec<GpuUser>> {
    static API: OnceLock<Option<Api>> = OnceLock::new();
    let api = API.get_or_init(load).as_ref()?;
    let (name, mut device) = (CString::new(name_of(uuid)).ok()?, null_mut());
    succeeded(api.nvmlDeviceGetHandleByUUID(name.as_ptr(), &mut device))?;
    let (mut list, mut count) = ([ProcessInfo::default(); MOST_PROCESSES], MOST_PROCESSES as u32);
    succeeded(api.nvmlDeviceGetComputeRunningProcesses(device, &mut count, list.as_mut_ptr()))?;
    let sized = list.iter().take(count as usize).filter(|process| process.bytes != UNKNOWN_SIZE);
    Some(sized.map(|process| GpuUser { process_id: process.id, bytes: process.bytes }).collect())
}

fn load() -> Option<Api> {
    let api = Api::resolve(&Library::open(&[c"libnvidia-ml.so.1"]).ok()?).ok()?;
    succeeded(api.nvmlInit_v2()).map(|()| api)
}

fn succeeded(status: Status) -> Option<()> {
    (status.code == 0).then_some(())
}

fn name_of(uuid: u128) -> String {
    let hex = format!("{uuid:032x}");
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}
