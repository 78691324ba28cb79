//! Matrix scaling with one tiny problem in each SIMD lane.
//!
//! Every entry is a vector, so a product needs no shuffle, and the lanes are full for any shape. Both sides are padded
//! with zero weights to a multiple of [`TILE`], the number of sums that a product keeps in registers.

use super::{ScalingJob, build_iterate, compute_scaling_limit, compute_score_scale, select_plan};
use crate::array::{Output, Real, with_output, with_view};
use crate::backend::sinkhorn::{Iterate, ScalingProblem};
use crate::cpu::simd::{
    Float, FloatFormat, MAX_LANES, Simd, SimdVector, Vector, exp2, lane_count, vectorised,
};
use crate::error::Result;

pub(super) const TILE: usize = 4;
/// Iterations between two polls of the observer, in a batch.
const POLL_INTERVAL: usize = 4096;

/// One problem in each lane, with the notation of [the module](super). Vectors and matrices are padded.
pub(super) struct LaneGroup<V: Vector> {
    pub shape: (usize, usize),
    /// The costs, `a`, `b`, the score scale and the mass, with the lane as the innermost index. A plan replaces the
    /// costs.
    staging: Vec<V::Elem>,
    /// The addresses of the weights that each lane has staged. Shared weights are not staged again.
    staged_weights: [[usize; 2]; MAX_LANES],
    pub kernel: Vec<V>,
    pub a: Vec<V>,
    pub b: Vec<V>,
    pub u: Vec<V>,
    pub v: Vec<V>,
    /// `Kᵀu`.
    pub column_sums: Vec<V>,
    alpha: Vec<V>,
    beta: Vec<V>,
    /// The largest magnitudes of `alpha` and `beta`. They are not finite if a cost is invalid.
    max_offsets: [V; 2],
    min_weight: V,
    mass: V,
    /// The sums of all `u` and all `v` that affect the result. Unlike maxima, sums propagate NaN.
    pub scaling_totals: [V; 2],
}

/// `out = Kᵀx`, for the first `out.len()` columns of a `kernel` with `width` columns.
#[inline(always)]
pub(super) fn multiply_transposed<V: Vector>(kernel: &[V], width: usize, x: &[V], out: &mut [V]) {
    let (tiles, tile_count) = (kernel.as_chunks::<TILE>().0, width / TILE);
    for (column, out) in out.as_chunks_mut::<TILE>().0.iter_mut().enumerate() {
        // The positive start keeps `0 / sum` at zero for a point without weight.
        let mut sums = [out[0].splat_like(V::Elem::MIN_NORMAL); TILE];
        for (i, &x) in x.iter().enumerate() {
            let tile = &tiles[i * tile_count + column];
            for k in 0..TILE {
                sums[k] = tile[k].mul_add(x, sums[k]);
            }
        }
        *out = sums;
    }
}

/// `v = b / sums`, which is added to `total`.
#[inline(always)]
fn scale_columns<V: Vector>(b: &[V], sums: &[V], v: &mut [V], total: &mut V) {
    for j in 0..v.len() {
        v[j] = b[j] / sums[j];
        *total = *total + v[j];
    }
}

/// `u = a / Kv`, which is added to `total`.
#[inline(always)]
fn scale_rows<V: Vector>(kernel: &[V], width: usize, (v, a): (&[V], &[V]), u: &mut [V], total: &mut V) {
    for (tile, u) in u.as_chunks_mut::<TILE>().0.iter_mut().enumerate() {
        let rows: [&[V]; TILE] = std::array::from_fn(
            #[inline(always)]
            |k| &kernel[(tile * TILE + k) * width..][..v.len()],
        );
        let mut sums = [total.splat_like(V::Elem::MIN_NORMAL); TILE];
        for (j, &v) in v.iter().enumerate() {
            for k in 0..TILE {
                sums[k] = rows[k][j].mul_add(v, sums[k]);
            }
        }
        for k in 0..TILE {
            u[k] = a[tile * TILE + k] / sums[k];
        }
        *total = *total + ((u[0] + u[1]) + (u[2] + u[3]));
    }
}

impl<T: Float, V: Vector<Elem = T>> LaneGroup<V> {
    #[inline(always)]
    pub fn new(zero: V, shape @ (n, m): (usize, usize)) -> Self {
        let (height, width) = (n.next_multiple_of(TILE), m.next_multiple_of(TILE));
        Self {
            shape,
            staging: vec![T::zeroed(); (height * width + height + width + 2) * V::LANES],
            staged_weights: [[0; 2]; MAX_LANES],
            kernel: vec![zero; height * width],
            a: vec![zero; height],
            b: vec![zero; width],
            u: vec![zero; height],
            v: vec![zero; width],
            column_sums: vec![zero; width],
            alpha: vec![zero; height],
            beta: vec![zero; width],
            max_offsets: [zero; 2],
            min_weight: zero,
            mass: zero,
            scaling_totals: [zero; 2],
        }
    }

    /// Copies each of the problems `indices` to a lane. The other lanes keep their contents.
    fn stage_problems(&mut self, job: &ScalingJob<'_>, indices: &[usize]) {
        let ((n, m), width) = (self.shape, self.b.len());
        let (costs, rest) = self.staging.split_at_mut(self.kernel.len() * V::LANES);
        let (a, rest) = rest.split_at_mut(self.a.len() * V::LANES);
        let (b, scalars) = rest.split_at_mut(width * V::LANES);
        for (lane, &index) in (0..V::LANES).zip(indices) {
            let problem = &job.problems[index];
            with_view!(problem.costs, view => {
                for i in 0..n {
                    let row = costs[i * width * V::LANES..][..m * V::LANES].chunks_exact_mut(V::LANES);
                    if view.has_contiguous_rows() {
                        row.zip(view.row(i)).for_each(|(out, cost)| out[lane] = T::from_f64(cost.to_f64()));
                    } else {
                        row.enumerate().for_each(|(j, out)| out[lane] = T::from_f64(view.get(i, j).to_f64()));
                    }
                }
            });
            let addresses = [problem.a, problem.b].map(|weights| weights.as_ptr().addr());
            let is_staged = std::mem::replace(&mut self.staged_weights[lane], addresses) == addresses;
            for (out, weights) in
                [(&mut *a, problem.a), (&mut *b, problem.b)].into_iter().filter(|_| !is_staged)
            {
                for (out, &weight) in out.chunks_exact_mut(V::LANES).zip(weights) {
                    // A weight that would underflow stays positive, and so exceeds the limit on the scalings.
                    out[lane] = T::from_f64(if weight > 0.0 { weight.max(T::MIN_NORMAL) } else { 0.0 });
                }
            }
            scalars[lane] = T::from_f64(compute_score_scale::<T>(problem.eps).unwrap_or(1.0));
            scalars[V::LANES + lane] = T::from_f64(problem.mass);
        }
    }

    /// Loads the problems `indices`, and computes their kernels and the initial `u`.
    #[inline(always)]
    pub fn load(&mut self, job: &ScalingJob<'_>, indices: &[usize]) {
        self.stage_problems(job, indices);
        let (template, width) = (self.min_weight, self.b.len());
        let (zero, one) = (template.splat_like(0.0), template.splat_like(1.0));
        let (infinity, lowest) = (zero.splat_like(f64::INFINITY), zero.splat_like(f64::NEG_INFINITY));
        let (mut staged, mut min_weight) = (self.staging.chunks_exact(V::LANES), one);
        let mut scalars = [zero; 2];
        for values in [&mut self.kernel[..], &mut self.a, &mut self.b, &mut scalars] {
            for (value, lanes) in values.iter_mut().zip(&mut staged) {
                // SAFETY: `chunks_exact` yields `LANES` elements.
                *value = unsafe { V::read(zero.simd(), lanes.as_ptr()) };
            }
        }
        let scale;
        [scale, self.mass] = scalars;
        for &weight in self.a.iter().chain(&self.b) {
            min_weight = min_weight.min(zero.select_less(weight, weight, one));
        }

        // It becomes infinite at a cost that is NaN or negative infinity.
        let mut invalid = zero;
        self.beta.fill(infinity);
        for (row, &a) in self.kernel.chunks_exact(width).zip(&self.a) {
            for (beta, &cost) in self.beta.iter_mut().zip(row) {
                invalid = lowest.select_less(cost, invalid, infinity);
                *beta = beta.min(zero.select_less(a, cost, infinity));
            }
        }
        let (mut max_alpha, mut max_beta) = (zero, zero);
        for (beta, &b) in self.beta.iter_mut().zip(&self.b) {
            max_beta = max_beta.max(zero.select_less(b, beta.abs(), zero));
            *beta = zero.select_less(b, *beta, lowest);
        }
        for (i, row) in self.kernel.chunks_exact_mut(width).enumerate() {
            let mut alpha = infinity;
            for (entry, &beta) in row.iter_mut().zip(&self.beta) {
                *entry = *entry - beta;
                alpha = alpha.min(*entry);
            }
            let offset = zero.select_less(self.a[i], alpha, lowest);
            for entry in row {
                *entry = exp2((offset - *entry) * scale);
            }
            (self.alpha[i], max_alpha) = (alpha, max_alpha.max(offset));
            self.u[i] = zero.select_less(self.a[i], exp2((zero - alpha) * scale), zero);
        }
        (self.max_offsets, self.min_weight) = ([max_alpha + invalid, max_beta], min_weight);
        self.scaling_totals = [zero.splat_like(self.shape.0 as f64), one];
    }

    #[inline(always)]
    pub fn compute_column_sums(&mut self) {
        multiply_transposed(&self.kernel, self.b.len(), &self.u[..self.shape.0], &mut self.column_sums);
    }

    #[inline(always)]
    pub fn scale_columns(&mut self) {
        scale_columns(&self.b, &self.column_sums, &mut self.v, &mut self.scaling_totals[1]);
    }

    #[inline(always)]
    pub fn scale_rows(&mut self) {
        let v = &self.v[..self.shape.1];
        scale_rows(&self.kernel, self.b.len(), (v, &self.a), &mut self.u, &mut self.scaling_totals[0]);
    }

    /// Takes `count` iterations, from the column sums to the next ones.
    #[inline(always)]
    fn iterate(&mut self, count: usize) {
        // With constant lengths, the scalings of a single tile stay in registers. Padding adds only exact zeros.
        if let Ok(kernel) = <&[V; TILE * TILE]>::try_from(&self.kernel[..]) {
            let [a, b, mut u, mut v, mut sums] = [&self.a, &self.b, &self.u, &self.v, &self.column_sums].map(
                #[inline(always)]
                |values| values.as_chunks::<TILE>().0[0],
            );
            let [mut u_total, mut v_total] = self.scaling_totals;
            for _ in 0..count {
                scale_columns(&b, &sums, &mut v, &mut v_total);
                scale_rows(kernel, TILE, (&v, &a), &mut u, &mut u_total);
                multiply_transposed(kernel, TILE, &u, &mut sums);
            }
            self.u.copy_from_slice(&u);
            self.v.copy_from_slice(&v);
            self.column_sums.copy_from_slice(&sums);
            self.scaling_totals = [u_total, v_total];
            return;
        }
        for _ in 0..count {
            self.scale_columns();
            self.scale_rows();
            self.compute_column_sums();
        }
    }

    /// `|b - v ∘ Kᵀu|₁`.
    #[inline(always)]
    pub fn compute_marginal_error(&self) -> V {
        let mut error = self.min_weight.splat_like(0.0);
        for ((&b, &v), &sum) in self.b.iter().zip(&self.v).zip(&self.column_sums) {
            error = error + (b - v * sum).abs();
        }
        error
    }

    /// Stages the plans in place of the costs, times `masses`, or else returns `<P, C>`.
    #[inline(always)]
    fn evaluate_plans(&mut self, masses: Option<V>) -> V {
        let (width, zero) = (self.b.len(), self.min_weight.splat_like(0.0));
        let mut transport_cost = zero;
        let rows = self.kernel.chunks_exact(width).zip(self.staging.chunks_exact_mut(width * V::LANES));
        for ((row, staged), &u) in rows.zip(&self.u).take(self.shape.0) {
            let mut row_cost = zero;
            let entries = row.iter().zip(&self.v).zip(staged.chunks_exact_mut(V::LANES));
            for ((&entry, &v), staged) in entries.take(self.shape.1) {
                let entry = entry * v * u;
                if let Some(masses) = masses {
                    (entry * masses).store(staged);
                } else {
                    // SAFETY: `chunks_exact_mut` yields `LANES` elements.
                    let cost = unsafe { V::read(zero.simd(), staged.as_ptr()) };
                    row_cost = entry.mul_add(zero.select_less(entry, cost, zero), row_cost);
                }
            }
            transport_cost = transport_cost + row_cost;
        }
        transport_cost
    }

    /// Writes the result of each lane that is accurate, and whose entry of `iterations` is not `None`.
    #[inline(always)]
    pub fn finish(
        &mut self,
        job: &mut ScalingJob<'_>,
        indices: &[usize],
        iterations: &[Option<usize>],
        plans: &mut Option<Output<'_>>,
    ) {
        let masses = self.mass.to_array();
        let costs = self.evaluate_plans(plans.is_some().then_some(self.mass)).to_array();
        let ranges = (self.scaling_totals[0] * self.scaling_totals[1] / self.min_weight).to_array();
        let (max_alpha, max_beta) = (self.max_offsets[0].to_array(), self.max_offsets[1].to_array());
        for (lane, (&index, &iterations)) in indices.iter().zip(iterations).enumerate() {
            if let Some(iterations) = iterations
                && ranges[lane].to_f64() <= compute_scaling_limit::<T>()
                && masses[lane].to_f64().is_finite()
                && let Some(rounding) =
                    job.check_rounding::<T>(index, [max_alpha[lane].to_f64(), max_beta[lane].to_f64()])
            {
                let iterate = match plans {
                    Some(plans) => {
                        self.copy_plan(lane, select_plan(plans, index, self.shape.0 * self.shape.1));
                        Iterate::default()
                    }
                    None => self.read_iterate(lane, &job.problems[index], costs[lane].to_f64()),
                };
                job.accept::<T>(index, iterate, iterations, rounding);
            }
        }
    }

    #[inline(always)]
    fn copy_plan(&self, lane: usize, plan: Output<'_>) {
        let ((n, m), width) = (self.shape, self.b.len());
        with_output!(plan, plan => for i in 0..n {
            let row = self.staging[i * width * V::LANES..].chunks_exact(V::LANES);
            for (out, lanes) in plan[i * m..][..m].iter_mut().zip(row) {
                *out = Real::from_f64(lanes[lane % V::LANES].to_f64());
            }
        })
    }

    fn read_iterate(&self, lane: usize, problem: &ScalingProblem<'_>, transport_cost: f64) -> Iterate {
        let simd = self.min_weight.simd();
        let get_lane = |value: &V| vectorised!(simd, value.to_array()[lane].to_f64());
        build_iterate(
            problem,
            &|i| [&self.alpha[i], &self.u[i]].map(get_lane),
            &|j| [&self.beta[j], &self.v[j], &self.column_sums[j]].map(get_lane),
            transport_cost,
        )
    }
}

/// Takes `count` iterations in `T` on the unsolved problems of `job`.
pub(super) fn run_iterations<I: Simd, T: Float>(
    simd: I,
    job: &mut ScalingJob<'_>,
    count: usize,
    plans: &mut Option<Output<'_>>,
) -> Result<()> {
    let (unsolved, reports_iterations) = (job.list_unsolved(), job.reports_iterations());
    vectorised!(simd, {
        let mut group = LaneGroup::<SimdVector<I, T>>::new(simd.splat_as::<T>(0.0), job.shape);
        for indices in unsolved.chunks(lane_count::<I, T>()) {
            group.load(job, indices);
            group.compute_column_sums();
            let mut iterations = 0;
            while iterations < count {
                let step = if reports_iterations { 1 } else { POLL_INTERVAL.min(count - iterations) };
                group.iterate(step);
                iterations += step;
                if reports_iterations || iterations < count {
                    job.report_iteration(iterations, group.compute_marginal_error().to_array()[0].to_f64())?;
                }
            }
            group.finish(job, indices, &[Some(count); MAX_LANES], plans);
        }
        Ok(())
    })
}
