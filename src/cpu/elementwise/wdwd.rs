//! The weight-decay Wasserstein distance, with one fused pass for each step of its [`RootSearch`].
//!
//! The search reads the costs only through sums of smooth functions of `d = c - min c`. So it first runs on a quadrature
//! of their distribution: two nodes with the mean and variance of each bin of a logarithmic histogram. That leaves a
//! relative error near 1e-9, which one Newton step on the whole matrix removes, and a second pass confirms.

use super::run_map;
use crate::array::{Output, Real, with_output};
use crate::backend::{CostDistribution, Finiteness, LambertSums, Map, RootSearch, WdwdProblem, WdwdRoot};
use crate::cpu::context::CpuContext;
use crate::cpu::partition::Partition;
use crate::cpu::scratch::ScratchBuffer;
use crate::cpu::simd::special::{estimate_lambert_w0, refine_lambert_w0};
use crate::cpu::simd::{MAX_LANES, Simd, Vector, exp, vectorised};
use crate::error::Result;
use crate::geometry::MAX_COST;

/// The entries that go through each stage of a pass together, in the L1 cache.
const BLOCK_LEN: usize = 512;
/// A bin is the numbers that differ only in this many low bits, so there are 32 bins for each power of two.
const BIN_BITS: u32 = 47;
/// With fewer entries for each bin, the search on the quadrature takes longer than the passes that it saves.
const MIN_ENTRIES_PER_BIN: usize = 8;
/// The approximate multiply-adds for each entry of a Lambert pass, and of any other pass.
const LAMBERT_WORK: usize = 256;
const SCAN_WORK: usize = 16;

/// See [`WdwdSolver::solve_wdwd`](crate::backend::WdwdSolver::solve_wdwd).
pub(crate) fn solve_wdwd<I: Simd>(
    simd: I,
    problem: &WdwdProblem<'_>,
    [plan, summary]: [Output<'_>; 2],
    cpu: CpuContext<'_>,
) -> Result<Finiteness> {
    let padded_len = plan.len().next_multiple_of(MAX_LANES);
    let (excess, masses) = (cpu.scratch.acquire(padded_len, 1)?, cpu.scratch.acquire(padded_len, 1)?);
    let mut kernel = WdwdKernel { simd, cpu, excess, masses };
    let root = kernel.find_root(problem)?;
    let (z, results) = root.map_or((f64::NAN, [f64::NAN; 3]), |root| {
        (root.z, [root.value, root.transport_cost, root.iterations as f64])
    });
    summary.elements::<f64>().iter_mut().zip(results).for_each(|(out, result)| *out = result);
    let (masses, scale) = (&*kernel.masses, 1.0 / z);
    with_output!(plan, plan => vectorised!(simd, write_scaled(masses, scale, plan)));
    Ok(Finiteness::from_flag(results.iter().all(|result| result.is_finite())))
}

#[inline(always)]
fn write_scaled<O: Real>(values: &[f64], scale: f64, out: &mut [O]) {
    out.iter_mut().zip(values).for_each(|(out, value)| *out = O::from_f64(scale * value));
}

struct WdwdKernel<'a, I> {
    simd: I,
    cpu: CpuContext<'a>,
    /// `d`, padded with zeros to whole vectors.
    excess: ScratchBuffer<'a, f64>,
    /// `exp(phi)` of the last pass.
    masses: ScratchBuffer<'a, f64>,
}

/// Receives a block of the excess costs and of the masses, and its chunk's partial result.
type BlockReduction<'r> = &'r (dyn Fn(&mut [f64], &mut [f64], &mut [f64]) + Sync);

impl<'a, I: Simd> WdwdKernel<'a, I> {
    /// `None` if a cost is invalid or the search fails.
    fn find_root(&mut self, problem: &WdwdProblem<'_>) -> Result<Option<WdwdRoot>> {
        let Some((costs, excess_range)) = self.load_costs(problem)? else { return Ok(None) };
        let Some(mut search) = RootSearch::start(problem, costs) else {
            self.masses.fill(1.0);
            return Ok(Some(WdwdRoot::from_uniform_plan(costs)));
        };
        let simd = self.simd;
        if let Some([nodes, weights, mut masses]) = self.build_quadrature(excess_range)? {
            let estimate = search.run(&mut |parameters| {
                let mut sums = LambertSums::default();
                for ((nodes, weights), masses) in
                    nodes.chunks(BLOCK_LEN).zip(weights.chunks(BLOCK_LEN)).zip(masses.chunks_mut(BLOCK_LEN))
                {
                    add_lambert_sums(simd, parameters, [nodes, weights], masses, sums.as_mut_slice());
                }
                self.cpu.poll_observer().map(|()| sums)
            })?;
            search = estimate.map_or(search, |estimate| search.restart_from(&estimate));
        }
        search.run(&mut |parameters| {
            let mut sums = LambertSums::default();
            let partials =
                self.reduce_blocks(LAMBERT_WORK, LambertSums::LEN, 0.0, &|excess, masses, sums| {
                    add_lambert_sums(simd, parameters, [excess, &[1.0; BLOCK_LEN]], masses, sums)
                })?;
            add_partials(&partials, sums.as_mut_slice());
            Ok(sums)
        })
    }

    /// Sets `excess`. Returns its distribution, and its smallest and largest positive entries. `None` if a cost is invalid.
    fn load_costs(&mut self, problem: &WdwdProblem<'_>) -> Result<Option<(CostDistribution, [f64; 2])>> {
        let (simd, c, lanes) = (self.simd, problem.costs, I::F64::LANES);
        let (entries, padding) = self.excess.split_at_mut(c.rows() * c.cols());
        if !run_map(simd, &Map::copy(c, c.shape()), entries, self.cpu)?.is_finite() {
            return Ok(None);
        }
        padding.fill(entries[0]);
        let (entry_count, padding_count) = (entries.len(), padding.len());
        let extrema = self.reduce_blocks(SCAN_WORK, 2, f64::NEG_INFINITY, &|costs, _, extrema| {
            vectorised!(simd, {
                let (mut min, mut max) = (simd.load(costs), simd.load(costs));
                for costs in costs.chunks_exact(lanes) {
                    (min, max) = (min.min(simd.load(costs)), max.max(simd.load(costs)));
                }
                extrema[0] = extrema[0].max((min * simd.splat(-1.0f64)).reduce_max());
                extrema[1] = extrema[1].max(max.reduce_max());
            })
        })?;
        let find_max =
            |partials: &[f64], len| partials.iter().step_by(len).copied().fold(f64::NEG_INFINITY, f64::max);
        let (min_cost, max_cost) = (-find_max(&extrema, 2), find_max(&extrema[1..], 2));
        if max_cost.max(-min_cost) > MAX_COST {
            return Ok(None);
        }
        self.excess[entry_count..][..padding_count].fill(min_cost);
        // A partial has the count and the sum of the positive entries, and the largest of their reciprocals.
        let partials = self.reduce_blocks(SCAN_WORK, 3, 0.0, &|costs, _, partial| {
            vectorised!(simd, {
                let (zero, lowest) = (simd.splat(0.0f64), simd.splat(f64::NEG_INFINITY));
                let (mut count, mut sum, mut negated_min) = (zero, zero, lowest);
                for costs in costs.chunks_exact_mut(lanes) {
                    let excess = simd.load(costs) - simd.splat(min_cost);
                    excess.store(costs);
                    (count, sum) = (count + zero.select_less(excess, simd.splat(1.0f64), zero), sum + excess);
                    negated_min = negated_min.max(zero.select_less(excess, zero - excess, lowest));
                }
                partial[0] += count.reduce_sum();
                partial[1] += sum.reduce_sum();
                partial[2] = partial[2].max(-1.0 / negated_min.reduce_max());
            })
        })?;
        let (mut totals, entry_count) = ([0.0; 3], entry_count as f64);
        add_partials(&partials, &mut totals);
        let (cheapest_count, mean_excess) = (entry_count - totals[0], totals[1] / entry_count);
        let excess_range = [1.0 / find_max(&partials[2..], 3), max_cost - min_cost];
        Ok(Some((CostDistribution { entry_count, cheapest_count, min_cost, mean_excess }, excess_range)))
    }

    /// The nodes and weights for the positive `excess`, and a buffer of their length. `None` if there would be too many.
    fn build_quadrature(&mut self, excess_range: [f64; 2]) -> Result<Option<[ScratchBuffer<'a, f64>; 3]>> {
        let [first_bin, last_bin] = excess_range.map(|excess| excess.to_bits() >> BIN_BITS);
        let bin_count = last_bin.saturating_sub(first_bin) as usize + 1;
        if bin_count * MIN_ENTRIES_PER_BIN > self.excess.len() {
            return Ok(None);
        }
        // Each bin has the moments of order 0 to 2 of its entries' low bits, which are linear in their values.
        let partials = self.reduce_blocks(SCAN_WORK, 3 * bin_count, 0.0, &|excess, _, moments| {
            let moments = moments.as_chunks_mut::<3>().0;
            for bits in excess.iter().filter(|&&excess| excess > 0.0).map(|excess| excess.to_bits()) {
                let bin = ((bits >> BIN_BITS).saturating_sub(first_bin) as usize).min(bin_count - 1);
                let (offset, [count, sum, squares]) = ((bits % (1 << BIN_BITS)) as i64 as f64, moments[bin]);
                moments[bin] = [count + 1.0, sum + offset, squares + offset * offset];
            }
        })?;
        let acquire_zeros = |len| self.cpu.scratch.acquire_filled(len, 1, 0.0f64);
        let (mut moments, len) = (acquire_zeros(3 * bin_count)?, (2 * bin_count).next_multiple_of(MAX_LANES));
        add_partials(&partials, &mut moments);
        let (mut nodes, mut weights) = (acquire_zeros(len)?, acquire_zeros(len)?);
        for (index, &[count, sum, squares]) in
            moments.as_chunks::<3>().0.iter().enumerate().filter(|(_, bin)| bin[0] > 0.0)
        {
            let [low, high] = [0, 1].map(|end| f64::from_bits((first_bin + index as u64 + end) << BIN_BITS));
            let mean = sum / count;
            let deviation = (squares / count - mean * mean).max(0.0).sqrt();
            for (side, offset) in [mean - deviation, mean + deviation].into_iter().enumerate() {
                nodes[2 * index + side] = low + (high - low) * (offset / (1u64 << BIN_BITS) as f64);
                weights[2 * index + side] = count / 2.0;
            }
        }
        Ok(Some([nodes, weights, acquire_zeros(len)?]))
    }

    /// Runs `reduce` on every block. Returns each chunk's partial result, whose `partial_len` elements start as `identity`.
    fn reduce_blocks(
        &mut self,
        work_per_entry: usize,
        partial_len: usize,
        identity: f64,
        reduce: BlockReduction<'_>,
    ) -> Result<ScratchBuffer<'a, f64>> {
        let (cpu, len) = (self.cpu, self.excess.len());
        let max_chunks = (len.saturating_mul(work_per_entry) >> 20).min(len / partial_len);
        let chunk_size = Partition::with_alignment(len, max_chunks, BLOCK_LEN).chunk_size;
        let mut partials = cpu.scratch.acquire_filled(len.div_ceil(chunk_size), partial_len, identity)?;
        let chunks = self.excess.chunks_mut(chunk_size).zip(self.masses.chunks_mut(chunk_size));
        cpu.for_each_chunk(chunks.zip(partials.chunks_mut(partial_len)), |((excess, masses), partial)| {
            for (index, (excess, masses)) in
                excess.chunks_mut(BLOCK_LEN).zip(masses.chunks_mut(BLOCK_LEN)).enumerate()
            {
                if index % 256 == 0 {
                    cpu.poll_observer()?;
                }
                reduce(excess, masses, partial);
            }
            Ok(())
        })?;
        Ok(partials)
    }
}

/// Adds each consecutive partial result to `totals`, in order.
fn add_partials(partials: &[f64], totals: &mut [f64]) {
    for partial in partials.chunks_exact(totals.len()) {
        totals.iter_mut().zip(partial).for_each(|(total, partial)| *total += partial);
    }
}

/// Adds the weighted terms of a block to the [`LambertSums`] at `[a, t]`, and writes `exp(phi)` to `masses`.
///
/// Lambert's function is one long chain of dependent operations. A loop for each stage lets the processor overlap more
/// vectors.
fn add_lambert_sums<I: Simd>(
    simd: I,
    [a, t]: [f64; 2],
    [excess, weights]: [&[f64]; 2],
    masses: &mut [f64],
    sums: &mut [f64],
) {
    let (lanes, shift, exp_t) = (I::F64::LANES, t * (-t).exp(), t.exp());
    vectorised!(simd, {
        let (zero, one, a, shift) =
            (simd.splat(0.0f64), simd.splat(1.0f64), simd.splat(a), simd.splat(-shift));
        for (d, w) in excess.chunks_exact(lanes).zip(masses.chunks_exact_mut(lanes)) {
            estimate_lambert_w0(simd.load(d).mul_add(a, shift)).store(w);
        }
        for _ in 0..2 {
            for (d, w) in excess.chunks_exact(lanes).zip(masses.chunks_exact_mut(lanes)) {
                refine_lambert_w0(simd.load(d).mul_add(a, shift), simd.load(w)).store(w);
            }
        }
        let mut partials = [zero; LambertSums::LEN];
        let entries = excess.chunks_exact(lanes).zip(weights.chunks_exact(lanes));
        for ((d, weight), mass) in entries.zip(masses.chunks_exact_mut(lanes)) {
            let (d, w) = (simd.load(d), simd.load(mass));
            let (weight, e) = (zero.select_less(d, simd.load(weight), zero), exp(zero - w));
            zero.select_less(d, e, simd.splat(exp_t)).store(mass);
            let v = e / (one + w);
            for (partial, term) in partials.iter_mut().zip([e, v, e * v, w, v * d, e * d, w * w]) {
                *partial = weight.mul_add(term, *partial);
            }
        }
        for (sum, partial) in sums.iter_mut().zip(partials) {
            *sum += partial.reduce_sum();
        }
    });
}
