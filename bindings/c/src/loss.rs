//! Batches of Sinkhorn losses and their gradients, in host or device memory.

use std::ffi::c_char;

use wasserkern::{
    BatchError, Completion, Cost, Destination, Loss, LossGradients, MatrixView, Result, Sinkhorn, View,
};

use crate::context::wk_context;
use crate::data::{Memory, borrow_slice, parse_or_default, require_non_null, wk_buffer, wk_matrix};
use crate::sinkhorn::{SolverOptions, build_geometry_error, build_warm_start_error, filter_nonzero};
use crate::status::{build_invalid_error, catch_batch_errors, catch_errors, wk_status};

/// The arrays of one loss. Zero those that are absent.
#[repr(C)]
pub struct wk_loss {
    /// Source points, n x d, and target points, m x d.
    pub x: wk_matrix,
    pub y: wk_matrix,
    /// Alternatively, an n x m cost matrix.
    pub c: wk_matrix,
    /// The weights, n x 1 and m x 1.
    pub a: wk_matrix,
    pub b: wk_matrix,
    /// The initial potentials of a warm start, n x 1 and m x 1.
    pub start_f: wk_matrix,
    pub start_g: wk_matrix,
}

/// Losses of any sizes. The options are those of `wk_problem`, and apply to every loss.
#[repr(C)]
pub struct wk_loss_batch {
    /// An array of `count` losses, in host memory.
    pub losses: *const wk_loss,
    pub count: usize,
    /// Whether each loss is the divergence, and not the value.
    pub is_divergence: bool,
    /// Whether the `data` of every matrix and buffer of a call is a device pointer on the context's GPU.
    pub is_on_device: bool,
    pub cost: *const c_char,
    pub rho_a: f64,
    pub rho_b: f64,
    pub eps: f64,
    pub relative_eps: f64,
    pub tol: f64,
    pub max_iterations: usize,
    pub fixed_iterations: usize,
}

/// The outputs of `wk_compute_loss_gradients`. Each holds the gradient of every loss, one after another. Set the buffers
/// to compute, and zero the others.
#[repr(C)]
pub struct wk_loss_gradients {
    /// For a cost matrix, this is the gradient in `c`, which is the plan.
    pub x: wk_buffer,
    pub y: wk_buffer,
    pub a: wk_buffer,
    pub b: wk_buffer,
}

impl wk_loss_batch {
    fn get_memory(&self) -> Memory {
        if self.is_on_device { Memory::Device } else { Memory::Host }
    }

    unsafe fn to_view<'a>(&self, name: &'static str, matrix: wk_matrix) -> Result<Option<View<'a>>> {
        // SAFETY: the caller upholds the crate's pointer contract.
        unsafe { matrix.to_optional_view_in(name, self.get_memory()) }
    }

    unsafe fn to_destination<'a>(
        &self,
        name: &'static str,
        buffer: wk_buffer,
    ) -> Result<Option<Destination<'a>>> {
        // SAFETY: the caller upholds the crate's pointer contract.
        unsafe { buffer.to_destination_in(name, self.get_memory()) }
    }

    unsafe fn to_records<'a>(&self, records: wk_matrix) -> Result<MatrixView<'a, f64>> {
        // SAFETY: the caller upholds the crate's pointer contract.
        let records = unsafe { records.to_view_in("records", self.get_memory()) }?;
        records.typed().ok_or_else(|| build_invalid_error("records", "bits is 32; it must be 64"))
    }

    unsafe fn to_loss<'a>(&self, arrays: &wk_loss, cost: Cost) -> Result<Loss<'a>> {
        // SAFETY: the caller upholds the crate's pointer contract.
        unsafe {
            let loss = match (self.to_view("c", arrays.c)?, self.to_view("x", arrays.x)?) {
                (Some(_), Some(_)) => return Err(build_geometry_error()),
                (Some(c), None) => Loss::matrix(c),
                _ => {
                    let memory = self.get_memory();
                    Loss::points(arrays.x.to_view_in("x", memory)?, arrays.y.to_view_in("y", memory)?)
                }
            };
            let loss = loss
                .debias(self.is_divergence)
                .cost(cost)
                .weights(
                    self.to_view("a", arrays.a)?.map(Into::into),
                    self.to_view("b", arrays.b)?.map(Into::into),
                )
                .unbalanced(filter_nonzero(self.rho_a), filter_nonzero(self.rho_b));
            match (self.to_view("start_f", arrays.start_f)?, self.to_view("start_g", arrays.start_g)?) {
                (Some(f), Some(g)) => Ok(loss.warm_start(f, g)),
                (None, None) => Ok(loss),
                _ => Err(build_warm_start_error()),
            }
        }
    }

    unsafe fn to_losses<'a>(&self) -> Result<Vec<Loss<'a>>> {
        // SAFETY: the caller upholds the crate's pointer contract.
        unsafe {
            let cost = parse_or_default(self.cost)?;
            borrow_slice("losses", self.losses, self.count)?
                .iter()
                .map(|arrays| self.to_loss(arrays, cost))
                .collect()
        }
    }
}

/// Runs `body` on the batch's solver and losses.
unsafe fn run_batch(
    context: Option<&wk_context>,
    batch: Option<&wk_loss_batch>,
    body: impl FnOnce(&wk_loss_batch, &Sinkhorn<'_>, &[Loss<'_>]) -> Result<(), BatchError>,
) -> wk_status {
    catch_batch_errors(|| {
        let batch @ &wk_loss_batch { eps, relative_eps, tol, max_iterations, fixed_iterations, .. } =
            require_non_null("batch", batch)?;
        let solver = SolverOptions { eps, relative_eps, tol, max_iterations, fixed_iterations }
            .build_solver(context)?;
        // SAFETY: the caller upholds the crate's pointer contract.
        body(batch, &solver, &unsafe { batch.to_losses() }?)
    })
}

/// Writes the number of doubles in the records of `batch` to `len`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wk_count_record_elements(
    batch: Option<&wk_loss_batch>,
    len: Option<&mut usize>,
) -> wk_status {
    catch_errors(|| {
        // SAFETY: the caller upholds the crate's pointer contract.
        let losses = unsafe { require_non_null("batch", batch)?.to_losses() }?;
        *require_non_null("len", len)? =
            losses.iter().map(Loss::count_record_elements).fold(0, usize::saturating_add);
        Ok(())
    })
}

/// Solves a batch, and writes its `records` (doubles) and, if requested, one of `values` for each loss.
///
/// With `is_on_device`, it does not wait for the GPU if the iterations are fixed or the context's stream is being
/// captured. It then sets `*is_pending`, which may be null, and a failed loss has a NaN value and NaN gradients.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wk_solve_losses(
    context: Option<&wk_context>,
    batch: Option<&wk_loss_batch>,
    records: wk_buffer,
    values: wk_buffer,
    is_pending: *mut bool,
) -> wk_status {
    let mut completion = Completion::Completed;
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        let status = run_batch(context, batch, |batch, solver, losses| {
            let records = require_non_null("records", batch.to_destination("records", records)?)?;
            completion = solver.solve_losses(losses, records, batch.to_destination("values", values)?)?;
            Ok(())
        });
        if !is_pending.is_null() {
            is_pending.write(completion == Completion::Pending);
        }
        status
    }
}

/// Writes the gradients of the values in `records`, which is the column that `wk_solve_losses` wrote for `batch`. Each is
/// multiplied by its element of the column `grad_output`, if that is given. With `is_on_device`, it does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wk_compute_loss_gradients(
    context: Option<&wk_context>,
    batch: Option<&wk_loss_batch>,
    records: wk_matrix,
    grad_output: wk_matrix,
    gradients: Option<&wk_loss_gradients>,
) -> wk_status {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        run_batch(context, batch, |batch, solver, losses| {
            let gradients = require_non_null("gradients", gradients)?;
            let outputs = LossGradients {
                x: batch.to_destination("gradient_x", gradients.x)?,
                y: batch.to_destination("gradient_y", gradients.y)?,
                a: batch.to_destination("gradient_a", gradients.a)?,
                b: batch.to_destination("gradient_b", gradients.b)?,
            };
            let grad_output = batch.to_view("grad_output", grad_output)?;
            solver.compute_loss_gradients(losses, batch.to_records(records)?, grad_output, outputs)
        })
    }
}

/// Waits for a pending call of `wk_solve_losses`, or for a replay of its CUDA graph on the context's stream, and returns
/// its status. The inputs must not have changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wk_check_losses(
    context: Option<&wk_context>,
    batch: Option<&wk_loss_batch>,
    records: wk_matrix,
) -> wk_status {
    // SAFETY: the caller upholds the crate's pointer contract.
    unsafe {
        run_batch(context, batch, |batch, solver, losses| {
            solver.check_losses(losses, batch.to_records(records)?)
        })
    }
}
