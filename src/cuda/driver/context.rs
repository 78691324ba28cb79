//! A GPU's primary context and its loaded kernels. Once opened, it lives until the process exits.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{DriverError, result};

use super::compiler::Compiler;
use super::libraries::Driver;
use super::lock_mutex;
use crate::cuda::modules::Module;
use crate::error::{Error, Result};

/// The first architecture with `ldmatrix` and the f16 `mma` of shape m16n8k8.
const MIN_ARCHITECTURE: i32 = 75;
/// A kernel must opt in to more dynamic shared memory than this.
const DEFAULT_MAX_SHARED_BYTES: usize = 48 << 10;

/// A driver handle, stored as an integer because the driver API is thread-safe.
#[derive(Clone, Copy)]
pub(in crate::cuda) struct Handle(pub usize);

impl Handle {
    pub fn from_ptr<T>(pointer: *mut T) -> Self {
        Self(pointer.expose_provenance())
    }

    pub fn as_ptr<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// A kernel's module and name.
type KernelKey = (Module, &'static CStr);

pub(in crate::cuda) struct CudaContext {
    ordinal: usize,
    context: Handle,
    compiler: Compiler,
    architecture: i32,
    pub sm_count: usize,
    /// A module's own lock is held while it compiles, so other modules and their kernels stay available.
    modules: Mutex<HashMap<Module, Arc<Mutex<Option<Handle>>>>>,
    /// Each kernel with its current limit on dynamic shared memory.
    kernels: RwLock<HashMap<KernelKey, (Handle, usize)>>,
}

/// While this lives, the GPU's context is current on this thread. Dropping it restores the previous context.
pub(in crate::cuda) struct ContextGuard(PhantomData<*const ()>);

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: only `make_current` creates a guard, after a successful push, and the guard is `!Send`.
        unsafe { sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) };
    }
}

fn format_driver_error(error: DriverError) -> String {
    let text = error.error_string().map_or("the driver failed".into(), CStr::to_string_lossy);
    format!("{text} ({:?})", error.0)
}

impl CudaContext {
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        static CONTEXTS: Mutex<BTreeMap<usize, &CudaContext>> = Mutex::new(BTreeMap::new());
        let mut contexts = lock_mutex(&CONTEXTS);
        if let Some(gpu) = contexts.get(&ordinal) {
            return Ok(gpu);
        }
        let gpu = Self::initialize(ordinal)
            .map_err(|reason| Error::Device { device: format!("cuda:{ordinal}"), reason })?;
        Ok(contexts.entry(ordinal).or_insert(Box::leak(Box::new(gpu))))
    }

    fn initialize(ordinal: usize) -> Result<Self, String> {
        let driver = Driver::load()?;
        result::init()
            .map_err(|error| format!("{driver} failed to initialise: {}", format_driver_error(error)))?;
        let device_count = result::device::get_count().map_err(format_driver_error)?;
        let index = i32::try_from(ordinal).ok().filter(|&index| index < device_count);
        let index = index
            .ok_or(format!("GPU ordinal {ordinal} is out of range: the device count is {device_count}"))?;
        let device = result::device::get(index).map_err(format_driver_error)?;
        let get_attribute = |attribute| {
            // SAFETY: `device::get` returned `device`, for an index that was checked against `device_count`.
            unsafe { result::device::get_attribute(device, attribute) }.map_err(format_driver_error)
        };
        let architecture = 10 * get_attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + get_attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if architecture < MIN_ARCHITECTURE {
            return Err(format!(
                "the GPU is sm_{architecture}, but the kernels require sm_{MIN_ARCHITECTURE} (Turing) or later; choose the device cpu"
            ));
        }

        let compiler = Compiler::find(driver, architecture)?;
        let sm_count = get_attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        // SAFETY: `device::get` returned `device`. Other libraries in the process share the primary context.
        let context =
            Handle::from_ptr(unsafe { result::primary_ctx::retain(device) }.map_err(format_driver_error)?);
        Ok(Self {
            ordinal,
            context,
            compiler,
            architecture,
            sm_count,
            modules: Mutex::default(),
            kernels: RwLock::default(),
        })
    }

    pub fn get_name(&self) -> String {
        format!("cuda:{}", self.ordinal)
    }

    pub fn build_error(&self, reason: String) -> Error {
        Error::Device { device: self.get_name(), reason }
    }

    pub fn check_result<T>(&self, status: Result<T, DriverError>) -> Result<T> {
        status.map_err(|error| self.build_error(format_driver_error(error)))
    }

    pub fn make_current(&self) -> Result<ContextGuard> {
        // SAFETY: `initialize` retained the context, and nothing releases it.
        self.check_result(unsafe { sys::cuCtxPushCurrent_v2(self.context.as_ptr()) }.result())?;
        Ok(ContextGuard(PhantomData))
    }

    /// Returns a kernel that may use `shared_bytes` of shared memory. Its module is compiled and loaded on first use.
    pub fn get_kernel(
        &self,
        _: &ContextGuard,
        module: Module,
        name: &'static CStr,
        shared_bytes: usize,
    ) -> Result<Handle> {
        let key = (module, name);
        if let Some(&(kernel, max_shared_bytes)) =
            self.kernels.read().unwrap_or_else(PoisonError::into_inner).get(&key)
            && shared_bytes <= max_shared_bytes
        {
            return Ok(kernel);
        }
        let loaded = self.get_module(module)?;
        // SAFETY: the handle is from `load_module`, and modules are never unloaded.
        let kernel =
            self.check_result(unsafe { result::module::get_function(loaded.as_ptr(), name.into()) })?;
        // The limit is read and raised under one lock, so no thread lowers it.
        let mut kernels = self.kernels.write().unwrap_or_else(PoisonError::into_inner);
        let (kernel, max_shared_bytes) =
            kernels.get(&key).copied().unwrap_or((Handle::from_ptr(kernel), DEFAULT_MAX_SHARED_BYTES));
        if shared_bytes > max_shared_bytes {
            let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the handle is from `get_function`, and modules are never unloaded.
            self.check_result(unsafe {
                result::function::set_function_attribute(kernel.as_ptr(), attribute, shared_bytes as i32)
            })?;
        }
        kernels.insert(key, (kernel, shared_bytes.max(max_shared_bytes)));
        Ok(kernel)
    }

    /// Threads that request the same module wait for one compilation. A failure is not cached.
    fn get_module(&self, module: Module) -> Result<Handle> {
        let entry = Arc::clone(lock_mutex(&self.modules).entry(module).or_default());
        let mut loaded = lock_mutex(&entry);
        match *loaded {
            Some(handle) => Ok(handle),
            None => Ok(*loaded.insert(self.load_module(module)?)),
        }
    }

    fn load_module(&self, module: Module) -> Result<Handle> {
        let image =
            self.compiler.get_cubin(module, self.architecture).map_err(|reason| self.build_error(reason))?;
        // SAFETY: the image is NVRTC's complete output, or a copy whose checksum `KernelCache` has verified.
        unsafe { result::module::load_data(image.as_ptr().cast()) }.map(Handle::from_ptr).map_err(|error| {
            let (file, library) = (module.get_source_file().path, self.compiler.describe_library());
            self.build_error(format!(
                "cannot load {file} as compiled by {library}: {}",
                format_driver_error(error)
            ))
        })
    }
}
