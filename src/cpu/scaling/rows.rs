//! Fixed iterations of matrix scaling on one problem at a time, in parallel over chunks of its rows.
//!
//! An iteration is one pass over `K`. If the plan is requested, `K` is usually stored in its buffer, and the last pass
//! scales it in place. Consecutive problems with the same cost share `K`.

use std::ops::Range;

use super::row_passes::{
    BLOCK_ROWS, KernelRows, PlanRows, exponentiate_rows, reduce_column_minima, scale_rows,
    sum_transport_cost, write_plan_rows,
};
use super::{ScalingJob, build_iterate, compute_scaling_limit, compute_score_scale, select_plan};
use crate::array::{MatrixView, Output, View, with_view};
use crate::backend::sinkhorn::{Iterate, ScalingProblem};
use crate::cpu::context::CpuContext;
use crate::cpu::partition::{MAX_CHUNKS, split_range};
use crate::cpu::scratch::{ScratchBuffer, with_thread_scratch};
use crate::cpu::simd::{Float, Simd, Vector, lane_count, vectorised};
use crate::error::Result;

/// The limit on a kernel that is not stored in its plan.
const MAX_KERNEL_BYTES: usize = 256 << 20;
/// Up to this size, padded rows make an iteration faster than the unaligned rows of the plan do.
const MAX_PADDED_BYTES: usize = 32 << 20;
/// The iterations from which that gain exceeds the cost of a second buffer.
const MIN_PADDED_ITERATIONS: usize = 8;
/// The entries of a chunk, which take some microseconds.
const CHUNK_ENTRIES: usize = 1 << 17;
/// The limits on a chunk's rows. With fewer, adding up the chunks' column sums takes a significant time. With more,
/// those sums lose accuracy in f32.
const CHUNK_ROW_LIMITS: (usize, usize) = (32, 1024);
/// The rows of a cost that are converted or transposed together: one cache line of a column.
const COPY_ROWS: usize = 16;
/// `v` is absorbed into `K` once the scalings are within this factor of their limit. One iteration rarely adds more.
const ABSORPTION_MARGIN: f64 = 65536.0;

/// The vectors of one solve, with the notation of [the module](super).
struct RowScaler<'a, I, T> {
    simd: I,
    cpu: CpuContext<'a>,
    shape: (usize, usize),
    chunk_rows: usize,
    a: Vec<T>,
    u: Vec<T>,
    alpha: Vec<T>,
    b: ScratchBuffer<'a, f64>,
    v: ScratchBuffer<'a, T>,
    beta: ScratchBuffer<'a, T>,
    /// `Kᵀu`.
    column_sums: ScratchBuffer<'a, f64>,
    /// One row of column sums or minima for each chunk.
    partials: ScratchBuffer<'a, T>,
    /// The largest magnitudes of `alpha` and `beta`.
    max_offsets: [f64; 2],
    /// The first column sums, while the stored kernel is that of a cold start that another problem may share.
    first_column_sums: Option<Vec<f64>>,
}

/// Calls `visit` on `rows` of `costs` as contiguous `T`, in blocks if they must be copied. It receives each block's
/// range relative to `rows`.
fn visit_cost_rows<T: Float>(
    costs: View<'_>,
    rows: Range<usize>,
    visit: &mut dyn FnMut(Range<usize>, MatrixView<'_, T>),
) -> Result<()> {
    let (costs, m) = (costs.slice_rows(rows), costs.cols());
    if let Some(costs) = costs.typed().filter(MatrixView::has_contiguous_rows) {
        visit(0..costs.rows(), costs);
        return Ok(());
    }
    with_thread_scratch([COPY_ROWS.min(costs.rows()) * m], |[copy]| {
        for block in split_range(0..costs.rows(), COPY_ROWS) {
            let (source, copy) = (costs.slice_rows(block.clone()), &mut copy[..block.len() * m]);
            if source.has_contiguous_rows() {
                source.copy_rows(0..block.len(), copy);
            } else {
                with_view!(source, source => copy_by_columns(source, copy));
            }
            visit(block.clone(), MatrixView::new(copy, block.len(), m)?);
        }
        Ok(())
    })
}

/// A row-major copy, in tiles whose cache lines of `source` stay in the L1 cache.
fn copy_by_columns<S: Float, T: Float>(source: MatrixView<'_, S>, out: &mut [T]) {
    let (entries, (row_stride, col_stride)) = (source.data(), source.strides());
    for columns in split_range(0..source.cols(), 8) {
        for (i, row) in out.chunks_exact_mut(source.cols()).enumerate() {
            for (out, j) in row[columns.clone()].iter_mut().zip(columns.clone()) {
                *out = T::from_f64(entries[i * row_stride + j * col_stride].to_f64());
            }
        }
    }
}

/// Whether two problems have the same kernel at a cold start.
fn has_same_kernel(first: &ScalingProblem<'_>, second: &ScalingProblem<'_>) -> bool {
    let has_same_support =
        |first: &[f64], second: &[f64]| first.iter().zip(second).all(|(x, y)| (*x > 0.0) == (*y > 0.0));
    first.costs.is_same_view(second.costs)
        && first.eps == second.eps
        && first.start.is_none()
        && has_same_support(first.a, second.a)
        && has_same_support(first.b, second.b)
}

impl<'a, I: Simd, T: Float> RowScaler<'a, I, T> {
    fn new(simd: I, cpu: CpuContext<'a>, shape @ (n, m): (usize, usize)) -> Result<Self> {
        let (height, width) = (n.next_multiple_of(BLOCK_ROWS), m.next_multiple_of(lane_count::<I, T>()));
        let rows = (CHUNK_ENTRIES / m).max(n / MAX_CHUNKS).clamp(CHUNK_ROW_LIMITS.0, CHUNK_ROW_LIMITS.1);
        let chunk_rows = n.div_ceil(n.div_ceil(rows).next_power_of_two()).next_multiple_of(BLOCK_ROWS);
        Ok(Self {
            simd,
            cpu,
            shape,
            chunk_rows,
            a: vec![T::zeroed(); height],
            u: vec![T::zeroed(); height],
            alpha: vec![T::zeroed(); height],
            b: cpu.scratch.acquire_filled(1, width, 0.0)?,
            v: cpu.scratch.acquire_filled(1, width, T::zeroed())?,
            beta: cpu.scratch.acquire_filled(1, width, T::from_f64(f64::NEG_INFINITY))?,
            column_sums: cpu.scratch.acquire(1, width)?,
            partials: cpu.scratch.acquire(n.div_ceil(chunk_rows), width)?,
            max_offsets: [0.0; 2],
            first_column_sums: None,
        })
    }

    /// Runs `body` on each chunk, and polls the observer if there are several.
    fn run_chunks<P: Send>(
        cpu: CpuContext<'_>,
        chunks: Vec<P>,
        body: impl Fn(P) -> Result<()> + Sync,
    ) -> Result<()> {
        let polls = chunks.len() > 1;
        cpu.for_each_chunk(chunks.into_iter(), |chunk| {
            if polls { cpu.poll_observer().and_then(|()| body(chunk)) } else { body(chunk) }
        })
    }

    /// Sets `beta` to each column's minimum.
    fn compute_column_minima(&mut self, costs: View<'_>) -> Result<()> {
        let (simd, a, width) = (self.simd, &self.a, self.v.len());
        let chunks = split_range(0..self.shape.0, self.chunk_rows).zip(self.partials.chunks_exact_mut(width));
        Self::run_chunks(self.cpu, chunks.collect(), |(rows, minima)| {
            minima.fill(T::from_f64(f64::INFINITY));
            let a = &a[rows.clone()];
            visit_cost_rows(costs, rows, &mut |block, costs| {
                reduce_column_minima(simd, costs, &a[block], minima)
            })
        })?;
        let (minima, others) = self.partials.split_at_mut(width);
        let others = MatrixView::new(others, others.len() / width, width)?;
        reduce_column_minima(simd, others, &vec![T::from_f64(1.0); others.rows()], minima);
        for ((beta, &minimum), &b) in self.beta.iter_mut().zip(&*minima).zip(&*self.b) {
            *beta = if b > 0.0 { minimum } else { T::from_f64(f64::NEG_INFINITY) };
        }
        Ok(())
    }

    /// Sets `beta` and `v` to the column potential `get_potential(j, beta[j], v[j])`.
    fn absorb_potential(&mut self, eps: f64, get_potential: &dyn Fn(usize, f64, f64) -> f64) {
        for (j, ((beta, v), &b)) in self.beta.iter_mut().zip(&mut *self.v).zip(&*self.b).enumerate() {
            let g = if b > 0.0 { get_potential(j, beta.to_f64(), v.to_f64() / b) } else { f64::NEG_INFINITY };
            *beta = T::from_f64(g);
            *v = T::from_f64(if b > 0.0 { b * ((g - beta.to_f64()) / eps).exp() } else { 0.0 });
        }
    }

    /// Computes `K` and `alpha` from `beta`, and the column sums at `u = exp(-alpha / eps)`.
    fn build_kernel(&mut self, costs: View<'_>, scale: f64, kernel: &mut [T]) -> Result<()> {
        let (simd, a, beta, stride) = (self.simd, &self.a, &*self.beta, kernel.len() / self.shape.0);
        let outputs = kernel.chunks_mut(self.chunk_rows * stride).zip(self.alpha.chunks_mut(self.chunk_rows));
        let chunks =
            split_range(0..self.shape.0, self.chunk_rows).zip(self.partials.chunks_exact_mut(beta.len()));
        Self::run_chunks(self.cpu, chunks.zip(outputs).collect(), |((rows, sums), (entries, alpha))| {
            sums.fill(T::zeroed());
            let a = &a[rows.clone()];
            visit_cost_rows(costs, rows, &mut |block, costs| {
                let entries = &mut entries[block.start * stride..block.end * stride];
                let out = KernelRows { entries, stride, alpha: &mut alpha[block.clone()] };
                exponentiate_rows(simd, (costs, &a[block]), (beta, scale), out, sums);
            })
        })?;
        self.reduce_partial_sums();
        // NaN would be lost in a maximum, so it counts as infinity.
        let update_max = |max: f64, offset: &T| match offset.to_f64().abs() {
            magnitude if magnitude <= max => max,
            magnitude => magnitude.min(f64::INFINITY),
        };
        let active_beta = self.beta.iter().zip(&*self.b).filter(|(_, b)| **b > 0.0).map(|(beta, _)| beta);
        self.max_offsets = [self.alpha.iter().fold(0.0, update_max), active_beta.fold(0.0, update_max)];
        Ok(())
    }

    fn reduce_partial_sums(&mut self) {
        let (sums, partials) = (&mut *self.column_sums, &*self.partials);
        vectorised!(self.simd, {
            // The positive start keeps `0 / sum` at zero for a column without weight.
            sums.fill(f64::MIN_POSITIVE);
            for partial in partials.chunks_exact(sums.len()) {
                for (sum, partial) in sums.iter_mut().zip(partial) {
                    *sum += partial.to_f64();
                }
            }
        })
    }

    /// `u = a / Kv`, and the column sums.
    fn scale_rows(&mut self, kernel: &[T]) -> Result<()> {
        let (simd, v, stride) = (self.simd, &*self.v, kernel.len() / self.shape.0);
        let inputs = kernel.chunks(self.chunk_rows * stride).zip(self.a.chunks(self.chunk_rows));
        let outputs = self.u.chunks_mut(self.chunk_rows).zip(self.partials.chunks_exact_mut(v.len()));
        Self::run_chunks(self.cpu, inputs.zip(outputs).collect(), |((kernel, a), (u, sums))| {
            scale_rows(simd, (kernel, stride), (v, a), u, sums);
            Ok(())
        })?;
        self.reduce_partial_sums();
        Ok(())
    }

    /// `v = b / Kᵀu`. Returns `max(1, Σv)`.
    fn scale_columns(&mut self) -> f64 {
        let (v, b, sums) = (&mut *self.v, &*self.b, &*self.column_sums);
        vectorised!(self.simd, {
            for ((v, b), sum) in v.iter_mut().zip(b).zip(sums) {
                *v = T::from_f64(b / sum);
            }
        });
        self.sum_scalings(&self.v)
    }

    /// `max(1, Σ scalings)`, or infinity if one is NaN.
    fn sum_scalings(&self, scalings: &[T]) -> f64 {
        let total = vectorised!(self.simd, {
            let mut total = self.simd.splat_as::<T>(0.0);
            for scalings in scalings.chunks(lane_count::<I, T>()) {
                total = total + self.simd.load_partial(scalings);
            }
            total.reduce_sum().to_f64()
        });
        if total.is_nan() { f64::INFINITY } else { total.max(1.0) }
    }

    fn compute_marginal_error(&self) -> f64 {
        let (simd, lanes) = (self.simd, I::F64::LANES);
        vectorised!(simd, {
            let mut error = simd.splat(0.0f64);
            let marginals = self.b.chunks_exact(lanes).zip(self.column_sums.chunks_exact(lanes));
            for ((b, sums), v) in marginals.zip(self.v.chunks_exact(lanes)) {
                error = error + (simd.load(b) - simd.load_as_f64(v) * simd.load(sums)).abs();
            }
            error.reduce_sum()
        })
    }

    /// The last row scaling, which writes the plan to `plan`, or else over `kernel`.
    fn write_plan(&mut self, kernel: &mut [T], plan: Option<Output<'_>>, mass: f64) -> Result<()> {
        let (simd, v, (n, m), mut plan) = (self.simd, &*self.v, self.shape, plan);
        let stride = kernel.len() / n;
        let rows = kernel.chunks_mut(self.chunk_rows * stride).map(|kernel| match &mut plan {
            Some(plan) => {
                PlanRows::Separate { plan: plan.split_off_front(kernel.len() / stride * m), kernel, stride }
            }
            None => PlanRows::InPlace(kernel),
        });
        let chunks = rows.zip(self.a.chunks(self.chunk_rows).zip(self.u.chunks_mut(self.chunk_rows)));
        Self::run_chunks(self.cpu, chunks.collect(), |(rows, (a, u))| {
            write_plan_rows(simd, rows, (v, a), u, (m, mass));
            Ok(())
        })
    }

    fn read_iterate(&self, problem: &ScalingProblem<'_>, kernel: &[T]) -> Result<Iterate> {
        let (simd, u, v, stride) = (self.simd, &self.u, &*self.v, kernel.len() / self.shape.0);
        let chunks = split_range(0..self.shape.0, self.chunk_rows);
        let mut totals = vec![0.0; chunks.len()];
        Self::run_chunks(self.cpu, chunks.zip(&mut totals).collect(), |(rows, total)| {
            visit_cost_rows(problem.costs, rows.clone(), &mut |block, costs| {
                let first = rows.start + block.start;
                *total +=
                    sum_transport_cost(simd, costs, (&kernel[first * stride..], stride), (&u[first..], v));
            })
        })?;
        Ok(build_iterate(
            problem,
            &|i| [self.alpha[i].to_f64(), u[i].to_f64()],
            &|j| [self.beta[j].to_f64(), v[j].to_f64(), self.column_sums[j]],
            totals.iter().sum(),
        ))
    }

    /// Copies the weights, and returns the smallest that is positive.
    fn load_weights(&mut self, &ScalingProblem { a, b, .. }: &ScalingProblem<'_>) -> f64 {
        self.a.iter_mut().zip(a).for_each(|(out, &a)| *out = T::from_f64(a));
        self.b[..b.len()].copy_from_slice(b);
        a.iter().chain(b).fold(1.0, |min, &weight| if weight > 0.0 && weight < min { weight } else { min })
    }

    /// Takes `count` iterations on problem `index`, up to the last row scaling. Returns the rounding error and the limit
    /// on the last `Σu`, or `None` if the problem is declined.
    fn iterate(
        &mut self,
        job: &mut ScalingJob<'_>,
        (index, count): (usize, usize),
        kernel: &mut [T],
        is_shared: bool,
    ) -> Result<Option<(f64, f64)>> {
        let problem @ &ScalingProblem { costs, eps, start, .. } = &job.problems[index];
        let limit = compute_scaling_limit::<T>() * self.load_weights(problem);
        let Some(scale) = compute_score_scale::<T>(eps).filter(|_| limit >= 1.0) else { return Ok(None) };
        if let Some(sums) = &self.first_column_sums {
            self.column_sums.copy_from_slice(sums);
        } else {
            match start {
                Some(g) => self.absorb_potential(eps, &|j, _, _| g[j]),
                None => self.compute_column_minima(costs)?,
            }
            self.build_kernel(costs, scale, kernel)?;
            self.first_column_sums = is_shared.then(|| self.column_sums.to_vec());
        }
        let Some(mut rounding) = job.check_rounding::<T>(index, self.max_offsets) else { return Ok(None) };

        let (mut u_total, mut v_total) = (self.shape.0 as f64, 1.0);
        let mut absorption_threshold = limit / ABSORPTION_MARGIN;
        // Iteration 0 is the row scaling with which a warm start begins.
        for iteration in usize::from(start.is_none())..=count {
            v_total = if iteration > 0 { self.scale_columns() } else { self.sum_scalings(&self.v) };
            if u_total * v_total > limit {
                return Ok(None);
            }
            let absorbs = iteration > 1 && u_total * v_total > absorption_threshold;
            if absorbs {
                self.first_column_sums = None;
                self.absorb_potential(eps, &|_, beta, ratio| beta + eps * ratio.ln());
                self.build_kernel(costs, scale, kernel)?;
                let Some(error) = job.check_rounding::<T>(index, self.max_offsets) else { return Ok(None) };
                (rounding, v_total) = (rounding.max(error), self.sum_scalings(&self.v));
            }
            if iteration == count {
                break;
            }
            self.scale_rows(kernel)?;
            u_total = self.sum_scalings(&self.u);
            if u_total * v_total > limit {
                return Ok(None);
            }
            if absorbs {
                // Tiny weights leave little range, and must not cause an absorption in every iteration.
                absorption_threshold = absorption_threshold.max((u_total * v_total * limit).sqrt());
            }
            job.report_iteration(
                iteration,
                if job.reports_iterations() { self.compute_marginal_error() } else { 0.0 },
            )?;
        }
        Ok(Some((rounding, limit / v_total)))
    }
}

/// Takes `count` iterations in `T` on the unsolved problems of `job`.
pub(super) fn run_iterations<I: Simd, T: Float>(
    simd: I,
    job: &mut ScalingJob<'_>,
    count: usize,
    plans: &mut Option<Output<'_>>,
) -> Result<()> {
    let (cpu, (n, m), problems, unsolved) = (job.cpu, job.shape, job.problems, job.list_unsolved());
    let shares_kernel: Vec<bool> = unsolved
        .array_windows()
        .map(|&[first, second]| has_same_kernel(&problems[first], &problems[second]))
        .collect();
    let width = m.next_multiple_of(lane_count::<I, T>());
    let kernel_bytes = n.saturating_mul(width).saturating_mul(size_of::<T>());
    let fits_plan = plans.as_ref().is_some_and(|plans| plans.dtype() == T::DTYPE);
    let prefers_padding = width != m && count >= MIN_PADDED_ITERATIONS && kernel_bytes <= MAX_PADDED_BYTES;
    let needs_buffer = !fits_plan || prefers_padding || shares_kernel.contains(&true);
    let may_allocate = needs_buffer && kernel_bytes <= MAX_KERNEL_BYTES && cpu.is_storage_enabled;
    let mut buffer = may_allocate.then(|| cpu.scratch.acquire::<T>(n, width).ok()).flatten();
    if buffer.is_none() && !fits_plan {
        return Ok(());
    }

    let mut scaler = RowScaler::<I, T>::new(simd, cpu, job.shape)?;
    for (position, &index) in unsolved.iter().enumerate() {
        let plan = plans.as_mut().map(|plans| select_plan(plans, index, n * m));
        let is_shared = buffer.is_some() && shares_kernel.get(position) == Some(&true);
        let (kernel, plan) = match (&mut buffer, plan) {
            (None, Some(plan)) => (plan.elements::<T>(), None),
            (buffer, plan) => (buffer.as_deref_mut().expect("a kernel without a buffer fits its plan"), plan),
        };
        let mass = problems[index].mass;
        if let Some((rounding, max_u_total)) = scaler.iterate(job, (index, count), kernel, is_shared)? {
            let iterate = if job.writes_plans {
                scaler.write_plan(kernel, plan, mass)?;
                Iterate::default()
            } else {
                scaler.scale_rows(kernel)?;
                job.report_iteration(count, scaler.compute_marginal_error())?;
                scaler.read_iterate(&problems[index], kernel)?
            };
            if scaler.sum_scalings(&scaler.u) <= max_u_total && T::from_f64(mass).to_f64().is_finite() {
                job.accept::<T>(index, iterate, count, rounding);
            }
        }
        scaler.first_column_sums.take_if(|_| !is_shared);
    }
    Ok(())
}
