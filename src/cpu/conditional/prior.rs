//! The prior `q` of a panel, with zeros outside each row's support.

use super::layout::RowPanel;
use super::{ConditionalKernel, store_step};
use crate::array::{MatrixView, Real, with_view};
use crate::backend::Prior;
use crate::cpu::partition::split_range;
use crate::cpu::simd::{Float, Simd, Vector, lane_count, vectorised};
use crate::error::Result;

impl<I: Simd, T: Float> ConditionalKernel<'_, I, T> {
    /// Fills `tile` with `q`. Returns whether every weight is finite and non-negative.
    pub(super) fn fill_prior(
        &self,
        panel: &RowPanel<'_>,
        tile: &mut [T],
        [x, packed]: [&mut [T]; 2],
    ) -> Result<bool> {
        let (simd, layout) = (self.simd, self.layout);
        match (self.problem.prior, panel.first_target) {
            (Prior::Uniform, _) => vectorised!(simd, tile.fill(T::from_f64(1.0))),
            (Prior::StudentT { .. }, _) => {
                let prior_costs = self.prior_costs.as_ref().expect("prior_costs is set for Prior::StudentT");
                self.record_finiteness(prior_costs.load_rows(panel, x));
                prior_costs.compute_costs(panel, [x, packed], None, tile, &mut [])?;
                vectorised!(simd, {
                    for costs in tile.chunks_exact_mut(lane_count::<I, T>()) {
                        let one = simd.splat_as::<T>(1.0);
                        (one / (one + simd.load(costs))).store(costs);
                    }
                });
            }
            (Prior::Targets(q), Some(first_target)) => vectorised!(simd, {
                for (step, out) in tile.chunks_exact_mut(Self::NR).enumerate() {
                    store_step(
                        [simd.splat_as::<T>(q.get(layout.get_target_index(first_target + step), 0)); 2],
                        out,
                    );
                }
            }),
            (Prior::Targets(q), None) => with_view!(q, q => {
                self.gather_pair_prior(panel, q.transposed().broadcast((layout.row_count, layout.target_count)), tile);
            }),
            (Prior::Pairs(q), _) => with_view!(q, q => self.gather_pair_prior(panel, q, tile)),
            (Prior::Edges(q), _) => {
                tile.fill(T::zeroed());
                for (lane, row) in panel.rows.clone().enumerate() {
                    for (step, edge) in tile.chunks_exact_mut(Self::NR).zip(layout.get_target_range(row)) {
                        step[lane] = T::from_f64(q.get(edge, 0));
                    }
                }
            }
        }
        panel.mask_unsupported(tile, Self::NR, 0.0);
        if panel.rows.len() < Self::NR {
            tile.chunks_exact_mut(Self::NR).for_each(|step| step[panel.rows.len()..].fill(T::zeroed()));
        }
        Ok(matches!(self.problem.prior, Prior::Uniform | Prior::StudentT { .. })
            || vectorised!(simd, {
                // `|q| - q` is zero for a valid weight, and positive or NaN otherwise.
                let mut invalid_sum = simd.splat_as::<T>(0.0);
                for weights in tile.chunks_exact(lane_count::<I, T>()) {
                    invalid_sum = invalid_sum + (simd.load(weights).abs() - simd.load(weights));
                }
                invalid_sum.reduce_sum().to_f64() == 0.0
            }))
    }

    /// Reads each pair's weight from an `n × m` matrix.
    fn gather_pair_prior<S: Real>(&self, panel: &RowPanel<'_>, q: MatrixView<'_, S>, tile: &mut [T]) {
        let Some(first_target) = panel.first_target else {
            tile.fill(T::zeroed());
            for (lane, row) in panel.rows.clone().enumerate() {
                for (step, &j) in tile.chunks_exact_mut(Self::NR).zip(panel.get_target_list(lane)) {
                    step[lane] = T::from_f64(q.get(row, j as usize).to_f64());
                }
            }
            return;
        };
        // The transposing write is blocked, so that 128 steps of the tile stay in the L1 cache.
        for (steps, tile) in split_range(first_target..first_target + panel.step_count, 128)
            .zip(tile.chunks_mut(128 * Self::NR))
        {
            for (lane, position) in panel.rows.clone().enumerate() {
                let i = self.layout.get_row_index(position);
                for (step, target) in tile.chunks_exact_mut(Self::NR).zip(steps.clone()) {
                    step[lane] = T::from_f64(q.get(i, self.layout.get_target_index(target)).to_f64());
                }
            }
        }
    }
}
