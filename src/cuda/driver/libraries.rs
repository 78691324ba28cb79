//! Finds and loads the NVIDIA driver and NVRTC.
//!
//! The first library with a matching name may be a link-time stub, or from a toolkit that does not suit the GPU. So each
//! candidate is loaded and queried, and the first usable one is kept.

use std::env;
use std::ffi::c_int;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::Library;

/// The oldest major version of the driver and of NVRTC that is supported.
pub(super) const MIN_CUDA_MAJOR: i32 = 12;
const LATEST_CUDA_MAJOR: i32 = 13;

const DRIVER_NAMES: &[&str] = if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };
/// Debian on each CPU architecture, Red Hat, Arch, WSL, containers and NixOS.
const DRIVER_DIRECTORIES: [&str; 7] = [
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
    "/usr/lib/wsl/lib",
    "/usr/local/nvidia/lib64",
    "/run/opengl-driver/lib",
];
const LIBRARY_PATH_VARIABLE: &str = if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" };
/// Relative to a directory of `sys.path`.
const PYPI_SUBDIRECTORIES: [&str; 2] = if cfg!(windows) {
    ["nvidia/cu13/bin/x86_64", "nvidia/cuda_nvrtc/bin"]
} else {
    ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"]
};
/// Relative to a toolkit or a conda environment.
const TOOLKIT_SUBDIRECTORIES: &[&str] =
    if cfg!(windows) { &["bin/x64", "bin", "Library/bin"] } else { &["lib64", "lib"] };

static PYTHON_PATH: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Records Python's `sys.path`, under which PyPI's NVRTC is searched for when a GPU is opened. Later calls are ignored.
pub(crate) fn set_python_path(directories: Vec<PathBuf>) {
    let _ = PYTHON_PATH.set(directories);
}

enum Candidate {
    File(PathBuf),
    /// A file name, which the system's loader resolves.
    Name(String),
    /// A file name, used only if the process has already loaded a library of that name.
    AlreadyLoaded(String),
}

pub(super) struct SharedLibrary {
    library: Library,
    pub path: PathBuf,
}

impl SharedLibrary {
    pub fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: every caller names one of NVIDIA's libraries, whose initialisers have no preconditions.
        match unsafe { Library::new(path) } {
            Ok(library) => Ok(Self { library, path: path.into() }),
            Err(error) => {
                let cause = std::error::Error::source(&error).unwrap_or(&error);
                Err(format!("cannot be loaded ({cause})"))
            }
        }
    }

    /// # Safety
    /// `F` must be the function's pointer type, and the result must not be called after `self` is dropped.
    pub unsafe fn get_function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller guarantees the type and the lifetime.
        unsafe { self.library.get::<F>(name) }
            .map(|symbol| *symbol)
            .map_err(|_| format!("has no function {name}"))
    }
}

impl Candidate {
    /// `None` if there is no such library.
    fn open(&self) -> Option<Result<SharedLibrary, String>> {
        match self {
            Self::File(path) => path.exists().then(|| SharedLibrary::open(path)),
            Self::AlreadyLoaded(name) if !is_loaded(name) => None,
            Self::Name(name) | Self::AlreadyLoaded(name) => SharedLibrary::open(name.as_ref()).ok().map(Ok),
        }
    }
}

fn is_loaded(name: &str) -> bool {
    cfg_select! {
        target_os = "linux" => {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
            // SAFETY: with `RTLD_NOLOAD`, no initialiser runs.
            unsafe { libloading::os::unix::Library::open(Some(name), flags) }.is_ok()
        }
        windows => libloading::os::windows::Library::open_already_loaded(name).is_ok(),
        _ => false,
    }
}

/// The file that defines the function `symbol`, where the platform reports it.
fn find_defining_file(library: &SharedLibrary, symbol: &str) -> Option<PathBuf> {
    // SAFETY: the address is never called or dereferenced.
    let address = unsafe { library.get_function::<*const std::ffi::c_void>(symbol) }.ok()?;
    cfg_select! {
        target_os = "linux" => {
            use std::os::unix::ffi::OsStrExt;
            let mut info = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
            // SAFETY: a non-zero status means that `info` is initialised. Its file name lives as long as `library`.
            let name = unsafe {
                (libc::dladdr(address, info.as_mut_ptr()) != 0)
                    .then(|| std::ffi::CStr::from_ptr(info.assume_init().dli_fname))
            }?;
            Some(std::ffi::OsStr::from_bytes(name.to_bytes()).into())
        }
        _ => {
            let _ = address;
            None
        }
    }
}

/// Returns the first result of `accept`, or else a line for each rejected file. `symbol` is a function of the library.
///
/// A rejected library is unloaded before the next is opened, so that its soname does not hide another file.
fn find_library<T>(
    candidates: impl IntoIterator<Item = Candidate>,
    symbol: &str,
    accept: impl Fn(SharedLibrary) -> Result<T, String>,
) -> Result<T, String> {
    let (mut rejected_files, mut report) = (Vec::new(), String::new());
    for candidate in candidates {
        let Some(mut library) = candidate.open() else { continue };
        let path = match (candidate, &mut library) {
            (Candidate::File(path), _) => path,
            (Candidate::Name(name) | Candidate::AlreadyLoaded(name), library) => library
                .as_ref()
                .ok()
                .and_then(|library| find_defining_file(library, symbol))
                .unwrap_or(name.into()),
        };
        let file = path.canonicalize().unwrap_or_else(|_| path.clone());
        if rejected_files.contains(&file) {
            continue;
        }
        match library.and_then(|library| accept(SharedLibrary { path: path.clone(), ..library })) {
            Ok(accepted) => return Ok(accepted),
            Err(reason) => report += &format!("\n  rejected {}: it {reason}", path.display()),
        }
        rejected_files.push(file);
    }
    Err(report)
}

fn list_files(directories: impl IntoIterator<Item = PathBuf>, names: &[impl AsRef<Path>]) -> Vec<Candidate> {
    join_paths(directories, names).into_iter().map(Candidate::File).collect()
}

/// Empty and relative `directories` are omitted: they would depend on the working directory.
fn join_paths(directories: impl IntoIterator<Item = PathBuf>, names: &[impl AsRef<Path>]) -> Vec<PathBuf> {
    let directories = directories.into_iter().filter(|directory| directory.is_absolute());
    directories.flat_map(|directory| names.iter().map(move |name| directory.join(name))).collect()
}

/// The directories of the library path variable, with relative ones resolved as the system's loader does.
fn list_library_path() -> Vec<PathBuf> {
    let variable = env::var_os(LIBRARY_PATH_VARIABLE).unwrap_or_default();
    env::split_paths(&variable).filter_map(|directory| std::path::absolute(directory).ok()).collect()
}

/// The toolkits that the environment names, those in the usual directories, and the active conda environment.
fn list_toolkits() -> Vec<PathBuf> {
    let entries = std::fs::read_dir("/usr/local").into_iter().flatten().flatten();
    let mut versioned: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("cuda-"))
        .map(|entry| entry.path())
        .collect();
    versioned.sort_by(|a, b| b.cmp(a));
    let read_variable = |name| env::var_os(name).map(PathBuf::from);
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(read_variable);
    let usual = ["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from);
    named.chain(usual).chain(versioned).chain(read_variable("CONDA_PREFIX")).collect()
}

/// The driver library. Once it is loaded, calls through cudarc go to it.
pub(super) struct Driver {
    library: SharedLibrary,
    /// The latest CUDA version that it supports, as major and minor.
    pub version: [i32; 2],
}

impl Display for Driver {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [major, minor] = self.version;
        write!(formatter, "the driver {} (CUDA {major}.{minor})", self.library.path.display())
    }
}

impl Driver {
    /// A failure is not cached, so a later call finds a driver that has been installed since.
    pub fn load() -> Result<&'static Self, String> {
        static DRIVER: OnceLock<Driver> = OnceLock::new();
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        let mut candidates = list_files(list_library_path(), DRIVER_NAMES);
        candidates.extend(DRIVER_NAMES.iter().map(|&name| Candidate::Name(name.into())));
        candidates.extend(list_files(DRIVER_DIRECTORIES.map(PathBuf::from), DRIVER_NAMES));
        let driver =
            find_library(candidates, "cuDriverGetVersion", Self::query_version).map_err(|report| {
                format!(
                    "the NVIDIA driver (libcuda) was not found; install it, or choose the device cpu{report}"
                )
            })?;
        if driver.version[0] < MIN_CUDA_MAJOR {
            return Err(format!(
                "{driver} is too old; install one that supports CUDA {MIN_CUDA_MAJOR} or later"
            ));
        }
        #[cfg(target_os = "linux")]
        driver.redirect_cudarc()?;
        // SAFETY: this only tries to load libcuda by name. If that fails, any other call through cudarc would panic.
        if !unsafe { cudarc::driver::sys::is_culib_present() } {
            return Err(format!(
                "{driver} cannot be loaded by name; add its directory to {LIBRARY_PATH_VARIABLE}"
            ));
        }
        Ok(DRIVER.get_or_init(|| driver))
    }

    fn query_version(library: SharedLibrary) -> Result<Self, String> {
        let mut version = 0;
        // SAFETY: the type is that of cuda.h, and `version` is valid for a write. The call does not require `cuInit`.
        let status = unsafe {
            library.get_function::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuDriverGetVersion")?(
                &mut version,
            )
        };
        if status != 0 {
            return Err(format!("is a stub (cuDriverGetVersion returned {status})"));
        }
        Ok(Self { library, version: [version / 1000, version % 1000 / 10] })
    }

    /// cudarc cannot load by path, and tries the name `libcuda.so` first. If that name resolves to another file, which is
    /// usually the toolkit's stub, this makes it resolve to this driver.
    #[cfg(target_os = "linux")]
    fn redirect_cudarc(&self) -> Result<(), String> {
        const NAME: &str = "libcuda.so";
        let find_file = |library: &SharedLibrary| find_defining_file(library, "cuDriverGetVersion");
        let is_hidden = || {
            SharedLibrary::open(NAME.as_ref())
                .is_ok_and(|other| find_file(&other) != find_file(&self.library))
        };
        if is_hidden() && (super::library_alias::add_alias(NAME, &self.library.path).is_err() || is_hidden())
        {
            return Err(format!(
                "another {NAME} hides {self}; remove its directory from {LIBRARY_PATH_VARIABLE}"
            ));
        }
        Ok(())
    }
}

/// The file names of NVRTC, newest first. The last is the unversioned link of a toolkit's development files.
fn list_nvrtc_names(latest_major: i32, is_windows: bool) -> Vec<String> {
    let majors = (MIN_CUDA_MAJOR..=latest_major).rev();
    if is_windows {
        return majors.map(|major| format!("nvrtc64_{major}0_0.dll")).collect();
    }
    majors.map(|major| format!("libnvrtc.so.{major}")).chain(["libnvrtc.so".into()]).collect()
}

/// Returns the first result of `accept` over the installed NVRTC libraries, or else a line for each rejected file.
///
/// The library path comes first because it is the user's explicit choice.
pub(super) fn find_nvrtc<T>(
    driver: &Driver,
    accept: impl Fn(SharedLibrary) -> Result<T, String>,
) -> Result<T, String> {
    let names = list_nvrtc_names(LATEST_CUDA_MAJOR.max(driver.version[0]), cfg!(windows));
    let python_path = PYTHON_PATH.get().cloned().unwrap_or_default();
    let mut candidates = list_files(list_library_path(), &names);
    candidates.extend(names.iter().cloned().map(Candidate::AlreadyLoaded));
    candidates.extend(list_files(join_paths(python_path, &PYPI_SUBDIRECTORIES), &names));
    candidates.extend(names.iter().cloned().map(Candidate::Name));
    candidates.extend(list_files(join_paths(list_toolkits(), TOOLKIT_SUBDIRECTORIES), &names));
    find_library(candidates, "nvrtcVersion", accept)
}

/// Loads the builtins library from the directory of `nvrtc`, if it is there.
///
/// NVRTC loads it by name at the first compilation, which fails unless it is on the loader's path or already loaded.
pub(super) fn load_nvrtc_builtins(nvrtc: &SharedLibrary, [major, minor]: [i32; 2]) -> Option<SharedLibrary> {
    let name = if cfg!(windows) {
        format!("nvrtc-builtins64_{major}{minor}.dll")
    } else {
        format!("libnvrtc-builtins.so.{major}.{minor}")
    };
    SharedLibrary::open(&nvrtc.path.canonicalize().ok()?.with_file_name(&name))
        .or_else(|_| SharedLibrary::open(&nvrtc.path.with_file_name(&name)))
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nvrtc_names_are_newest_first() {
        assert_eq!(list_nvrtc_names(13, true), ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]);
        assert_eq!(
            list_nvrtc_names(14, false),
            ["libnvrtc.so.14", "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"]
        );
    }

    #[test]
    #[cfg(unix)]
    fn working_directory_is_not_searched() {
        let directories = ["", "relative", "/absolute"].map(PathBuf::from);
        assert_eq!(join_paths(directories, &["lib"]), [Path::new("/absolute/lib")]);
    }
}
