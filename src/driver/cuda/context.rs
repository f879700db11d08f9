//! Finding, entering and leaving CUDA contexts.

use std::ptr::null_mut;
use std::sync::atomic::Ordering;

use cudarc::driver::sys::{CUcontext, CUresult, CUstream, CUstreamCaptureMode};

use super::CudaDriver;
use crate::driver::vendor::Status;
use crate::driver::{ContextHandle, Entered};
use crate::error::Result;

impl CudaDriver {
    fn current_context(&self) -> Result<CUcontext> {
        self.api.get(|api, out| api.cuCtxGetCurrent(out))
    }

    /// Zero for a context that was destroyed or reset; null names the thread's context.
    #[inline]
    pub(super) fn context_id(&self, context: CUcontext) -> u64 {
        let mut id = 0;
        match self.api.cuCtxGetId(context, &mut id).code {
            // The driver's ids may start at zero.
            0 => id + 1,
            _ => 0,
        }
    }

    /// What `cudaGetDevice` says on a thread whose context is absent or dead.
    #[cold]
    pub(super) fn device_without_context(&self, status: Status) -> Result<u32> {
        if !status.is(CUresult::CUDA_ERROR_INVALID_CONTEXT)
            && !status.is(CUresult::CUDA_ERROR_CONTEXT_IS_DESTROYED)
        {
            return Err(self.api.error(status));
        }
        let current = self.current_context()? as usize;
        let was_reset = self
            .devices
            .iter()
            .position(|device| current != 0 && device.primary.load(Ordering::Acquire) == current);
        Ok(was_reset.unwrap_or(0) as u32)
    }

    /// `None` while the stream's capture is invalidated.
    pub(super) fn context_of_stream(&self, stream: CUstream) -> Result<Option<ContextHandle>> {
        let (api, mut context, mut green) = (&self.api, null_mut(), null_mut());
        let mut status = api.cuStreamGetCtx(stream, &mut context);
        // CUDA 12 refuses a green context's stream here. These calls give CUDA 13's answer.
        if status.is(CUresult::CUDA_ERROR_NOT_SUPPORTED) {
            status = api.cuStreamGetCtx_v2(stream, &mut context, &mut green);
            if status.code == 0 && !green.is_null() {
                status = api.cuCtxFromGreenCtx(&mut context, green);
            }
        }
        if status.is(CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) {
            return Ok(None);
        }
        api.check(status).and_then(|()| self.describe_context(context)).map(Some)
    }

    fn describe_context(&self, context: CUcontext) -> Result<ContextHandle> {
        let id = self.api.get(|api, out| api.cuCtxGetId(context, out))? + 1;
        let entered = self.push(context)?;
        let device = self.api.get(|api, out| api.cuCtxGetDevice(out));
        self.pop(entered);
        Ok(ContextHandle { raw: context as usize, id, device: device? as u32 })
    }

    pub(super) fn current_or_primary(&self, device: u32) -> Result<ContextHandle> {
        let primary = &self.device(device)?.primary;
        let alive = |context: CUcontext| {
            let (raw, id) = (context as usize, self.context_id(context));
            (raw != 0 && id != 0).then_some(ContextHandle { raw, id, device })
        };
        let mut current = -1;
        if self.api.cuCtxGetDevice(&mut current).code == 0
            && current == device as i32
            && let Some(context) = alive(self.current_context()?)
        {
            return Ok(context);
        }
        let retained = || alive(primary.load(Ordering::Acquire) as CUcontext);
        if let Some(context) = retained() {
            return Ok(context);
        }
        let _one_at_a_time = self.device(device)?.retaining.lock();
        if let Some(context) = retained() {
            return Ok(context);
        }
        let entered = self.push(null_mut())?;
        let context = self.api.get(|api, out| api.cuDevicePrimaryCtxRetain(out, device as i32));
        self.pop(entered);
        let context = context?;
        primary.store(context as usize, Ordering::Release);
        self.describe_context(context)
    }

    /// Relaxes the thread's capture mode, and makes `context` current unless it is null.
    pub(super) fn push(&self, context: CUcontext) -> Result<Entered> {
        let api = &self.api;
        let current = self.current_context()?;
        let mut entered = Entered {
            previous: None,
            capture_mode: CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32,
        };
        api.check(api.cuThreadExchangeStreamCaptureMode(&mut entered.capture_mode))?;
        if !context.is_null() && context != current {
            api.check(api.cuCtxPushCurrent_v2(context)).inspect_err(|_| self.pop(entered))?;
            entered.previous = Some(current as usize);
        }
        Ok(entered)
    }

    /// The calls fail only when the process is exiting.
    pub(super) fn pop(&self, mut entered: Entered) {
        if entered.previous.is_some() {
            let _ = self.api.cuCtxPopCurrent_v2(&mut null_mut());
        }
        let _ = self.api.cuThreadExchangeStreamCaptureMode(&mut entered.capture_mode);
    }
}
