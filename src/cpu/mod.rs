//! The CPU backend, and its vectorised exponentials and logarithms. `docs/internals/cpu.md` describes the design.

#[allow(clippy::chunks_exact_to_as_chunks, reason = "a generic width cannot be a const argument")]
mod conditional;
mod context;
mod cost_cache;
mod elementwise;
#[allow(clippy::chunks_exact_to_as_chunks, reason = "a generic width cannot be a const argument")]
mod gemm;
mod neighbours;
mod parallel;
mod partition;
#[allow(clippy::chunks_exact_to_as_chunks, reason = "a generic width cannot be a const argument")]
mod scaling;
mod scratch;
mod signs;
mod simd;
mod sinkhorn;
#[cfg(test)]
mod tests;

use context::CpuContext;
use cost_cache::CostCache;
use gemm::with_arithmetic;
use scratch::ScratchPool;
pub use simd::Isa;
use simd::{UnaryOp, map_in_place, with_simd};

use crate::array::{Matrix, MatrixView, Operand, Output, Precision, Real, View, with_dtype};
use crate::backend::sinkhorn::{
    ImplicitPlan, LoadedPlan, LoadedProblem, ProblemDescriptor, ScaledIterate, ScalingProblem, ScalingSolver,
    Settings,
};
use crate::backend::{
    Backend, Conditional, ConditionalPass, Context, DeviceControl, Finiteness, Map, Matmul, PackedRhs,
    ParameterUpdate, SignColumns, TensorKernels, TransportKernels, WdwdProblem, WdwdSolver,
};
use crate::error::Result;

/// Evaluates `$body` with `$simd` bound to the token of `$isa`, and `$T` to the element type of `$dtype`.
macro_rules! with_kernel {
    ($isa:expr, $dtype:expr, $simd:ident, $T:ident => $body:expr) => {
        with_simd!($isa, $simd => with_dtype!($dtype, $T => $body))
    };
}

pub(crate) struct Cpu {
    isa: Isa,
    scratch: ScratchPool,
    cost_cache: CostCache,
    is_storage_enabled: bool,
}

impl Cpu {
    pub fn new(isa: Isa) -> Self {
        Self {
            isa,
            scratch: ScratchPool::default(),
            cost_cache: CostCache::default(),
            is_storage_enabled: true,
        }
    }

    /// A backend that never stores cost tiles or Gibbs kernels, as if every problem exceeded their budgets.
    #[cfg(test)]
    pub fn without_storage(isa: Isa) -> Self {
        Self { is_storage_enabled: false, ..Self::new(isa) }
    }

    fn bind_context<'a>(&'a self, context: Context<'a>) -> CpuContext<'a> {
        CpuContext {
            scratch: &self.scratch,
            cost_cache: &self.cost_cache,
            context,
            is_storage_enabled: self.is_storage_enabled,
        }
    }
}

/// Calls `visit`, in any order, on each row cluster of `plan` with its active columns. Both point clouds must be in
/// spatial order. A cluster has at most `cluster_row_count` rows, and its inactive columns hold at most the fraction
/// `truncation_tolerance` of any row's sum.
pub(crate) fn visit_row_clusters(
    plan: &ImplicitPlan<'_>,
    (truncation_tolerance, cluster_row_count): (f64, usize),
    context: Context<'_>,
    visit: sinkhorn::ClusterVisitor<'_>,
) -> Result<()> {
    let backend = Cpu::new(Isa::best());
    let cpu = backend.bind_context(context);
    with_simd!(backend.isa, simd => {
        sinkhorn::visit_row_clusters(simd, plan, (truncation_tolerance, cluster_row_count), cpu, visit)
    })
}

impl Backend for Cpu {}

impl DeviceControl for Cpu {
    fn get_name(&self) -> String {
        format!("cpu:{}", self.isa)
    }
}

impl ScalingSolver for Cpu {
    fn scale_problems(
        &self,
        problems: &[ScalingProblem<'_>],
        settings: Settings,
        plans: Option<Output<'_>>,
        context: Context<'_>,
    ) -> Result<Vec<Option<ScaledIterate>>> {
        scaling::scale_problems(self.isa, problems, settings, plans, self.bind_context(context))
    }
}

impl TransportKernels for Cpu {
    fn get_scaling_solver(&self) -> Option<&dyn ScalingSolver> {
        Some(self)
    }

    fn load_problem<'a>(
        &'a self,
        problem: ProblemDescriptor<'a>,
        context: Context<'a>,
    ) -> Result<Box<dyn LoadedProblem + 'a>> {
        let cpu = self.bind_context(context);
        with_simd!(self.isa, simd => {
            Ok(Box::new(sinkhorn::FusedOperator::load(simd, problem, cpu)?))
        })
    }

    fn load_plan<'a>(&'a self, plan: ImplicitPlan<'a>, context: Context<'a>) -> Box<dyn LoadedPlan + 'a> {
        with_simd!(self.isa, simd => Box::new(sinkhorn::CpuPlan::new(simd, plan, self.bind_context(context))))
    }

    fn get_wdwd_solver(&self) -> Option<&dyn WdwdSolver> {
        Some(self)
    }

    fn conditional_softmax(
        &self,
        problem: &Conditional<View<'_>, &[u32]>,
        pass: ConditionalPass<'_>,
        context: Context<'_>,
    ) -> Result<Finiteness> {
        with_kernel!(self.isa, problem.dtype(), simd, T => {
            conditional::run_pass::<_, T>(simd, problem, pass, self.bind_context(context))
        })
    }
}

impl WdwdSolver for Cpu {
    fn solve_wdwd(
        &self,
        problem: &WdwdProblem<'_>,
        plan: Output<'_>,
        summary: Output<'_>,
        context: Context<'_>,
    ) -> Result<Finiteness> {
        with_simd!(self.isa, simd => elementwise::solve_wdwd(simd, problem, [plan, summary], self.bind_context(context)))
    }
}

impl TensorKernels for Cpu {
    fn pack_rhs(&self, b: Operand<'_>, precision: Precision, context: Context<'_>) -> Result<PackedRhs> {
        with_arithmetic!(self.isa, precision, arithmetic => gemm::pack_rhs(arithmetic, b, self.bind_context(context)))
    }

    fn matmul(
        &self,
        matmul: &Matmul<'_>,
        out: Output<'_>,
        row_sums: Option<Output<'_>>,
        context: Context<'_>,
    ) -> Result<Finiteness> {
        with_arithmetic!(self.isa, matmul.precision, arithmetic => {
            let cpu = self.bind_context(context);
            gemm::matmul(arithmetic, matmul, out.elements(), row_sums.map(Output::elements), cpu)
        })
    }

    fn map(&self, map: &Map<'_>, out: Output<'_>, context: Context<'_>) -> Result<Finiteness> {
        with_kernel!(self.isa, out.dtype(), simd, T => {
            elementwise::run_map(simd, map, out.elements::<T>(), self.bind_context(context))
        })
    }

    fn step_optimizer(
        &self,
        updates: &mut dyn Iterator<Item = ParameterUpdate<'_>>,
        context: Context<'_>,
    ) -> Result<()> {
        for ParameterUpdate { step, weights, moments } in updates {
            with_kernel!(self.isa, weights.dtype(), simd, T => {
                let (weights, moments) = (weights.elements::<T>(), moments.map(Output::elements));
                elementwise::step_optimizer(simd, &step, weights, moments, self.bind_context(context))
            })?;
        }
        Ok(())
    }

    fn find_neighbours(
        &self,
        points: View<'_>,
        queries: Option<View<'_>>,
        k: usize,
        out: &mut [(usize, f64)],
        context: Context<'_>,
    ) -> Result<Finiteness> {
        let dtype = points.dtype().max(queries.unwrap_or(points).dtype());
        with_kernel!(self.isa, dtype, simd, T => {
            let mut copies = (None, None);
            let queries = queries.map(|queries| to_contiguous_rows::<T>(queries, &mut copies.1)).transpose()?;
            let points = to_contiguous_rows::<T>(points, &mut copies.0)?;
            neighbours::find_neighbours(simd, points, queries, k, out, self.bind_context(context))
        })
    }

    fn multiply_signs(
        &self,
        x: View<'_>,
        signs: SignColumns,
        out: &mut [f64],
        context: Context<'_>,
    ) -> Result<Finiteness> {
        with_kernel!(self.isa, x.dtype(), simd, T => {
            let cpu = self.bind_context(context);
            signs::multiply_signs(simd, to_contiguous_rows::<T>(x, &mut None)?, signs, out, cpu)
        })
    }

    fn gather(&self, x: View<'_>, rows: &[u32], out: Output<'_>, _: Context<'_>) -> Result<Finiteness> {
        with_kernel!(self.isa, x.dtype(), simd, T => {
            let (source, out) = (x.elements(), out.elements::<T>());
            for (out, &i) in out.chunks_exact_mut(x.cols()).zip(rows) {
                out.copy_from_slice(&source[i as usize * x.cols()..][..x.cols()]);
            }
            Ok(Finiteness::from_flag(elementwise::is_all_finite(simd, out)))
        })
    }

    fn scatter(&self, x: View<'_>, rows: &[u32], out: Output<'_>, _: Context<'_>) -> Result<Finiteness> {
        with_kernel!(self.isa, x.dtype(), simd, T => {
            let out = out.elements::<T>();
            for (row, &i) in x.elements().chunks_exact(x.cols()).zip(rows) {
                elementwise::add_assign(simd, &mut out[i as usize * x.cols()..][..x.cols()], row);
            }
            Ok(Finiteness::from_flag(elementwise::is_all_finite(simd, out)))
        })
    }
}

/// `view` with the element type `T` and contiguous rows. If it needs converting, `copy` owns the result.
fn to_contiguous_rows<'a, T: Real>(
    view: View<'a>,
    copy: &'a mut Option<Matrix<T>>,
) -> Result<MatrixView<'a, T>> {
    match view.typed().filter(MatrixView::has_contiguous_rows) {
        Some(view) => Ok(view),
        None => Ok(copy.insert(view.to_matrix()?).view()),
    }
}

/// Replaces each `x` by `2^x`, with the kernels' own approximation.
///
/// | Type | Domain | Relative error | Exactly zero |
/// |---|---|---|---|
/// | f32 | -80 to 127 | 2.5e-7 | -81 and below |
/// | f64 | -900 to 1023 | 3e-16 | -901 and below |
///
/// The result is unspecified above the domain and for NaN.
pub fn exp2<T: Real>(isa: Isa, values: &mut [T]) {
    apply_unary_op(isa, UnaryOp::Exp2, values);
}

/// Replaces each `x` by `e^x`. The relative error is at most 3e-7 from -55 to 88 in f32, and 5e-16 from -620 to 709
/// in f64. Further down, results fall to exactly zero, as for [`exp2`].
pub fn exp<T: Real>(isa: Isa, values: &mut [T]) {
    apply_unary_op(isa, UnaryOp::Exp, values);
}

/// Replaces each `x` by `log2(x)`, with the kernels' own approximation.
///
/// The relative error is at most 3.5e-7 in f32 and 7e-16 in f64, for positive normal `x` below `2^126` (f32) or
/// `2^1022` (f64). Elsewhere the result is unspecified.
pub fn log2<T: Real>(isa: Isa, values: &mut [T]) {
    apply_unary_op(isa, UnaryOp::Log2, values);
}

/// Replaces each `x` by `ln(x)`: [`log2`] and one more rounding, so 4.5e-7 in f32 and 9e-16 in f64.
pub fn ln<T: Real>(isa: Isa, values: &mut [T]) {
    apply_unary_op(isa, UnaryOp::Ln, values);
}

fn apply_unary_op<T: Real>(isa: Isa, op: UnaryOp, values: &mut [T]) {
    with_kernel!(isa, T::DTYPE, simd, E => map_in_place::<_, E>(simd, bytemuck::cast_slice_mut(values), op));
}
