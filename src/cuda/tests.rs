//! Compiles the modules with NVRTC, which needs no GPU or driver.
//!
//! A `.cu` file may contain these comments:
//! - `// ALLOW_SPILLS: reason`, if it spills registers in cold code;
//! - `// SLOW_COMPILATION: reason`, if compiling each variant for each code path would take too long for CI.

use std::env;
use std::path::Path;

use rayon::prelude::*;

use super::driver::Compiler;
use super::modules::Module;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Release {
    Oldest,
    Latest,
}

type Target = (i32, Release);

/// One target for each code path of the kernels.
const CODE_PATHS: [Target; 3] = [(75, Release::Oldest), (80, Release::Latest), (90, Release::Latest)];
const OTHER_TARGETS: [Target; 5] = [
    (120, Release::Latest),
    (100, Release::Latest),
    (90, Release::Oldest),
    (86, Release::Oldest),
    (89, Release::Latest),
];
/// Register allocation differs between releases, so only the latest must be free of spills.
const SPILL_FREE_TARGETS: [Target; 2] = [(80, Release::Latest), (90, Release::Latest)];

fn has_marker(module: Module, marker: &str) -> bool {
    module.get_source_file().generate_source().contains(&format!("// {marker}:"))
}

/// Every module for each code path, and one variant of each file for one of `OTHER_TARGETS`. The variants of a slow file
/// are instead compiled once each, for different targets.
fn list_covering_matrix(modules: &[Module], is_slow: impl Fn(Module) -> bool) -> Vec<(Module, Target)> {
    let all_targets = [&CODE_PATHS[..], &OTHER_TARGETS].concat();
    let mut other_targets = OTHER_TARGETS.into_iter().cycle();
    let mut matrix = Vec::new();
    for (index, &module) in modules.iter().enumerate() {
        let path = module.get_source_file().path;
        let variant_index =
            modules[..index].iter().filter(|other| other.get_source_file().path == path).count();
        if is_slow(module) {
            matrix.push((module, all_targets[variant_index % all_targets.len()]));
            continue;
        }
        matrix.extend(CODE_PATHS.map(|target| (module, target)));
        if variant_index == 0 {
            matrix.extend(other_targets.next().map(|target| (module, target)));
        }
    }
    matrix
}

/// Every module for every architecture, with each release that supports it.
fn list_full_matrix(modules: &[Module]) -> Vec<(Module, Target)> {
    let oldest = [75, 80, 86, 89, 90].map(|architecture| (architecture, Release::Oldest));
    let latest = [75, 80, 86, 89, 90, 100, 120].map(|architecture| (architecture, Release::Latest));
    modules
        .iter()
        .flat_map(|&module| oldest.into_iter().chain(latest).map(move |target| (module, target)))
        .collect()
}

#[test]
fn covering_matrix_has_every_target_and_each_slow_variant_once() {
    let (modules, is_slow) = (Module::list_all(), |module| matches!(module, Module::Matmul(_)));
    let matrix = list_covering_matrix(&modules, is_slow);
    let list_targets = |select: &dyn Fn(Module) -> bool| -> Vec<Target> {
        matrix.iter().filter(|entry| select(entry.0)).map(|entry| entry.1).collect()
    };
    for module in modules {
        let targets = list_targets(&|other| other == module);
        assert!(
            if is_slow(module) { targets.len() == 1 } else { targets.starts_with(&CODE_PATHS) },
            "{module:?}"
        );
    }
    assert!(list_targets(&is_slow).starts_with(&CODE_PATHS));
    assert!(OTHER_TARGETS.iter().all(|target| list_targets(&|module| !is_slow(module)).contains(target)));
}

/// A failed layout assertion or a warning from ptxas is an error. `scripts/test-cuda` describes the environment variables.
#[test]
#[ignore = "needs NVRTC; scripts/test-cuda runs it"]
fn every_kernel_compiles() {
    let compilers = ["OLDEST_NVRTC", "LATEST_NVRTC"]
        .map(|variable| Compiler::open(Path::new(&env::var_os(variable).expect(variable))).expect(variable));
    let compile = |(module, target @ (architecture, release)): (Module, Target)| {
        let mut options = vec!["--ptxas-options=--warning-as-error"];
        if SPILL_FREE_TARGETS.contains(&target) && !has_marker(module, "ALLOW_SPILLS") {
            options.push("--ptxas-options=--warn-on-spills");
        }
        let compiler = &compilers[release as usize];
        let image = compiler
            .compile_module(module, architecture, &options)
            .map_err(|error| format!("{module:?}: {error}"))?;
        // The emulator's replacement for NVRTC does not return an ELF file.
        assert!(image.starts_with(b"\x7fELF"));
        if let Some(directory) = env::var_os("WASSERKERN_CUBINS") {
            let (file, defines) =
                (module.get_source_file().path.replace('/', "-"), module.list_defines().join("-"));
            let name = format!("{file}-{defines}-sm_{architecture}-nvrtc{}.cubin", compiler.version[0]);
            std::fs::write(Path::new(&directory).join(name), image).unwrap();
        }
        Ok(())
    };
    let matrix = if env::var_os("WASSERKERN_FULL_MATRIX").is_some() {
        list_full_matrix(&Module::list_all())
    } else {
        list_covering_matrix(&Module::list_all(), |module| has_marker(module, "SLOW_COMPILATION"))
    };
    let failures: Vec<String> = matrix.into_par_iter().map(compile).filter_map(Result::err).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
