//! The cost operator of the CPU, which fuses the row log-sum-exp and the column sums into one pass.

use super::column_update::{ColumnMarginals, UnderflowContext};
use super::cost_tiles::{CostSource, CostTiles};
use super::evaluator::Evaluator;
use super::pass::PassOutput;
use super::plan_cost::{cache_tiles, trim_cache};
use super::vectors::PaddedVectors;
use super::{compute_column_order, permute_and_pad};
use crate::array::Dtype;
use crate::backend::sinkhorn::{
    CostOperator, CostStatistics, HostProblem, ProblemDescriptor, SemiDualRequest, SemiDualStats, VectorId,
};
use crate::cpu::context::CpuContext;
use crate::cpu::simd::{Float, Simd};
use crate::error::Result;

/// The assumed marginal error of a first evaluation of sorted points that must be certified, which follows a coarse level.
const COARSE_START_ERROR: f64 = 0.02;

enum AnyEvaluator<'a, I> {
    F32(Box<Evaluator<'a, I, f32>>),
    F64(Box<Evaluator<'a, I, f64>>),
    /// Only during promotion to f64, so that both evaluators' memory is never held at once, or after that has failed.
    Vacant,
}

macro_rules! with_evaluator {
    ($any:expr, $evaluator:ident => $body:expr) => {
        match $any {
            AnyEvaluator::F32($evaluator) => $body,
            AnyEvaluator::F64($evaluator) => $body,
            AnyEvaluator::Vacant => unreachable!("a problem receives no commands after an error"),
        }
    };
}

pub(crate) struct FusedOperator<'a, I: Simd> {
    simd: I,
    problem: ProblemDescriptor<'a>,
    cpu: CpuContext<'a>,
    column_order: Vec<usize>,
    evaluator: AnyEvaluator<'a, I>,
    columns: ColumnMarginals<I>,
    output: PassOutput,
    last_evaluation: Option<(SemiDualRequest, SemiDualStats)>,
}

impl<'a, I: Simd> FusedOperator<'a, I> {
    pub fn load(simd: I, problem: ProblemDescriptor<'a>, cpu: CpuContext<'a>) -> Result<HostProblem<Self>> {
        trim_cache(problem.geometry, cpu);
        let column_order = compute_column_order::<I>(problem.geometry, problem.is_ordered, cpu)?;
        let b = permute_and_pad::<I>(problem.b, &column_order, 0.0);
        let vectors = PaddedVectors::new(simd, column_order.clone(), problem.vector_count, cpu)?;
        let (columns, output) = (ColumnMarginals::new(simd, b), PassOutput::default());
        let mut operator = Self {
            simd,
            problem,
            cpu,
            column_order,
            evaluator: AnyEvaluator::Vacant,
            columns,
            output,
            last_evaluation: None,
        };
        if problem.precision == Dtype::F32
            && let Some(evaluator) = operator.build_evaluator()?
        {
            operator.evaluator = AnyEvaluator::F32(evaluator);
        } else {
            operator.promote_to_f64()?;
        }
        Ok(HostProblem { operator, vectors })
    }

    /// An evaluator in `T`, or `None` if the costs are out of its range.
    fn build_evaluator<T: Float>(&self) -> Result<Option<Box<Evaluator<'a, I, T>>>> {
        let ProblemDescriptor { geometry, a, b, row_penalty, is_ordered, .. } = self.problem;
        let tiles = CostTiles::new(self.simd, geometry, [a, b], self.column_order.clone(), self.cpu)?;
        tiles
            .is_in_range
            .then(|| Evaluator::new(tiles, a, &self.columns.b, row_penalty.rho(), is_ordered).map(Box::new))
            .transpose()
    }

    fn promote_to_f64(&mut self) -> Result<()> {
        self.evaluator = AnyEvaluator::Vacant;
        self.evaluator = self.build_evaluator()?.map_or(AnyEvaluator::Vacant, AnyEvaluator::F64);
        Ok(())
    }
}

impl<I: Simd> Drop for FusedOperator<'_, I> {
    fn drop(&mut self) {
        if !matches!(self.evaluator, AnyEvaluator::Vacant) {
            with_evaluator!(&mut self.evaluator, evaluator => cache_tiles(&mut evaluator.tiles));
        }
    }
}

impl<'a, I: Simd> CostOperator for FusedOperator<'a, I> {
    type Vectors = PaddedVectors<'a, I>;

    fn compute_statistics(&mut self, exact: bool) -> Result<CostStatistics> {
        let (weights, b) = ([self.problem.a, self.problem.b], &self.columns.b);
        with_evaluator!(&self.evaluator, evaluator => evaluator.tiles.compute_statistics(weights, b, exact))
    }

    fn evaluate_semi_dual(
        &mut self,
        vectors: &mut Self::Vectors,
        request: &SemiDualRequest,
    ) -> Result<SemiDualStats> {
        if request.use_f64
            && matches!(&self.evaluator, AnyEvaluator::F32(evaluator) if !evaluator.can_refine(request.accuracy))
        {
            self.promote_to_f64()?;
        }
        let error_ratio = match self.last_evaluation {
            Some((last, stats)) if last.eps == request.eps => stats.error / request.accuracy,
            None if request.certify && self.problem.is_ordered => COARSE_START_ERROR / request.accuracy,
            _ => f64::INFINITY,
        };
        let (g, problem) = (vectors.get_vector(request.potential), &self.problem.for_request(request));
        let is_quantised = with_evaluator!(&mut self.evaluator, evaluator => {
            if !problem.unscaled_a.is_empty() {
                evaluator.set_row_marginal(problem.a, problem.row_penalty.rho());
            }
            evaluator.evaluate_rows(g, request, error_ratio, &mut self.output)?;
            evaluator.is_quantised()
        });
        if request.use_f64 && !self.output.is_f64 {
            // The sparse kernel no longer fits, so no entries were refined. The next call promotes to f64.
            return self.evaluate_semi_dual(vectors, request);
        }

        let column_value = self.columns.update_targets(g, self.problem.column_penalty.rho());
        let error = self.columns.write_gradient(&self.output, vectors.get_vectors_mut([request.gradient])[0]);
        let PassOutput { row_value, truncation, rounding, is_f64, .. } = self.output;
        let stats = SemiDualStats { row_value, column_value, error, truncation, rounding, is_f64 };
        self.last_evaluation = Some((*request, stats));
        if is_quantised && error < request.accuracy && truncation > request.accuracy / 8.0 {
            // This iterate is likely to be the last, which saves the controller a further step to certify one.
            return self.evaluate_semi_dual(vectors, &SemiDualRequest { certify: true, ..*request });
        }
        if let Some(update_ids) = request.update.filter(|_| (row_value + error).is_finite()) {
            let (cpu, g) = (self.cpu, vectors.get_vector(request.potential));
            with_evaluator!(&self.evaluator, evaluator => {
                let offsets = [&evaluator.tiles.row_offset[..], &evaluator.tiles.column_offset];
                let read_column = &|j, out: &mut [f64]| evaluator.read_column(j, out);
                let context = UnderflowContext { problem, cpu, offsets, g, request, read_column };
                self.columns.compute_log_sums(&self.output, context)
            })?;
            let out = vectors.get_vectors_mut(update_ids);
            self.columns.write_update(&self.output, problem, request, error, out);
        }
        Ok(stats)
    }

    /// For squared distances, the potential of the map that translates and scales one point cloud onto the other.
    fn initialize_potential(&mut self, vectors: &mut Self::Vectors, id: VectorId) -> Result<()> {
        with_evaluator!(&self.evaluator, evaluator => {
            let CostSource::Points(points) = &evaluator.tiles.source else { return Ok(()) };
            let Some(scale) = points.get_square_scale() else { return Ok(()) };
            let ratio = if points.radii[1] > 0.0 { points.radii[0] / points.radii[1] } else { 0.0 };
            let terms = evaluator.tiles.column_offset.iter().zip(&points.column_squared_norms);
            for (g, (offset, squared_norm)) in vectors.get_vectors_mut([id])[0].iter_mut().zip(terms) {
                // Clamp the map, so that an outlier is not mapped beyond the farthest row point.
                let norm = squared_norm.sqrt();
                let overshoot = if ratio > 0.0 { (norm - points.max_row_norm / ratio).max(0.0) } else { 0.0 };
                *g = offset - scale * ratio * (norm - overshoot) * (norm + overshoot);
            }
        });
        Ok(())
    }

    fn compute_transport_cost(&mut self) -> Result<f64> {
        let Some((request, _)) = self.last_evaluation else {
            unreachable!("evaluate_semi_dual must run before compute_transport_cost")
        };
        with_evaluator!(&mut self.evaluator, evaluator => evaluator.compute_transport_cost(&request, &mut self.output))
    }

    fn get_row_softmins(&self) -> &[f64] {
        &self.output.row_softmins[..self.problem.a.len()]
    }
}
