//! Compilation from several threads.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::{env, fs, thread};

use wasserkern::{Device, Matrix, Runtime, sign_product};

/// The emulator's NVRTC runs `g++`. This replacement records the compilation of each module, and fails if it is a
/// repetition, or if no second module has started within 20 s.
const COMPILER_SCRIPT: &str = r#"#!/bin/bash
if [[ " $* " == *" -c "* ]]; then
    mkdir "$COMPILATION_DIRECTORY/$(cksum <<<"$*")" || { echo "a module was compiled twice" >&2; exit 1; }
    until [ "$(ls "$COMPILATION_DIRECTORY" | wc -l)" -ge 2 ]; do
        [ $SECONDS -lt 20 ] || { echo "no other module is being compiled" >&2; exit 1; }
        sleep 0.05
    done
fi
PATH=${PATH#*:} exec g++ "$@"
"#;

/// Four threads request the f32 and the f64 variant of one kernel, two threads each.
fn call_from_threads() {
    let device = Device::cuda(0).unwrap();
    let x_f32 = Matrix::<f32>::from_vec(vec![3.0], 1, 1).unwrap();
    let x_f64 = Matrix::<f64>::from_vec(vec![3.0], 1, 1).unwrap();
    thread::scope(|scope| {
        for is_f32 in [true, true, false, false] {
            let (device, x_f32, x_f64) = (device.clone(), &x_f32, &x_f64);
            scope.spawn(move || {
                let runtime = Runtime::new(device);
                let sums = if is_f32 {
                    sign_product(&runtime, x_f32, 0, 0..1)
                } else {
                    sign_product(&runtime, x_f64, 0, 0..1)
                };
                assert_eq!(sums.unwrap().as_slice()[0].abs(), 3.0);
            });
        }
    });
}

#[test]
#[ignore = "needs the emulator"]
fn modules_compile_concurrently_and_once_each() {
    // The test runs itself in a child process, which has an empty cache and the replacement compiler.
    if env::var_os("COMPILATION_DIRECTORY").is_some() {
        return call_from_threads();
    }
    let [root, compilations] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let script = root.path().join("g++");
    fs::write(&script, COMPILER_SCRIPT).unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o700)).unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--ignored", "--exact", thread::current().name().unwrap()])
        .env("PATH", format!("{}:{}", root.path().display(), env::var("PATH").unwrap()))
        .env("WASSERKERN_CACHE", root.path().join("cache"))
        .env("COMPILATION_DIRECTORY", compilations.path())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    assert!(fs::read_dir(compilations.path()).unwrap().count() >= 2);
}
