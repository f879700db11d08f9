//! Loading the HIP runtime, and calling it without disturbing the caller's `hipGetLastError`.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use super::api::{self, Api, ErrorName};
use super::release::Release;
use crate::driver::vendor::{self, Library, Status, no_device};
use crate::error::{Error, ErrorKind, Result};

/// Version 5 is opened only to say why it will not do.
pub const NAMES: &[&CStr] = &[
    c"libamdhip64.so.7",
    c"libamdhip64.so.6",
    c"libamdhip64.so",
    c"/opt/rocm/lib/libamdhip64.so.7",
    c"/opt/rocm/lib/libamdhip64.so.6",
    c"libamdhip64.so.5",
];

pub struct Runtime {
    pub api: Api,
    pub release: Release,
    error_name: Option<ErrorName>,
}

impl Runtime {
    pub fn load() -> Result<Runtime> {
        let too_old =
            |found: String| no_device(format!("{found}; {} or later is needed", Release::OLDEST));
        let library = Library::open(NAMES)?;
        let mut runtime = Runtime {
            api: Api::resolve(&library)
                .map_err(|missing| too_old(format!("the runtime has no {missing}")))?,
            release: Release::default(),
            error_name: library.symbol("hipGetErrorName\0").map(|found| {
                // SAFETY: that is the function's signature.
                unsafe { std::mem::transmute::<NonNull<c_void>, ErrorName>(found) }
            }),
        };
        let found = runtime.get(|api, out| api.hipRuntimeGetVersion(out));
        runtime.release = Release::decode(found.map_err(no_device)?);
        if runtime.release < Release::OLDEST {
            return Err(too_old(format!("the runtime is {}", runtime.release)));
        }
        runtime.call(|api| api.hipInit(0)).map_err(no_device)?;
        Ok(runtime)
    }

    /// Clears the error that `call` leaves behind, unless the caller had one waiting. HIP cannot
    /// restore a code, so that caller still finds an error, but it is ours.
    pub fn quietly(&self, call: impl FnOnce(&Api) -> Status) -> Status {
        let caller_had_error = self.api.hipPeekAtLastError().code != 0;
        let status = call(&self.api);
        if status.code != 0 && !caller_had_error {
            let _ = self.api.hipGetLastError();
        }
        status
    }

    pub fn call(&self, call: impl FnOnce(&Api) -> Status) -> Result<()> {
        self.check(self.quietly(call))
    }

    /// The value that `call` writes.
    pub fn get<T: Default>(&self, call: impl FnOnce(&Api, &mut T) -> Status) -> Result<T> {
        let mut value = T::default();
        self.call(|api| call(api, &mut value))?;
        Ok(value)
    }

    #[inline]
    pub fn check(&self, status: Status) -> Result<()> {
        match status.code {
            0 => Ok(()),
            _ => Err(self.error(status)),
        }
    }

    #[cold]
    pub fn error(&self, status: Status) -> Error {
        let kind = match status.code {
            api::OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            api::NOT_SUPPORTED => ErrorKind::Unsupported,
            _ => ErrorKind::Driver,
        };
        let error_name = self.error_name.filter(|_| vendor::stopped() == 0);
        // SAFETY: the function takes any code and returns a static string.
        let name = error_name.map(|name| unsafe { vendor::text(name(status.code)) });
        status.error(kind, &name.unwrap_or_default())
    }
}
