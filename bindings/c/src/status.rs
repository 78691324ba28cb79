//! Conversion of errors and panics to status codes and messages.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use wasserkern::{BatchError, Error, Result};

/// The status code of a call. Unless it is `WK_OK`, `wk_last_error` returns the error message.
#[repr(C)]
#[derive(Debug, PartialEq)]
pub enum wk_status {
    WK_OK = 0,
    /// An argument is invalid.
    WK_INVALID = 1,
    /// The solver did not reach its tolerance.
    WK_NOT_CONVERGED = 2,
    /// Finite input produced NaN or infinity.
    WK_NOT_FINITE = 3,
    WK_OUT_OF_MEMORY = 4,
    /// The GPU, its driver or NVRTC is unavailable or has failed.
    WK_DEVICE = 5,
    WK_CANCELLED = 6,
    /// An internal error (a panic) in the library.
    WK_INTERNAL = 7,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Returns the UTF-8 error message of this thread's last failed call. It is valid until the thread's next failed call.
#[unsafe(no_mangle)]
pub extern "C" fn wk_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Returns the library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn wk_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

pub fn build_invalid_error(argument: &'static str, reason: impl Into<String>) -> Error {
    Error::Invalid { argument, reason: reason.into() }
}

/// Runs `body`, converts an error or a panic to a status code, and stores its message. It never unwinds.
pub fn catch_errors(body: impl FnOnce() -> Result<()>) -> wk_status {
    catch_batch_errors(|| Ok(body()?))
}

/// [`catch_errors`], with the index of the failed problem in the message.
pub fn catch_batch_errors(body: impl FnOnce() -> Result<(), BatchError>) -> wk_status {
    let (status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return wk_status::WK_OK,
        Ok(Err(error)) => (get_status(&error.error), error.to_string()),
        Err(panic) => {
            let payload =
                panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            (wk_status::WK_INTERNAL, format!("internal error: {}", payload.unwrap_or("no message")))
        }
    };
    // `try_with` fails if the thread's local storage has been destroyed; the message is then dropped.
    let _ = LAST_ERROR
        .try_with(|slot| slot.replace(CString::new(message.replace('\0', " ")).unwrap_or_default()));
    status
}

fn get_status(error: &Error) -> wk_status {
    match error {
        Error::NotConverged { .. } => wk_status::WK_NOT_CONVERGED,
        Error::NotFinite { .. } => wk_status::WK_NOT_FINITE,
        Error::Allocation { .. } => wk_status::WK_OUT_OF_MEMORY,
        Error::Device { .. } => wk_status::WK_DEVICE,
        Error::Cancelled => wk_status::WK_CANCELLED,
        _ => wk_status::WK_INVALID,
    }
}

#[cfg(test)]
#[test]
fn panic_is_converted_to_status_and_message() {
    assert_eq!(catch_errors(|| panic!("row {}", std::hint::black_box(7))), wk_status::WK_INTERNAL);
    assert_eq!(LAST_ERROR.take(), c"internal error: row 7");
}
