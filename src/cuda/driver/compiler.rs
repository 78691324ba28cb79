//! Compiles a module to a cubin with NVRTC.

use std::ffi::{CString, c_char, c_int, c_void};

use super::cache::KernelCache;
use super::libraries::{self, Driver, MIN_CUDA_MAJOR, SharedLibrary};
use crate::cuda::modules::{HEADERS, Module, SourceFile};

/// `nvrtcResult`, in which 0 is success.
type Status = c_int;
type ProgramHandle = *mut c_void;
type Strings = *const *const c_char;
/// NVRTC's pair of functions that give the size and the bytes of an output.
type OutputReader = (
    unsafe extern "C" fn(ProgramHandle, *mut usize) -> Status,
    unsafe extern "C" fn(ProgramHandle, *mut c_char) -> Status,
);

/// One NVRTC library. Threads may compile with it concurrently.
pub(in crate::cuda) struct Compiler {
    /// Major and minor.
    pub version: [i32; 2],
    /// The compute capabilities that it can compile for, as 90 for sm_90.
    architectures: Vec<i32>,
    create_program: unsafe extern "C" fn(
        *mut ProgramHandle,
        *const c_char,
        *const c_char,
        c_int,
        Strings,
        Strings,
    ) -> Status,
    compile_program: unsafe extern "C" fn(ProgramHandle, c_int, Strings) -> Status,
    destroy_program: unsafe extern "C" fn(*mut ProgramHandle) -> Status,
    log_reader: OutputReader,
    cubin_reader: OutputReader,
    /// Keeps the functions above loaded.
    library: SharedLibrary,
    _builtins: Option<SharedLibrary>,
}

struct Program<'a> {
    compiler: &'a Compiler,
    handle: ProgramHandle,
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: `Program` is the only owner of the handle from `nvrtcCreateProgram`.
        unsafe { (self.compiler.destroy_program)(&mut self.handle) };
    }
}

impl Program<'_> {
    fn read_output(&self, (get_size, get_bytes): OutputReader) -> Result<Vec<u8>, String> {
        let mut len = 0;
        // SAFETY: `self` keeps the program alive, and `len` is valid for a write.
        check_status(unsafe { get_size(self.handle, &mut len) })?;
        let mut bytes = vec![0u8; len];
        // SAFETY: `bytes` has the length that `get_size` reported.
        check_status(unsafe { get_bytes(self.handle, bytes.as_mut_ptr().cast()) }).map(|()| bytes)
    }
}

fn check_status(status: Status) -> Result<(), String> {
    if status == 0 { Ok(()) } else { Err(format!("returned nvrtcResult {status}")) }
}

fn query_version(library: &SharedLibrary) -> Result<[i32; 2], String> {
    let [mut major, mut minor] = [0; 2];
    // SAFETY: the type is that of nvrtc.h, and `major` and `minor` are valid for writes.
    let status = unsafe {
        let get_version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status =
            library.get_function("nvrtcVersion")?;
        get_version(&mut major, &mut minor)
    };
    if status != 0 || major == 0 {
        return Err("is a stub (nvrtcVersion gave no version)".into());
    }
    Ok([major, minor])
}

fn query_architectures(library: &SharedLibrary) -> Result<Vec<i32>, String> {
    type Query = unsafe extern "C" fn(*mut c_int) -> Status;
    let mut count = 0;
    // SAFETY: the type is that of nvrtc.h, and `count` is valid for a write.
    check_status(unsafe { library.get_function::<Query>("nvrtcGetNumSupportedArchs")?(&mut count) })?;
    let mut architectures = vec![0; count.max(0) as usize];
    // SAFETY: the type is that of nvrtc.h, and `architectures` has the length that NVRTC reported.
    check_status(unsafe {
        library.get_function::<Query>("nvrtcGetSupportedArchs")?(architectures.as_mut_ptr())
    })?;
    Ok(architectures)
}

impl Compiler {
    /// Loads the first installed NVRTC that compiles for `architecture`, and whose cubins `driver` can load.
    pub(super) fn find(driver: &Driver, architecture: i32) -> Result<Self, String> {
        let driver_major = driver.version[0];
        let accept = |library| {
            let compiler = Self::from_library(library)?;
            let [major, minor] = compiler.version;
            if major > driver_major {
                return Err(format!(
                    "is from CUDA {major}.{minor}, but the driver supports only CUDA {driver_major}"
                ));
            }
            if !compiler.architectures.contains(&architecture) {
                return Err(format!(
                    "is from CUDA {major}.{minor}, which does not support sm_{architecture}"
                ));
            }
            Ok(compiler)
        };
        libraries::find_nvrtc(driver, accept).map_err(|report| {
            let package = if driver_major == 12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
            format!(
                "no NVRTC (libnvrtc) was found for sm_{architecture} and {driver}; install the latest CUDA \
                 {driver_major} toolkit and set CUDA_HOME to its directory, or for Python run \
                 `pip install --upgrade {package}`{report}"
            )
        })
    }

    fn from_library(library: SharedLibrary) -> Result<Self, String> {
        let version @ [major, minor] = query_version(&library)?;
        if major < MIN_CUDA_MAJOR {
            return Err(format!(
                "is from CUDA {major}.{minor}, but the kernels require {MIN_CUDA_MAJOR} or later"
            ));
        }
        let (architectures, _builtins) =
            (query_architectures(&library)?, libraries::load_nvrtc_builtins(&library, version));
        // SAFETY: the fields' types are those of nvrtc.h, and the struct owns `library`.
        unsafe {
            Ok(Self {
                version,
                architectures,
                create_program: library.get_function("nvrtcCreateProgram")?,
                compile_program: library.get_function("nvrtcCompileProgram")?,
                destroy_program: library.get_function("nvrtcDestroyProgram")?,
                log_reader: (
                    library.get_function("nvrtcGetProgramLogSize")?,
                    library.get_function("nvrtcGetProgramLog")?,
                ),
                cubin_reader: (
                    library.get_function("nvrtcGetCUBINSize")?,
                    library.get_function("nvrtcGetCUBIN")?,
                ),
                library,
                _builtins,
            })
        }
    }

    #[cfg(test)]
    pub fn open(path: &std::path::Path) -> Result<Self, String> {
        SharedLibrary::open(path).and_then(Self::from_library)
    }

    /// The version and the file, for error messages.
    pub fn describe_library(&self) -> String {
        let [major, minor] = self.version;
        format!("NVRTC {major}.{minor} ({})", self.library.path.display())
    }

    /// Returns the module's cubin, from the cache if possible.
    pub fn get_cubin(&self, module: Module, architecture: i32) -> Result<Vec<u8>, String> {
        let files = HEADERS.into_iter().chain([module.get_source_file()]);
        let sources: Vec<_> = files.map(|file| (file.path, file.generate_source())).collect();
        let key = format!("{:?}", (self.version, build_options(module, architecture), sources));
        KernelCache::for_user()
            .get_or_compile(key.as_bytes(), || self.compile_module(module, architecture, &[]))
    }

    pub fn compile_module(
        &self,
        module: Module,
        architecture: i32,
        extra_options: &[&str],
    ) -> Result<Vec<u8>, String> {
        let mut options = build_options(module, architecture);
        options.extend(extra_options.iter().map(|&option| option.to_owned()));
        self.compile_file(module.get_source_file(), options).map_err(|reason| {
            let (library, file) = (self.describe_library(), module.get_source_file().path);
            format!("{library} cannot compile {file} for sm_{architecture}: it {reason}")
        })
    }

    fn compile_file(&self, file: SourceFile, options: Vec<String>) -> Result<Vec<u8>, String> {
        let to_c_string =
            |text: String| CString::new(text).expect("the sources and options have no NUL byte");
        let to_c_strings = |file: SourceFile| [file.path.to_owned(), file.generate_source()].map(to_c_string);
        let ([name, source], headers) = (to_c_strings(file), HEADERS.map(to_c_strings));
        let [names, sources] = [0, 1].map(|index| headers.each_ref().map(|header| header[index].as_ptr()));
        let mut handle = std::ptr::null_mut();
        // SAFETY: the `CString`s outlive the program, and `names` and `sources` have `HEADERS.len()` elements.
        check_status(unsafe {
            (self.create_program)(
                &mut handle,
                source.as_ptr(),
                name.as_ptr(),
                HEADERS.len() as c_int,
                sources.as_ptr(),
                names.as_ptr(),
            )
        })?;
        let program = Program { compiler: self, handle };
        let options: Vec<_> = options.into_iter().map(to_c_string).collect();
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: `check_status` accepted the creation of the program, and `options` keeps the strings alive.
        let status = unsafe { (self.compile_program)(handle, pointers.len() as c_int, pointers.as_ptr()) };
        if let Err(reason) = check_status(status) {
            let log = program.read_output(self.log_reader)?;
            return Err(format!(
                "{reason}: {}",
                String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n'])
            ));
        }
        program.read_output(self.cubin_reader)
    }
}

fn build_options(module: Module, architecture: i32) -> Vec<String> {
    let common = [
        format!("-arch=sm_{architecture}"),
        format!("-DARCHITECTURE={architecture}"),
        "-std=c++17".into(),
        "-default-device".into(),
    ];
    common.into_iter().chain(module.list_defines().iter().map(|define| format!("-D{define}"))).collect()
}
