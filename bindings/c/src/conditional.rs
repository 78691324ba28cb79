//! Conditional-softmax transport.

use std::ffi::c_char;

use wasserkern::{Conditional, PairCost, Prior, Result, Support, View};

use crate::context::{create_runtime, wk_context};
use crate::data::{borrow_optional_slice, borrow_slice, read_string, require_non_null, wk_buffer, wk_matrix};
use crate::status::{build_invalid_error, catch_errors, wk_status};

/// F[i] = -lambda ln sum_j q[i][j] exp(-c[i][j] / lambda). Any field but `x` and `lambda` may be zero or null.
#[repr(C)]
pub struct wk_conditional {
    /// Source points, n x d, and target points, m x d. Without `y`, the targets of a point are the other rows of `x`.
    pub x: wk_matrix,
    pub y: wk_matrix,
    /// The temperature. Zero gives the hard minimum, and infinity the mean.
    pub lambda: f64,
    /// c = distance^r: "euclidean" (the default, with r = 2), "sqeuclidean", "l1" or "cosine" (r = 1); or "log1p".
    pub cost: *const c_char,
    pub r: f64,
    /// m x 1: `target_costs[j]` is added to c[i][j].
    pub target_costs: wk_matrix,
    /// q: m x 1 or n x m; with `starts`, one row for each entry of `targets`. The default is uniform.
    pub prior: wk_matrix,
    /// If true, the rows of q are not normalised to sum to 1.
    pub unnormalised: bool,
    /// n and m labels, which restrict the support to pairs with equal labels. Without `y`, `labels_x` is used for both.
    pub labels_x: *const u32,
    pub labels_y: *const u32,
    /// Alternatively, a support in CSR format: the targets of point i are `targets[k]` for
    /// `starts[i] <= k < starts[i + 1]`.
    pub starts: *const u32,
    pub targets: *const u32,
    /// n weights. The gradients are those of sum_i weights[i] F[i]; the default is ones.
    pub weights: *const f64,
}

/// The outputs of `wk_conditional_softmax`. Set the buffers to compute, and zero the others.
#[repr(C)]
pub struct wk_conditional_outputs {
    /// F: n values, in the element type of the points or as double.
    pub values: wk_buffer,
    /// n x m, with rows that sum to 1.
    pub plan: wk_buffer,
    /// Without `y`, the gradient with respect to `x` is `gradient_x + gradient_y`.
    pub gradient_x: wk_buffer,
    pub gradient_y: wk_buffer,
}

impl wk_conditional {
    unsafe fn to_problem(&self) -> Result<Conditional<View<'_>, &[u32]>> {
        // SAFETY: the caller upholds the crate's pointer contract.
        unsafe {
            let (x, y) = (self.x.to_view("x")?, self.y.to_optional_view("y")?);
            let (n, m) = (x.rows(), y.unwrap_or(x).rows());
            let problem =
                y.map_or(Conditional::within(x, self.lambda), |y| Conditional::between(x, y, self.lambda));
            let starts = borrow_optional_slice("starts", self.starts, n.saturating_add(1))?;
            let support = match (borrow_optional_slice("labels_x", self.labels_x, n)?, starts) {
                (Some(_), Some(_)) => {
                    return Err(build_invalid_error(
                        "labels_x",
                        "cannot be combined with starts; specify either labels or lists",
                    ));
                }
                (Some(x), None) if y.is_none() => Support::Labels { x, y: x },
                (Some(x), None) => Support::Labels { x, y: borrow_slice("labels_y", self.labels_y, m)? },
                (None, Some(starts)) => Support::Lists {
                    starts,
                    targets: borrow_slice("targets", self.targets, starts[n] as usize)?,
                },
                (None, None) => Support::All,
            };
            let prior = match self.prior.to_optional_view("prior")? {
                None => Prior::Uniform,
                Some(q) if starts.is_some() => Prior::Edges(q),
                Some(q) if q.shape() == (m, 1) => Prior::Targets(q),
                Some(q) => Prior::Pairs(q),
            };
            let cost =
                PairCost::named(&read_string(self.cost, c"euclidean"), (self.r != 0.0).then_some(self.r))?;
            let problem = problem.cost(cost).support(support).prior(prior);
            let problem = self
                .target_costs
                .to_optional_view("target_costs")?
                .into_iter()
                .fold(problem, Conditional::target_costs);
            Ok(if self.unnormalised { problem.unnormalised() } else { problem })
        }
    }
}

/// Computes the conditional softmax, which is a Sinkhorn half-iteration. Only `plan` requires n x m memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wk_conditional_softmax(
    context: Option<&wk_context>,
    problem: Option<&wk_conditional>,
    outputs: Option<&wk_conditional_outputs>,
) -> wk_status {
    // SAFETY: the caller upholds the crate's pointer contract.
    catch_errors(|| unsafe {
        let (runtime, descriptor, out) = (
            create_runtime(context)?,
            require_non_null("problem", problem)?,
            require_non_null("outputs", outputs)?,
        );
        let problem = descriptor.to_problem()?;
        out.values.write_if_requested("values", |out| problem.values_into(&runtime, out))?;
        out.plan.write_if_requested("plan", |out| out.copy_from(&problem.plan::<f64>(&runtime)?))?;
        if out
            .gradient_x
            .to_destination("gradient_x")?
            .or(out.gradient_y.to_destination("gradient_y")?)
            .is_none()
        {
            return Ok(());
        }
        let gradients = problem
            .gradients(&runtime, borrow_optional_slice("weights", descriptor.weights, descriptor.x.rows)?)?;
        out.gradient_x.write_if_requested("gradient_x", |out| out.copy_from(&gradients.x))?;
        out.gradient_y.write_if_requested("gradient_y", |out| out.copy_from(&gradients.y))
    })
}
