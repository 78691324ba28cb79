//! An unoptimised f64 implementation of every kernel's formula, against which the other backends are tested.

mod conditional;
mod cost;
mod elementwise;
mod sinkhorn;

use crate::array::{Dtype, Operand, Output, Precision, Tensor, View};
use crate::backend::sinkhorn::{ImplicitPlan, LoadedPlan, LoadedProblem, ProblemDescriptor};
use crate::backend::{
    Backend, Conditional, ConditionalPass, Context, DeviceControl, Finiteness, Map, Matmul, PackedRhs,
    ParameterUpdate, Rhs, SignColumns, TensorKernels, TransportKernels,
};
use crate::error::Result;
use crate::geometry::{Cost, Geometry, MAX_COORDINATE};
use crate::observer::{Progress, notify};

pub(crate) struct Reference;

/// `(index, i, j)` for each element of a row-major matrix.
fn iter_indices((rows, cols): (usize, usize)) -> impl Iterator<Item = (usize, usize, usize)> {
    (0..rows * cols).map(move |index| (index, index / cols, index % cols))
}

impl Backend for Reference {}

impl DeviceControl for Reference {
    fn get_name(&self) -> String {
        "reference".into()
    }
}

impl TransportKernels for Reference {
    fn load_problem<'a>(
        &'a self,
        problem: ProblemDescriptor<'a>,
        _: Context<'a>,
    ) -> Result<Box<dyn LoadedProblem + 'a>> {
        Ok(sinkhorn::load_problem(problem))
    }

    fn load_plan<'a>(&'a self, plan: ImplicitPlan<'a>, context: Context<'a>) -> Box<dyn LoadedPlan + 'a> {
        Box::new(sinkhorn::ReferencePlan { plan, context })
    }

    fn evaluate_costs(&self, geometry: Geometry<'_>, pairs: &[[u32; 2]], _: Context<'_>) -> Result<Vec<f64>> {
        Ok(pairs.iter().map(|&[i, j]| cost::compute_cost(&geometry, i as usize, j as usize)).collect())
    }

    fn conditional_softmax(
        &self,
        problem: &Conditional<View<'_>, &[u32]>,
        pass: ConditionalPass<'_>,
        context: Context<'_>,
    ) -> Result<Finiteness> {
        conditional::run_conditional_pass(problem, pass, context).map(Finiteness::from_flag)
    }
}

impl TensorKernels for Reference {
    fn pack_rhs(&self, b: Operand<'_>, _: Precision, _: Context<'_>) -> Result<PackedRhs> {
        let mut data = Tensor::zeroed(b.shape(), Dtype::F64)?;
        iter_indices(b.shape())
            .for_each(|(index, k, j)| _ = data.as_output().write(index, b.get(k, j), false));
        Ok(PackedRhs { data, shape: b.shape() })
    }

    fn matmul(
        &self,
        matmul: &Matmul<'_>,
        mut out: Output<'_>,
        row_sums: Option<Output<'_>>,
        _: Context<'_>,
    ) -> Result<Finiteness> {
        let (Matmul { a, precision, .. }, [rows, inner_dimension, cols]) = (*matmul, matmul.get_dimensions());
        let b = match matmul.b {
            Rhs::Plain(b) => b,
            Rhs::Packed(b) => b.data.view().into(),
        };
        let mut is_finite = true;
        for (index, i, j) in iter_indices((rows, cols)) {
            let mut sum: f64 = (0..inner_dimension)
                .map(|k| precision.round(a.get(i, k)) * precision.round(b.get(k, j)))
                .sum();
            sum += matmul.bias.map_or(0.0, |bias| bias.get(0, j));
            is_finite &= out.write(index, sum, matmul.accumulate);
            if (matmul.relu && out.get(index) <= 0.0) || matmul.mask.is_some_and(|mask| mask.get(i, j) <= 0.0)
            {
                out.write(index, 0.0, false);
            }
        }
        if let Some(mut sums) = row_sums {
            (0..rows).for_each(|i| {
                is_finite &= sums.write(i, (0..inner_dimension).map(|k| a.get(i, k)).sum(), false)
            });
        }
        Ok(Finiteness::from_flag(is_finite))
    }

    fn map(&self, map: &Map<'_>, out: Output<'_>, _: Context<'_>) -> Result<Finiteness> {
        Ok(Finiteness::from_flag(elementwise::run_map(map, out)))
    }

    fn step_optimizer(
        &self,
        updates: &mut dyn Iterator<Item = ParameterUpdate<'_>>,
        _: Context<'_>,
    ) -> Result<()> {
        updates.for_each(|update| elementwise::step_optimizer(&update.step, update.weights, update.moments));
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
        let x = queries.unwrap_or(points);
        if [x, points]
            .iter()
            .any(|points| points.find_entry(|x| x.is_nan() || x.abs() > MAX_COORDINATE).is_some())
        {
            return Ok(Finiteness::NonFinite);
        }
        let geometry = Geometry::Points { x, y: points, cost: Cost::SqEuclidean };
        for (i, out) in out.chunks_exact_mut(k).enumerate() {
            notify(context.observer, Progress::Working)?;
            let others = (0..points.rows()).filter(|&j| queries.is_some() || j != i);
            let mut candidates: Vec<_> = others.map(|j| (j, cost::compute_cost(&geometry, i, j))).collect();
            candidates.sort_by(|left, right| left.1.total_cmp(&right.1));
            out.copy_from_slice(&candidates[..k]);
        }
        Ok(Finiteness::Finite)
    }

    fn multiply_signs(
        &self,
        x: View<'_>,
        signs: SignColumns,
        out: &mut [f64],
        context: Context<'_>,
    ) -> Result<Finiteness> {
        for (column, out) in out.chunks_exact_mut(x.cols()).enumerate() {
            notify(context.observer, Progress::Working)?;
            let column_signs: Vec<f64> = (0..)
                .flat_map(|block| signs.generate_block(column, block))
                .take(x.rows())
                .map(f64::from)
                .collect();
            for (j, out) in out.iter_mut().enumerate() {
                *out = column_signs.iter().enumerate().map(|(i, sign)| sign * x.get(i, j)).sum();
            }
        }
        Ok(Finiteness::from_flag(out.iter().all(|sum| sum.is_finite())))
    }

    fn gather(&self, x: View<'_>, rows: &[u32], mut out: Output<'_>, _: Context<'_>) -> Result<Finiteness> {
        Ok(Finiteness::from_flag(
            iter_indices((rows.len(), x.cols())).fold(true, |is_finite, (index, i, j)| {
                out.write(index, x.get(rows[i] as usize, j), false) & is_finite
            }),
        ))
    }

    fn scatter(&self, x: View<'_>, rows: &[u32], mut out: Output<'_>, _: Context<'_>) -> Result<Finiteness> {
        Ok(Finiteness::from_flag(iter_indices(x.shape()).fold(true, |is_finite, (_, i, j)| {
            out.write(rows[i] as usize * x.cols() + j, x.get(i, j), true) & is_finite
        })))
    }
}
