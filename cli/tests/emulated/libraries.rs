//! The choice of the driver and of NVRTC, among fake installations in a temporary directory.
//!
//! The emulated GPU is sm_990, which no real NVRTC supports, so the machine's own libraries cannot change a result.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{SOLVE_ARGUMENTS, assert_cli_fails, build_check_arguments, run_cli};

const ARCHITECTURE: &str = "990";

fn get_emulator_directory() -> PathBuf {
    std::env::split_paths(&std::env::var_os("LD_LIBRARY_PATH").unwrap()).next().unwrap()
}

/// Paths are relative to a temporary directory. Its subdirectory `driver` has the emulator's driver, as `libcuda.so.1`.
struct Installation(TempDir);

impl Installation {
    fn new() -> Self {
        let installation = Self(tempfile::tempdir().unwrap());
        // Like NVIDIA's driver, the copy does not have the soname libcuda.so.
        let mut driver = fs::read(get_emulator_directory().join("libcuda.so")).unwrap();
        let offset = memchr::memmem::find(&driver, b"libcuda.so\0").unwrap();
        driver[offset..offset + 10].copy_from_slice(b"libcuda.xx");
        fs::write(installation.prepare_path("driver/libcuda.so.1"), driver).unwrap();
        installation
    }

    /// The absolute path of `file`, whose directory this creates.
    fn prepare_path(&self, file: &str) -> PathBuf {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn compile_library(&self, file: &str, soname: &str, defines: &[String]) {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/emulated/fake_library.cpp");
        let mut command = Command::new("g++");
        command.args(["-shared", "-fPIC", &format!("-Wl,-soname,{soname}")]).args(defines).arg(source);
        assert!(command.arg("-o").arg(self.prepare_path(file)).status().unwrap().success());
    }

    fn add_nvrtc(&self, file: &str, major: i32, max_architecture: &str) {
        let defines = [format!("-DMAJOR={major}"), format!("-DMAX_ARCHITECTURE={max_architecture}")];
        self.compile_library(file, &format!("libnvrtc.so.{major}"), &defines);
    }

    /// Runs the CLI with the temporary directory in place of each `@` in `environment`, and the reverse in its output.
    fn run_cli(&self, arguments: &[&str], environment: &[(&str, &str)]) -> (bool, String) {
        let root = self.0.path().to_str().unwrap();
        let defaults = [
            ("LD_LIBRARY_PATH", "@/driver"),
            ("EMULATOR_CAPABILITY", ARCHITECTURE),
            ("CUDA_HOME", ""),
            ("CUDA_PATH", ""),
            ("CONDA_PREFIX", ""),
        ];
        let expanded: Vec<_> = defaults
            .iter()
            .chain(environment)
            .map(|&(name, value)| (name, value.replace('@', root)))
            .collect();
        let (succeeded, output) = run_cli(
            arguments,
            &expanded.iter().map(|(name, value)| (*name, value.as_str())).collect::<Vec<_>>(),
        );
        (succeeded, output.replace(root, "@"))
    }

    /// A fake NVRTC cannot compile, so the error of a solve names the library that was chosen.
    #[track_caller]
    fn assert_error_contains(&self, environment: &[(&str, &str)], expected_messages: &[&str]) {
        let (succeeded, output) = self.run_cli(&SOLVE_ARGUMENTS, environment);
        for message in expected_messages {
            assert!(
                !succeeded && output.matches(message).count() == 1,
                "expected {message:?} once: {output}"
            );
        }
    }
}

#[test]
#[ignore = "needs the emulator"]
fn stub_directory_does_not_hide_driver_or_nvrtc() {
    let installation = Installation::new();
    installation.compile_library("stubs/libcuda.so", "libcuda.so.1", &[]);
    installation.compile_library("stubs/libnvrtc.so", "libnvrtc.so.13", &[]);
    fs::copy(
        get_emulator_directory().join("libnvrtc.so"),
        installation.prepare_path("driver/libnvrtc.so.13"),
    )
    .unwrap();
    let environment = [("LD_LIBRARY_PATH", "@/stubs:@/driver"), ("EMULATOR_CAPABILITY", "90")];
    let assert_check_passes = || {
        let (succeeded, output) = installation.run_cli(&build_check_arguments("wdwd"), &environment);
        assert!(succeeded, "{output}");
    };
    assert_check_passes();
    // Container images often add this link, so that programs start without a GPU.
    fs::hard_link(
        installation.prepare_path("stubs/libcuda.so"),
        installation.prepare_path("stubs/libcuda.so.1"),
    )
    .unwrap();
    assert_check_passes();
}

#[test]
#[ignore = "needs the emulator"]
fn unsuitable_nvrtc_is_named_and_skipped() {
    let installation = Installation::new();
    installation.compile_library("stubs/libnvrtc.so", "libnvrtc.so.12", &[]);
    installation.add_nvrtc("old/libnvrtc.so", 11, ARCHITECTURE);
    installation.add_nvrtc("new/libnvrtc.so.13", 13, ARCHITECTURE);
    installation.add_nvrtc("hopper/libnvrtc.so.12", 12, "90");
    fs::write(installation.prepare_path("corrupt/libnvrtc.so.12"), "").unwrap();
    let environment = [
        ("LD_LIBRARY_PATH", "@/stubs:@/old:@/new:@/hopper:@/corrupt:@/driver"),
        ("EMULATOR_DRIVER", "12040"),
    ];
    installation.assert_error_contains(
        &environment,
        &[
            "no NVRTC (libnvrtc) was found for sm_990 and the driver @/driver/libcuda.so.1 (CUDA 12.4)",
            "pip install --upgrade nvidia-cuda-nvrtc-cu12",
            "rejected @/stubs/libnvrtc.so: it is a stub",
            "rejected @/old/libnvrtc.so: it is from CUDA 11.0, but the kernels require 12 or later",
            "rejected @/new/libnvrtc.so.13: it is from CUDA 13.0, but the driver supports only CUDA 12",
            "rejected @/hopper/libnvrtc.so.12: it is from CUDA 12.0, which does not support sm_990",
            "rejected @/corrupt/libnvrtc.so.12: it cannot be loaded (@/corrupt/libnvrtc.so.12: file too short)",
        ],
    );
    installation.add_nvrtc("toolkit/lib64/libnvrtc.so.12", 12, ARCHITECTURE);
    installation.assert_error_contains(
        &[&environment[..], &[("CUDA_HOME", "@/toolkit")]].concat(),
        &["NVRTC 12.0 (@/toolkit/lib64/libnvrtc.so.12) cannot compile"],
    );
}

#[test]
#[ignore = "needs the emulator"]
fn nvrtc_locations_are_searched_in_documented_order() {
    let installation = Installation::new();
    installation.add_nvrtc("libnvrtc.so.13", 13, ARCHITECTURE);
    let mut environment = Vec::new();
    // Each location takes precedence over those before it.
    for (variable, value, directory) in [
        ("CONDA_PREFIX", "@/conda", "conda/lib"),
        ("CUDA_PATH", "@/cuda_path", "cuda_path/lib64"),
        ("CUDA_HOME", "@/cuda_home", "cuda_home/lib64"),
        ("LD_PRELOAD", "@/loaded/libnvrtc.so.13", "loaded"),
        ("LD_LIBRARY_PATH", "@/driver:@/library_path", "library_path"),
    ] {
        let file = format!("{directory}/libnvrtc.so.13");
        fs::copy(installation.prepare_path("libnvrtc.so.13"), installation.prepare_path(&file)).unwrap();
        environment.push((variable, value));
        installation.assert_error_contains(&environment, &[&format!("NVRTC 13.0 (@/{file}) cannot compile")]);
    }
}

#[test]
#[ignore = "needs the emulator"]
fn builtins_are_loaded_from_directory_of_nvrtc() {
    let (installation, environment) = (Installation::new(), [("CUDA_HOME", "@/toolkit")]);
    installation.add_nvrtc("toolkit/lib64/libnvrtc.so.13", 13, ARCHITECTURE);
    installation.assert_error_contains(&environment, &["builtins missing"]);
    installation.compile_library("toolkit/lib64/libnvrtc-builtins.so.13.0", "libnvrtc-builtins.so.13.0", &[]);
    installation.assert_error_contains(&environment, &["builtins found"]);
}

#[test]
#[ignore = "needs the emulator"]
fn old_driver_is_named() {
    assert_cli_fails(&SOLVE_ARGUMENTS, &[("EMULATOR_DRIVER", "11080")], "libcuda.so (CUDA 11.8) is too old");
}

#[test]
#[ignore = "needs the emulator, on a machine without the NVIDIA driver"]
fn missing_driver_is_named() {
    let (installation, environment) = (Installation::new(), [("LD_LIBRARY_PATH", "@/stubs")]);
    let message = "the NVIDIA driver (libcuda) was not found";
    installation.assert_error_contains(&environment, &[message]);
    installation.compile_library("stubs/libcuda.so", "libcuda.so.1", &[]);
    installation.assert_error_contains(&environment, &[message, "rejected @/stubs/libcuda.so: it is a stub"]);
}
