//! Queuing work on streams as a program would: copies, host functions and graphs.
//!
//! Only `vralloc check` does that. These calls are kept out of [`Driver`](super::Driver), so that
//! the linker leaves them out of the shared library.
#![allow(unsafe_code)]

mod api;

use std::ffi::{c_char, c_void};
use std::ptr::NonNull;

use cudarc::driver::sys::{CUresult, CUstreamCaptureMode};

use self::api::Api;
use super::vendor::{self, Library, Status, no_device};
use super::{ContextHandle, Transfer};
use crate::error::{ErrorKind, Result};
use crate::units::{Kind, StreamHandle};

// HIP numbers these two as CUDA does.
const NOT_SUPPORTED: u32 = CUresult::CUDA_ERROR_NOT_SUPPORTED as u32;
const CAPTURE_GLOBAL: u32 = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL as u32;
const HIP_DIRECTION_INFERRED: u32 = 4;

type HipErrorName = unsafe extern "C" fn(code: u32) -> *const c_char;

/// An executable graph.
pub struct Graph(usize);

/// Each method is called with the context of its stream or graph entered. Only
/// [`Queue::finish`] blocks the host.
pub struct Queue {
    api: Api,
    is_hip: bool,
    hip_error_name: Option<HipErrorName>,
}

impl Queue {
    /// Uses the library that the driver of this `kind` has loaded.
    pub fn new(kind: Kind) -> Result<Queue> {
        let is_hip = kind == Kind::Hip;
        let names = if is_hip { super::hip::NAMES } else { super::cuda::NAMES };
        let library = Library::loaded(names).ok_or_else(|| no_device("no driver is loaded"))?;
        let hip_error_name = library.symbol("hipGetErrorName\0").map(|found| {
            // SAFETY: that is the function's signature.
            unsafe { std::mem::transmute::<NonNull<c_void>, HipErrorName>(found) }
        });
        Ok(Queue { api: Api::resolve(&library).map_err(no_device)?, is_hip, hip_error_name })
    }

    /// Copies between device addresses that the stream's GPU can access.
    pub fn copy(&self, Transfer { from, to, len }: Transfer, stream: StreamHandle) -> Result<()> {
        self.check(match self.is_hip {
            true => self.api.hipMemcpyAsync(to.0, from.0, len, HIP_DIRECTION_INFERRED, stream.0),
            false => self.api.cuMemcpyAsync(to.0, from.0, len, stream.0 as _),
        })
    }

    /// Copies from one GPU to another, through the host if they are not peers.
    pub fn copy_between(
        &self,
        Transfer { from, to, len }: Transfer,
        (source, target): (ContextHandle, ContextHandle),
        StreamHandle(stream): StreamHandle,
    ) -> Result<()> {
        let api = &self.api;
        self.check(if self.is_hip {
            api.hipMemcpyPeerAsync(to.0, target.device, from.0, source.device, len, stream)
        } else {
            api.cuMemcpyPeerAsync(to.0, target.raw as _, from.0, source.raw as _, len, stream as _)
        })
    }

    /// Later work on `stream` waits until `function` returns. It runs on a thread of the driver,
    /// and must not call the driver. `stream` is not capturing, since a graph would run it again.
    pub fn call<F: FnOnce() + Send + 'static>(
        &self,
        function: F,
        stream: StreamHandle,
    ) -> Result<()> {
        /// # Safety
        /// `payload` is a leaked `Box<F>`, and is passed once.
        unsafe extern "C" fn run<F: FnOnce()>(payload: *mut c_void) {
            // SAFETY: the caller's promise.
            let function = unsafe { Box::from_raw(payload.cast::<F>()) };
            function();
        }
        let payload = Box::into_raw(Box::new(function)).cast();
        self.check(match self.is_hip {
            true => self.api.hipLaunchHostFunc(stream.0, run::<F>, payload),
            false => self.api.cuLaunchHostFunc(stream.0 as _, run::<F>, payload),
        })
    }

    pub fn finish(&self, stream: StreamHandle) -> Result<()> {
        self.check(match self.is_hip {
            true => self.api.hipStreamSynchronize(stream.0),
            false => self.api.cuStreamSynchronize(stream.0 as _),
        })
    }

    pub fn begin_capture(&self, stream: StreamHandle) -> Result<()> {
        self.check(match self.is_hip {
            true => self.api.hipStreamBeginCapture(stream.0, CAPTURE_GLOBAL),
            false => self.api.cuStreamBeginCapture_v2(stream.0 as _, CAPTURE_GLOBAL),
        })
    }

    /// Like PyTorch, it keeps the executable graph and destroys the one that was captured.
    pub fn end_capture(&self, stream: StreamHandle) -> Result<Graph> {
        let (api, mut captured, mut executable) = (&self.api, 0, 0);
        if self.is_hip {
            self.check(api.hipStreamEndCapture(stream.0, &mut captured))?;
            self.check(api.hipGraphInstantiateWithFlags(&mut executable, captured, 0))?;
            self.check(api.hipGraphDestroy(captured))?;
        } else {
            self.check(api.cuStreamEndCapture(stream.0 as _, &mut captured))?;
            self.check(api.cuGraphInstantiateWithFlags(&mut executable, captured, 0))?;
            self.check(api.cuGraphDestroy(captured))?;
        }
        Ok(Graph(executable))
    }

    pub fn launch(&self, graph: &Graph, stream: StreamHandle) -> Result<()> {
        self.check(match self.is_hip {
            true => self.api.hipGraphLaunch(graph.0, stream.0),
            false => self.api.cuGraphLaunch(graph.0, stream.0 as _),
        })
    }

    pub fn destroy(&self, graph: Graph) -> Result<()> {
        self.check(match self.is_hip {
            true => self.api.hipGraphExecDestroy(graph.0),
            false => self.api.cuGraphExecDestroy(graph.0),
        })
    }

    fn check(&self, status: Status) -> Result<()> {
        let kind = match status.code {
            0 => return Ok(()),
            NOT_SUPPORTED => ErrorKind::Unsupported,
            _ => ErrorKind::Driver,
        };
        let mut name = std::ptr::null();
        let _ = self.api.cuGetErrorName(status.code, &mut name);
        // SAFETY: HIP's function takes any code, and both vendors give null or a static string.
        let name = unsafe { vendor::text(self.hip_error_name.map_or(name, |of| of(status.code))) };
        Err(status.error(kind, &name))
    }
}
