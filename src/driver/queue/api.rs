//! The calls of both vendors that queue work. A library has one vendor's half of them.
//! Graphs are pointers there, and integers of that size here.
#![allow(non_snake_case)]

use std::ffi::{c_char, c_void};

use cudarc::driver::sys::{CUcontext, CUdeviceptr, CUstream};

use crate::driver::vendor::{Library, Status, function_table};

type HostFunction = unsafe extern "C" fn(*mut c_void);

function_table! {
    required {}
    optional {
        fn cuGetErrorName(code: u32, name: &mut *const c_char);
        fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, bytes: u64, stream: CUstream);
        fn cuMemcpyPeerAsync(to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr,
            from_context: CUcontext, bytes: u64, stream: CUstream);
        fn cuLaunchHostFunc(stream: CUstream, function: HostFunction, payload: *mut c_void);
        fn cuStreamSynchronize(stream: CUstream);
        fn cuStreamBeginCapture_v2(stream: CUstream, mode: u32);
        fn cuStreamEndCapture(stream: CUstream, graph: &mut usize);
        fn cuGraphInstantiateWithFlags(executable: &mut usize, graph: usize, flags: u64);
        fn cuGraphDestroy(graph: usize);
        fn cuGraphLaunch(executable: usize, stream: CUstream);
        fn cuGraphExecDestroy(executable: usize);

        fn hipMemcpyAsync(to: u64, from: u64, bytes: u64, direction: u32, stream: usize);
        fn hipMemcpyPeerAsync(to: u64, to_device: u32, from: u64, from_device: u32, bytes: u64,
            stream: usize);
        fn hipLaunchHostFunc(stream: usize, function: HostFunction, payload: *mut c_void);
        fn hipStreamSynchronize(stream: usize);
        fn hipStreamBeginCapture(stream: usize, mode: u32);
        fn hipStreamEndCapture(stream: usize, graph: &mut usize);
        fn hipGraphInstantiateWithFlags(executable: &mut usize, graph: usize, flags: u64);
        fn hipGraphDestroy(graph: usize);
        fn hipGraphLaunch(executable: usize, stream: usize);
        fn hipGraphExecDestroy(executable: usize);
    }
}
