//! The scale of the cost that a relative `eps` multiplies: its standard deviation, without outliers and penalties.
//!
//! The backend measures the deviation of all finite entries. That value is used unless it exceeds
//! [`MAX_INFLATION`] times the deviation of the bulk, which is estimated from a sample of entries below a cutoff.

use crate::backend::sinkhorn::CostStatistics;
use crate::error::{Error, Result};
use crate::geometry::{Cost, Geometry};
use crate::runtime::Runtime;
use crate::transport::process_group::ProcessGroup;

/// The largest factor by which outliers may raise the scale. Trimming lowers the deviation of Gaussian, uniform and
/// Laplace point clouds by less than this, so those keep their exact deviation.
const MAX_INFLATION: f64 = 1.75;
/// Sample sizes, each with the inflation up to which it is conclusive. The smaller samples have lower limits,
/// which cover their sampling error.
const SAMPLE_TIERS: [(usize, f64); 3] = [(96, 1.25), (768, 1.5), (32_768, MAX_INFLATION)];

/// A cost with its weights, which sum to 1, in the caller's orientation.
#[derive(Clone, Copy)]
pub(super) struct WeightedCost<'a> {
    pub geometry: Geometry<'a>,
    pub a: &'a [f64],
    pub b: &'a [f64],
}

/// Finite entries in ascending order, as `(cost, weight)`. The weights sum to 1.
#[derive(Default)]
struct CostSample(Vec<(f64, f64)>);

/// `C[i][j]` for each index pair. Only a cost in device memory goes to the backend.
pub(super) fn evaluate_costs(
    geometry: Geometry<'_>,
    pairs: &[[u32; 2]],
    runtime: &Runtime<'_>,
) -> Result<Vec<f64>> {
    match geometry.is_on_device() {
        true => runtime.backend().evaluate_costs(geometry, pairs, runtime.context()),
        false => Ok(geometry.evaluate_costs(pairs)),
    }
}

/// `count` indices that follow `weights`, from the additive recurrence with the irrational `step`.
pub(super) fn sample_indices(weights: &[f64], count: usize, step: f64) -> impl Iterator<Item = u32> {
    let mut total = 0.0;
    let accumulate = |weight: &f64| {
        total += weight;
        total
    };
    let cumulative: Vec<f64> = weights.iter().map(accumulate).collect();
    let mut position = 0.5;
    (0..count).map(move |_| {
        position += if position + step < 1.0 { step } else { step - 1.0 };
        cumulative.partition_point(|&sum| sum <= position * total).min(cumulative.len() - 1) as u32
    })
}

impl WeightedCost<'_> {
    fn is_covered_by(&self, count: usize) -> bool {
        self.a.len().saturating_mul(self.b.len()) <= count
    }

    /// Every pair if there are at most `count`, and otherwise `count` pairs that follow `a ⊗ b`.
    fn select_pairs(&self, count: usize) -> Vec<[u32; 2]> {
        if self.is_covered_by(count) {
            let columns = 0..self.b.len() as u32;
            return (0..self.a.len() as u32).flat_map(|i| columns.clone().map(move |j| [i, j])).collect();
        }
        // The inverse of the plastic number and its square, which fill the unit square evenly.
        let rows = sample_indices(self.a, count, 0.754_877_666_246_692_7);
        rows.zip(sample_indices(self.b, count, 0.569_840_290_998_053_2)).map(<[u32; 2]>::from).collect()
    }

    fn draw_sample(&self, count: usize, runtime: &Runtime<'_>) -> Result<CostSample> {
        let (pairs, is_exhaustive) = (self.select_pairs(count), self.is_covered_by(count));
        let get_weight =
            |&[i, j]: &[u32; 2]| if is_exhaustive { self.a[i as usize] * self.b[j as usize] } else { 1.0 };
        let values = evaluate_costs(self.geometry, &pairs, runtime)?;
        Ok(CostSample::new(values.into_iter().zip(pairs.iter().map(get_weight)).collect()))
    }
}

impl CostSample {
    fn new(mut entries: Vec<(f64, f64)>) -> Self {
        entries.retain(|&(cost, weight)| cost.is_finite() && weight > 0.0);
        entries.sort_unstable_by(|left, right| left.0.total_cmp(&right.0));
        let total: f64 = entries.iter().map(|(_, weight)| weight).sum();
        entries.iter_mut().for_each(|(_, weight)| *weight /= total);
        Self(entries)
    }

    fn get_entries_up_to(&self, cutoff: f64) -> &[(f64, f64)] {
        &self.0[..self.0.partition_point(|&(cost, _)| cost <= cutoff)]
    }

    fn sum_weights_up_to(&self, cutoff: f64) -> f64 {
        self.get_entries_up_to(cutoff).iter().map(|(_, weight)| weight).sum()
    }

    fn find_quantile(&self, fraction: f64) -> f64 {
        let mut total = 0.0;
        let entry = self.0.iter().find(|(_, weight)| {
            total += weight;
            total >= fraction
        });
        entry.map_or(f64::INFINITY, |&(cost, _)| cost)
    }

    /// The cost above which entries are outliers or penalties.
    fn find_cutoff(&self, geometry: Geometry<'_>) -> f64 {
        self.find_gap(geometry).unwrap_or_else(|| {
            // About 7 deviations above the median, for any unimodal distribution of costs.
            let range = self.find_quantile(0.9) - self.find_quantile(0.1);
            if range > 0.0 { self.find_quantile(0.5) + 3.0 * range } else { f64::INFINITY }
        })
    }

    /// A cutoff in the lowest gap that separates outliers or penalties from the costs below it.
    ///
    /// Well-separated clusters leave a gap too. So in point clouds only a minority above it is trimmed, and a majority
    /// of a matrix only if it is one additive level, or too far above for clusters.
    fn find_gap(&self, geometry: Geometry<'_>) -> Option<f64> {
        let (min, mut lower_weight) = (self.0.first()?.0, 0.0);
        let (row_count, column_count) = geometry.shape();
        self.0.array_windows().zip(0..).find_map(|([(below, weight), (above, _)], index)| {
            lower_weight += weight;
            let range = below - min;
            let ratio = (above - below) / range;
            // Without a true gap, `index` more entries lie this close to the minimum with probability `ratio^-index`.
            if !(range > 0.0 && ratio >= 8.0 && ratio.powi(index) >= 1e4) {
                return None;
            }
            let is_outlier = ratio >= 30.0 && lower_weight >= 0.75;
            let is_one_level =
                || self.sum_weights_up_to(above + 0.75 * range) - lower_weight >= (1.0 - lower_weight) / 3.0;
            // The diagonal of two nearly equal point clouds is one entry in each row.
            let is_distant = ratio >= 1e3 && lower_weight * row_count.min(column_count) as f64 >= 2.0;
            let is_penalty = geometry.has_arbitrary_entries() && (is_distant || is_one_level());
            (is_outlier || is_penalty).then_some(below + 4.0 * range)
        })
    }

    /// The statistics of the entries up to `cutoff`, and their weight, over all processes.
    fn compute_statistics(
        &self,
        cutoff: f64,
        group: Option<&ProcessGroup<'_>>,
    ) -> Result<(CostStatistics, f64)> {
        let entries = self.get_entries_up_to(cutoff);
        // Costs are scaled by their largest magnitude, since their squares may overflow.
        let magnitude = entries.iter().fold(f64::MIN_POSITIVE, |max, (cost, _)| cost.abs().max(max));
        let unit = reduce_max(group, magnitude)?;
        let sum_terms = |term: &dyn Fn(f64) -> f64| {
            let local: f64 = entries.iter().map(|(cost, weight)| weight * term(cost / unit)).sum();
            group.map_or(Ok(local), |group| group.reduce_mean(local))
        };
        let weight = sum_terms(&|_| 1.0)?;
        let mean = sum_terms(&|cost| cost)? / weight;
        let deviation = unit * (sum_terms(&|cost| (cost - mean).powi(2))? / weight).sqrt();
        Ok((CostStatistics { mean: unit * mean, deviation, interaction: deviation }, weight))
    }

    /// The statistics without outliers and penalties.
    fn compute_bulk_statistics(
        &self,
        geometry: Geometry<'_>,
        group: Option<&ProcessGroup<'_>>,
    ) -> Result<CostStatistics> {
        let local_cutoff = self.find_cutoff(geometry);
        let Some(group) = group else { return Ok(self.compute_statistics(local_cutoff, None)?.0) };
        // A process may hold nothing but outliers, so the lowest cutoff applies, unless it trims whole clusters.
        let (bulk, weight) =
            self.compute_statistics(-reduce_max(Some(group), -local_cutoff)?, Some(group))?;
        if weight >= group.reduce_mean(self.sum_weights_up_to(local_cutoff))? - 0.25 {
            return Ok(bulk);
        }
        Ok(self.compute_statistics(reduce_max(Some(group), local_cutoff)?, Some(group))?.0)
    }
}

fn reduce_max(group: Option<&ProcessGroup<'_>>, local: f64) -> Result<f64> {
    group.map_or(Ok(local), |group| group.reduce_max(local))
}

/// Whether the backend's statistics of a matrix may include clamped entries, or squares that underflowed.
pub(super) fn is_out_of_range(measured: CostStatistics, geometry: Geometry<'_>) -> bool {
    geometry.has_arbitrary_entries()
        && !(1e-100..=1e100).contains(&(measured.deviation + measured.mean.abs()))
}

/// `fraction` times the deviation of the bulk. For a constant cost the scale is its magnitude, or else 1.
pub(super) fn resolve_relative_eps(
    fraction: f64,
    measured: CostStatistics,
    cost: WeightedCost<'_>,
    group: Option<&ProcessGroup<'_>>,
    runtime: &Runtime<'_>,
) -> Result<f64> {
    let bulk = remove_outliers(measured, cost, group, runtime)?;
    let noise = estimate_noise(bulk, cost.geometry);
    let scale = [bulk.deviation, bulk.mean.abs()].into_iter().find(|&scale| scale > noise).unwrap_or(1.0);
    match fraction * scale {
        eps if eps.is_normal() => Ok(eps),
        eps => Err(build_eps_range_error(eps)),
    }
}

pub(super) fn build_eps_range_error(eps: f64) -> Error {
    Error::invalid("relative_eps", format!("gives eps = {eps:e}, which is out of range"))
}

/// `measured`, or the statistics of the bulk if outliers or penalties dominate it.
fn remove_outliers(
    measured: CostStatistics,
    cost: WeightedCost<'_>,
    group: Option<&ProcessGroup<'_>>,
    runtime: &Runtime<'_>,
) -> Result<CostStatistics> {
    let is_reliable = !is_out_of_range(measured, cost.geometry);
    let (mut sample, mut bulk) = Default::default();
    for (count, max_inflation) in SAMPLE_TIERS {
        let local = cost.draw_sample(count, runtime);
        sample = match group {
            Some(group) => group.defer_error(local).unwrap_or_default(),
            None => local?,
        };
        bulk = sample.compute_bulk_statistics(cost.geometry, group)?;
        let is_exhaustive = group.is_none() && cost.is_covered_by(count);
        let max_inflation = if is_exhaustive { MAX_INFLATION } else { max_inflation };
        if is_reliable && measured.deviation <= max_inflation * bulk.deviation {
            return Ok(measured);
        }
        if is_exhaustive {
            break;
        }
    }
    if bulk.deviation > estimate_noise(bulk, cost.geometry) {
        return Ok(bulk);
    }
    // The bulk is a constant, so the other entries are all that varies.
    if is_reliable { Ok(measured) } else { Ok(sample.compute_statistics(f64::INFINITY, group)?.0) }
}

/// The deviation that the rounding of equal costs can cause.
fn estimate_noise(statistics: CostStatistics, geometry: Geometry<'_>) -> f64 {
    let noise = (4.0 * geometry.dtype().epsilon()).max(1e-12) * statistics.mean.abs();
    // Parallel vectors differ by rounding once they are normalised.
    if geometry.get_cost_function() == Some(Cost::Cosine) { noise.max(1e-28) } else { noise }
}

#[cfg(test)]
mod tests {
    use super::sample_indices;

    #[test]
    fn sampled_indices_follow_the_weights() {
        let mut counts = [0; 4];
        sample_indices(&[0.25, 0.0, 0.75, 0.0], 1000, 0.618_034)
            .for_each(|index| counts[index as usize] += 1);
        assert!(matches!(counts, [248..=252, 0, _, 0]), "{counts:?}");
    }
}
