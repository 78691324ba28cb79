//! The `device` argument.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;
use wasserkern::Device;

use crate::array::ARRAYS_MODULE;
use crate::cuda::CudaStream;
use crate::error::to_exception;
use crate::types::OptionalArgument;

/// Parses a device name, a `torch.device` or a [`CudaStream`]. The default is the CPU, and `cuda` is PyTorch's
/// current GPU if it has one.
pub fn parse_device(argument: OptionalArgument<'_, '_>) -> PyResult<Device> {
    static GET_NAME: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Some(object) = argument else { return get_cached_device("cpu") };
    if let Ok(stream) = object.cast_exact::<CudaStream>() {
        return Ok(stream.get().0.clone());
    }
    if let Ok(name) = object.cast::<PyString>()
        && !name.to_str()?.eq_ignore_ascii_case("cuda")
    {
        return get_cached_device(name.to_str()?);
    }
    get_cached_device(
        GET_NAME.import(object.py(), ARRAYS_MODULE, "get_device_name")?.call1((object,))?.extract()?,
    )
}

/// The device of an unpickled result. It falls back to the CPU if this machine lacks that instruction set or GPU.
pub fn restore_device(object: &Bound<'_, PyAny>) -> PyResult<Device> {
    parse_device(Some(object)).or_else(|_| parse_device(None))
}

/// One device per name for the life of the process, so that solves reuse its scratch memory.
pub fn get_cached_device(name: &str) -> PyResult<Device> {
    // Locked only under the GIL, so never across a fork.
    static DEVICES: Mutex<BTreeMap<String, Device>> = Mutex::new(BTreeMap::new());
    let mut devices = DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
    if !devices.contains_key(name) {
        devices.insert(name.to_owned(), name.parse().map_err(|error| to_exception(&error))?);
    }
    Ok(devices[name].clone())
}
