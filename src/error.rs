//! The one error type: a cause that programs can test and a message that people can read.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    OutOfMemory,
    InvalidArgument,
    InvalidPointer,
    NoDevice,
    /// The call is fine, but not now: too late for an option, a sleeping pool, a forked child.
    InvalidState,
    Unsupported,
    /// The driver or the operating system refused.
    Driver,
    /// A fault in vralloc.
    Internal,
    /// The program wrote past the end of a block.
    Overrun,
}

/// Boxed, so that a `Result` on the fast path fits in registers.
#[derive(Clone, Debug)]
pub struct Error(Box<(ErrorKind, String)>);

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        Error(Box::new((kind, message.into())))
    }

    #[cold]
    pub fn invalid_argument(message: impl Into<String>) -> Error {
        Error::new(ErrorKind::InvalidArgument, message)
    }

    #[cold]
    pub fn invalid_state(message: impl Into<String>) -> Error {
        Error::new(ErrorKind::InvalidState, message)
    }

    #[cold]
    pub fn unsupported(message: impl Into<String>) -> Error {
        Error::new(ErrorKind::Unsupported, message)
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    pub fn is_out_of_memory(&self) -> bool {
        self.kind() == ErrorKind::OutOfMemory
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl std::error::Error for Error {}

/// For a release whose only invalid state is the exit: the driver then refuses every call, and
/// nothing is reused after that.
pub(crate) fn unless_exiting<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::InvalidState => Ok(None),
        outcome => outcome.map(Some),
    }
}
