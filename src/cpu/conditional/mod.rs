//! Conditional-softmax transport, forward and backward, without an `n × m` buffer. [`Conditional`] gives the formulas.
//!
//! Each SIMD lane holds one row. A *panel* is `NR` rows (two vectors), a *step* is one target for each of them, and a
//! *tile* is a `[step][row]` array for one panel. Row reductions therefore need no shuffles, and the lanes are full for
//! ten targets as for ten thousand. As in FlashAttention (Dao et al., 2022), the backward pass recomputes `p`.

mod costs;
mod expansion;
mod gradient;
mod layout;
mod prior;
mod softmax;

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use costs::PairwiseCosts;
use layout::{RowPanel, SupportLayout};
use softmax::{PanelSoftmax, compute_expected_costs};

use super::context::CpuContext;
use super::elementwise::is_all_finite;
use super::gemm::PackedPanels;
use super::partition::{Partition, split_range};
use super::scratch::with_thread_scratch;
use super::simd::{Float, MAX_LANES, Simd, SimdVector, Vector, lane_count, vectorised};
use crate::array::{View, with_output};
use crate::backend::{Conditional, ConditionalPass, Finiteness, Prior, Support, build_zero_prior_error};
use crate::error::Result;

/// One number for each row of a panel.
type PanelVector<I, T> = [SimdVector<I, T>; 2];

type PanelVisitor<'v, I, T> = &'v mut dyn FnMut(&RowPanel<'_>, &PanelSoftmax<I, T>, PanelScratch<'_, T>);

/// The number of multiply-adds between cancellation checks.
const POLL_INTERVAL_WORK: usize = 1 << 18;

struct ConditionalKernel<'a, I, T> {
    simd: I,
    cpu: CpuContext<'a>,
    problem: &'a Conditional<View<'a>, &'a [u32]>,
    layout: &'a SupportLayout<'a>,
    costs: PairwiseCosts<'a, I, T>,
    /// The costs that determine `p`, if they differ from `costs`.
    frozen_costs: Option<PairwiseCosts<'a, I, T>>,
    /// The costs of a Student-t prior.
    prior_costs: Option<PairwiseCosts<'a, I, T>>,
    is_all_finite: AtomicBool,
}

/// A thread's tiles and buffers for one panel.
struct PanelScratch<'s, T> {
    costs: &'s mut [T],
    /// The prior `q`, which the softmax replaces by unnormalised `p`.
    probabilities: &'s mut [T],
    /// The derivative of each cost with respect to its coordinate sum. Empty unless the gradients need it.
    derivatives: &'s mut [T],
    /// The panel's rows, padded like the targets.
    x: &'s mut [T],
    /// Scratch of the same size as `x`.
    workspace: &'s mut [T],
    /// Scratch of twice that size, for [`expansion`].
    expansion: &'s mut [T],
}

/// What a pass needs from each panel. Each variant includes the previous one.
#[derive(Clone, Copy, PartialEq)]
enum PanelOutputs {
    Values,
    Probabilities,
    Derivatives,
}

pub(super) fn run_pass<I: Simd, T: Float>(
    simd: I,
    problem: &Conditional<View<'_>, &[u32]>,
    pass: ConditionalPass<'_>,
    cpu: CpuContext<'_>,
) -> Result<Finiteness> {
    let layout = &SupportLayout::new(problem, cpu)?;
    let load_costs =
        |x, y, target_costs, cost| PairwiseCosts::<I, T>::new(simd, [x, y], target_costs, cost, layout, cpu);
    let mut costs = load_costs(problem.x, problem.y, problem.target_costs, problem.cost)?;
    if !matches!(problem.support, Support::Lists { .. }) {
        costs.enable_expansion(problem.lambda, cpu)?;
    }
    let frozen_costs = problem
        .frozen
        .map(|(x, y, target_costs)| load_costs(x, y, target_costs, problem.cost))
        .transpose()?;
    let prior_costs = match problem.prior {
        Prior::StudentT { x, y, cost } => Some(load_costs(x, y, None, cost)?),
        _ => None,
    };
    if !costs.is_finite || frozen_costs.iter().chain(&prior_costs).any(|costs| !costs.is_finite) {
        return Ok(Finiteness::NonFinite);
    }
    let kernel = ConditionalKernel {
        simd,
        cpu,
        problem,
        layout,
        costs,
        frozen_costs,
        prior_costs,
        is_all_finite: AtomicBool::new(true),
    };
    match pass {
        ConditionalPass::Values(out) => with_output!(out, out => kernel.compute_values(out)?),
        ConditionalPass::Plan(out) => with_output!(out, out => kernel.compute_plan(out)?),
        ConditionalPass::Gradients { weights, x, y, target_costs } => {
            kernel.compute_gradients(weights, [x, y], target_costs)?
        }
    }
    Ok(Finiteness::from_flag(kernel.is_all_finite.into_inner()))
}

impl<I: Simd, T: Float> ConditionalKernel<'_, I, T> {
    const NR: usize = PackedPanels::<I, T>::NR;

    fn record_finiteness(&self, is_finite: bool) {
        if !is_finite {
            self.is_all_finite.store(false, Ordering::Relaxed);
        }
    }

    /// At most `max_chunks` chunks of whole panels.
    fn partition_rows(&self, max_chunks: usize) -> Partition {
        let dimension = self.costs.dimension + self.prior_costs.as_ref().map_or(0, |prior| prior.dimension);
        let work = (self.layout.pair_count + 8 * self.layout.row_count).saturating_mul(2 * dimension + 48);
        Partition::with_alignment(self.layout.row_count, (work >> 19).min(max_chunks), 2 * MAX_LANES)
    }

    /// Computes the softmax of each panel of `rows`, and calls `visit` on it.
    fn for_each_panel(
        &self,
        rows: Range<usize>,
        outputs: PanelOutputs,
        visit: PanelVisitor<'_, I, T>,
    ) -> Result<()> {
        self.cpu.poll_observer()?;
        let dimension =
            self.costs.dimension.max(self.prior_costs.as_ref().map_or(0, |prior| prior.dimension));
        let (tile_len, points_len) =
            (self.layout.max_step_count * Self::NR, dimension.next_multiple_of(MAX_LANES) * Self::NR);
        let derivatives_len =
            if outputs == PanelOutputs::Derivatives && !self.costs.is_linear() { tile_len } else { 0 };
        with_thread_scratch(
            [tile_len, tile_len, derivatives_len, points_len, points_len, 2 * points_len],
            |[costs, probabilities, derivatives, x, workspace, expansion]| {
                let mut work_since_poll = 0;
                for rows in split_range(rows, Self::NR) {
                    let panel = self.layout.build_panel(rows);
                    let len = panel.step_count * Self::NR;
                    work_since_poll += len * dimension;
                    if work_since_poll >= POLL_INTERVAL_WORK {
                        self.cpu.poll_observer()?;
                        work_since_poll = 0;
                    }
                    let (costs, probabilities, derivatives) = (
                        &mut costs[..len],
                        &mut probabilities[..len],
                        &mut derivatives[..len.min(derivatives_len)],
                    );
                    let mut scratch =
                        PanelScratch { costs, probabilities, derivatives, x, workspace, expansion };
                    let softmax = self.compute_softmax(&panel, outputs, &mut scratch)?;
                    visit(&panel, &softmax, scratch);
                }
                Ok(())
            },
        )
    }

    /// Computes a panel's softmax. Afterwards `scratch` holds the unnormalised `p`, and the costs, derivatives and rows
    /// of `self.costs`.
    fn compute_softmax(
        &self,
        panel: &RowPanel<'_>,
        outputs: PanelOutputs,
        scratch: &mut PanelScratch<'_, T>,
    ) -> Result<PanelSoftmax<I, T>> {
        let (Conditional { lambda, normalise, prior, .. }, simd) = (*self.problem, self.simd);
        let fill_costs = |costs: &PairwiseCosts<'_, I, T>, scratch: &mut PanelScratch<'_, T>| {
            self.record_finiteness(costs.load_rows(panel, scratch.x));
            costs.compute_costs(
                panel,
                [scratch.x, scratch.workspace],
                Some(scratch.expansion),
                scratch.costs,
                scratch.derivatives,
            )
        };
        let is_uniform = matches!(prior, Prior::Uniform);
        if !is_uniform {
            self.record_finiteness(self.fill_prior(
                panel,
                scratch.probabilities,
                [scratch.x, scratch.workspace],
            )?);
        }
        fill_costs(self.frozen_costs.as_ref().unwrap_or(&self.costs), scratch)?;
        let mut fast_result = None;
        if is_uniform {
            let counts = panel.mask_unsupported(scratch.costs, Self::NR, f64::INFINITY);
            let probabilities =
                if outputs == PanelOutputs::Values { &mut [][..] } else { &mut *scratch.probabilities };
            fast_result =
                PanelSoftmax::try_uniform(simd, lambda, normalise, (scratch.costs, &counts), probabilities);
            if fast_result.is_none() {
                self.fill_prior(panel, scratch.probabilities, [scratch.x, scratch.workspace])?;
            }
        }
        let softmax = fast_result.unwrap_or_else(|| {
            PanelSoftmax::new(simd, lambda, normalise, scratch.costs, scratch.probabilities)
        });
        self.record_finiteness(softmax.is_finite);
        if let Some(lane) = softmax.iter_empty_lanes().find(|&lane| panel.has_support(lane))
            && self.is_all_finite.load(Ordering::Relaxed)
        {
            return Err(build_zero_prior_error(panel.get_row_index(lane)));
        }
        if self.frozen_costs.is_some() {
            fill_costs(&self.costs, scratch)?;
        }
        Ok(softmax)
    }

    fn compute_values<O: Float>(&self, out: &mut [O]) -> Result<()> {
        let (simd, outputs) = (
            self.simd,
            if self.frozen_costs.is_some() { PanelOutputs::Probabilities } else { PanelOutputs::Values },
        );
        let compute_chunk = |(rows, mut out): (Range<usize>, &mut [O])| {
            self.for_each_panel(rows, outputs, &mut |panel, softmax, scratch| {
                let values = match self.frozen_costs {
                    Some(_) => vectorised!(
                        simd,
                        compute_expected_costs(simd, scratch.costs, scratch.probabilities, softmax.scale)
                    ),
                    None => softmax.values,
                };
                let (values, out) = (to_array::<I, T>(simd, values), out.split_off_mut(..panel.rows.len()));
                out.into_iter()
                    .flatten()
                    .zip(values)
                    .for_each(|(out, value)| *out = O::from_f64(value.to_f64()));
            })
        };
        self.layout.write_in_input_order(out, self.cpu, |out| {
            self.cpu.for_each_chunk(self.partition_rows(usize::MAX).zip_chunks(out, 1), compute_chunk)
        })?;
        self.record_finiteness(is_all_finite(simd, out));
        Ok(())
    }

    fn compute_plan<O: Float>(&self, mut out: &mut [O]) -> Result<()> {
        // Sorting by label scatters a panel's rows, so each row of the plan is borrowed through its own mutex.
        let mut split_off_row = |i| {
            Mutex::new(out.split_off_mut(..self.layout.get_plan_row_len(i)).expect("out has every plan row"))
        };
        let plan_rows: Vec<_> = (0..self.layout.row_count).map(&mut split_off_row).collect();
        self.cpu.for_each_chunk(self.partition_rows(usize::MAX).iter_ranges(), |rows| {
            self.for_each_panel(rows, PanelOutputs::Probabilities, &mut |panel, softmax, scratch| {
                let scales = to_array::<I, T>(self.simd, softmax.scale);
                // The transposing read is blocked, so that 128 steps of the tile stay in the L1 cache.
                for steps in split_range(0..panel.step_count, 128) {
                    for (lane, position) in panel.rows.clone().enumerate() {
                        let Ok(mut plan_row) = plan_rows[self.layout.get_row_index(position)].lock() else {
                            continue;
                        };
                        for step in steps.start..steps.end.min(plan_row.len()) {
                            let probability = scratch.probabilities[step * Self::NR + lane];
                            plan_row[panel.get_plan_column(step)] =
                                O::from_f64(probability.to_f64() * scales[lane].to_f64());
                        }
                    }
                }
            })
        })
    }
}

/// Loads one step of a tile.
#[inline(always)]
fn load_step<I: Simd, T: Float>(simd: I, step: &[T]) -> PanelVector<I, T> {
    [simd.load(step), simd.load(&step[lane_count::<I, T>()..])]
}

#[inline(always)]
fn store_step<V: Vector>(row: [V; 2], step: &mut [V::Elem]) {
    row[0].store(step);
    row[1].store(&mut step[V::LANES..]);
}

fn to_array<I: Simd, T: Float>(simd: I, row: PanelVector<I, T>) -> [T; 2 * MAX_LANES] {
    let mut array = [T::zeroed(); 2 * MAX_LANES];
    vectorised!(simd, store_step(row, &mut array));
    array
}
