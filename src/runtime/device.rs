//! Backend selection.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::backend::Backend;
use crate::cpu::{Cpu, Isa};
use crate::error::{Error, Result};
use crate::reference::Reference;

/// The backend on which kernels run.
///
/// A device and its clones share scratch memory, freed with the last of them, so keeping one makes repeated solves
/// faster. Its text form is `cpu`, `cpu:avx512`, `cpu:avx2`, `cpu:portable`, `cuda`, `cuda:N` or `reference`.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<dyn Backend>);

impl Device {
    /// The CPU, with its fastest available instruction set.
    pub fn cpu() -> Self {
        Self::with_isa(Isa::best())
    }

    /// The CPU, with the given instruction set.
    pub fn with_isa(isa: Isa) -> Self {
        Self(Arc::new(Cpu::new(isa)))
    }

    /// The NVIDIA GPU with this ordinal. Kernels are compiled on first use, and cached on disk.
    ///
    /// # Errors
    /// [`Error::Device`] if the driver, NVRTC or the GPU is missing, or if the GPU is older than sm_75.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        #[cfg(all(feature = "cuda", target_pointer_width = "64"))]
        return Ok(Self(Arc::new(crate::cuda::Cuda::open(ordinal)?)));
        #[cfg(not(all(feature = "cuda", target_pointer_width = "64")))]
        Err(Error::Device {
            device: format!("cuda:{ordinal}"),
            reason: "this needs a 64-bit build with the crate's `cuda` feature".into(),
        })
    }

    /// For the Python package: records `sys.path`, under which PyPI's NVRTC is searched for when a GPU is opened.
    #[doc(hidden)]
    pub fn set_python_path(directories: Vec<std::path::PathBuf>) {
        #[cfg(all(feature = "cuda", target_pointer_width = "64"))]
        crate::cuda::set_python_path(directories);
        #[cfg(not(all(feature = "cuda", target_pointer_width = "64")))]
        drop(directories);
    }

    /// The same GPU, with its work enqueued on the caller's `CUstream`. Zero is the default stream. Calls remain
    /// synchronous.
    ///
    /// Without this, synchronise pending work on any device memory before you pass that memory in.
    ///
    /// # Safety
    /// The stream must belong to the GPU's primary context, and outlive every use of the device and its clones.
    pub unsafe fn on_stream(&self, stream: usize) -> Result<Self> {
        let build_error =
            || Error::Device { device: self.to_string(), reason: "on_stream requires a CUDA device".into() };
        self.0.with_stream(stream).map(Self).ok_or_else(build_error)
    }

    /// The unoptimised f64 implementation that the others are tested against.
    pub fn reference() -> Self {
        Self(Arc::new(Reference))
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0
    }

    /// See [`Backend::with_private_stream`].
    pub(crate) fn with_private_stream(self) -> Self {
        self.0.with_private_stream().map_or(self, Self)
    }
}

impl Default for Device {
    fn default() -> Self {
        Self::cpu()
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.get_name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.eq_ignore_ascii_case("cpu") {
            return Ok(Self::cpu());
        }
        let lowercase = text.to_ascii_lowercase();
        let ordinal = if lowercase == "cuda" { Some("0") } else { lowercase.strip_prefix("cuda:") };
        if let Some(ordinal) = ordinal.and_then(|ordinal| ordinal.parse().ok()) {
            return Self::cuda(ordinal);
        }
        let devices: Vec<Self> = Isa::available().map(Self::with_isa).chain([Self::reference()]).collect();
        let names: Vec<String> = devices.iter().map(Self::to_string).collect();
        match names.iter().position(|name| name.eq_ignore_ascii_case(text)) {
            Some(index) => Ok(devices[index].clone()),
            None => {
                let choices = names.join(", ");
                Err(Error::invalid(
                    "device",
                    format!("{text:?} is not available; choose from cpu, {choices}, cuda, cuda:N"),
                ))
            }
        }
    }
}
