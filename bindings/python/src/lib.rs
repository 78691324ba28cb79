//! The extension module `wasserkern._native`. It converts arguments and results, and has no numerical logic.

mod array;
mod checksum;
mod columns;
mod conditional;
mod cuda;
mod dense;
mod device;
mod error;
mod inputs;
mod losses;
mod matrix_batch;
mod models;
mod neighbours;
mod options;
mod regularised;
mod retained;
mod shards;
mod signs;
mod solution;
mod solvers;
mod state;
mod threads;
mod types;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::conditional::{Conditional, ConditionalSolver, sample_weights};
    #[pymodule_export]
    use crate::cuda::{CudaArray, CudaStream};
    #[pymodule_export]
    use crate::dense::Dense;
    #[pymodule_export]
    use crate::error::NotConverged;
    #[pymodule_export]
    use crate::losses::LossSolver;
    #[pymodule_export]
    use crate::matrix_batch::SolutionBatch;
    #[pymodule_export]
    use crate::models::{Model, fit_clustering, fit_embedding, fit_pairing, fit_sets};
    #[pymodule_export]
    use crate::neighbours::nearest_neighbours;
    #[pymodule_export]
    use crate::regularised::{Regularised, log_squared, regularised_into, wdwd};
    #[pymodule_export]
    use crate::shards::Shard;
    #[pymodule_export]
    use crate::signs::{Estimate, rademacher_linear, sign_product};
    #[pymodule_export]
    use crate::solution::{Divergence, Solution};
    #[pymodule_export]
    use crate::solvers::{sinkhorn, sinkhorn_batch, sinkhorn_divergence, sinkhorn_matrix, sinkhorn_plan};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        // An entry that is not a path cannot contain NVRTC.
        let python_path = module.py().import("sys")?.getattr("path")?.try_iter()?;
        wasserkern::Device::set_python_path(
            python_path.filter_map(|entry| entry.ok()?.extract().ok()).collect(),
        );
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
