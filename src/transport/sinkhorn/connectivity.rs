//! The cost of moving a residual across the gaps between groups of columns.
//!
//! Inside a connected mass, a small residual moves in many short steps, at a cost of second order. Between separated
//! groups it costs the whole gap. The groups are the connected components of a grid, whose cells double in size
//! until one component is left; this approximates single-linkage clustering in time linear in the columns.

use super::cost_scale::{evaluate_costs, sample_indices};
use super::normalised::NormalisedProblem;
use crate::array::Matrix;
use crate::error::Result;
use crate::geometry::{Cost, PointClouds};
use crate::runtime::Runtime;

/// The maximum dimension of the grid. Each coordinate takes 32 bits of a cell's key.
const MAX_DIMENSION: usize = 4;
/// The number of rows of a cost matrix from which its columns' coordinates are computed.
const LANDMARK_COUNT: usize = 8;
/// A gap that last separates components at the cell size `s` is from `s` to `4 s` wide. It is charged as this multiple
/// of `s`.
const GAP_WIDTH: f64 = 3.0;
/// A cell with less than this fraction of the typical cell's mass, and less than the residual, cannot carry the
/// residual from one neighbour to another.
const MIN_CONDUCTING_FRACTION: f64 = 0.02;

/// The columns as points, where the cost of a distance `s` is about `s^exponent`.
struct ColumnEmbedding {
    points: Matrix<f64>,
    exponent: i32,
}

/// The estimate, from gaps that cost about `min_gap_cost` or more. It is infinite if the columns have no
/// low-dimensional embedding.
pub(super) fn estimate_bottleneck_cost(
    problem: &NormalisedProblem<'_>,
    [targets, residual]: [&[f64]; 2],
    min_gap_cost: f64,
    runtime: &Runtime<'_>,
) -> Result<f64> {
    let embedding = match problem.geometry.as_point_clouds() {
        Some(PointClouds { y, .. }) if y.cols() > MAX_DIMENSION => return Ok(f64::INFINITY),
        Some(PointClouds { y, cost, .. }) => runtime.copy_to_host(y).map(|y| Some(embed_points(y, cost))),
        None => embed_matrix(problem, targets, runtime),
    };
    let estimate = embedding.map(|embedding| {
        embedding.map_or(f64::INFINITY, |embedding| embedding.sum_gap_costs(targets, residual, min_gap_cost))
    });
    problem.reduce_max(estimate)
}

fn embed_points(mut points: Matrix<f64>, cost: Cost) -> ColumnEmbedding {
    for point in points.rows_mut().filter(|_| cost == Cost::Cosine) {
        let norm = point.iter().copied().fold(f64::MIN_POSITIVE, f64::hypot) * std::f64::consts::SQRT_2;
        point.iter_mut().for_each(|x| *x /= norm);
    }
    ColumnEmbedding { points, exponent: if matches!(cost, Cost::SqEuclidean | Cost::Cosine) { 2 } else { 1 } }
}

/// Coordinates from the differences between a few rows, which under the squared Euclidean cost are linear in the
/// columns' points. `None` if those rows have forbidden or huge entries.
fn embed_matrix(
    problem: &NormalisedProblem<'_>,
    targets: &[f64],
    runtime: &Runtime<'_>,
) -> Result<Option<ColumnEmbedding>> {
    let column_count = targets.len();
    let rows = sample_indices(&problem.a.weights, LANDMARK_COUNT, 0.618_033_988_749_895);
    let pairs: Vec<[u32; 2]> = rows.flat_map(|i| (0..column_count as u32).map(move |j| [i, j])).collect();
    let costs = evaluate_costs(problem.geometry, &pairs, runtime)?;
    if !costs.iter().all(|cost| cost.abs() < 1e70) {
        return Ok(None);
    }
    let dot = |left: &[f64], right: &[f64]| -> f64 {
        left.iter().zip(right).zip(targets).map(|((left, right), target)| left * right * target).sum()
    };
    let (first_row, other_rows) = costs.split_at(column_count);
    let subtract_first = |row: &[f64]| row.iter().zip(first_row).map(|(cost, first)| cost - first).collect();
    let mut axes: Vec<Vec<f64>> = other_rows.chunks_exact(column_count).map(subtract_first).collect();

    // Gram-Schmidt with pivoting, after the constant vector.
    let (mut pivot, mut pivot_squared_norm) = (vec![1.0; column_count], 1.0);
    let mut points = Matrix::<f64>::zeroed(column_count, MAX_DIMENSION, "the columns' coordinates")?;
    for k in 0..MAX_DIMENSION - 1 {
        for axis in &mut axes {
            let projection = dot(axis, &pivot) / pivot_squared_norm;
            axis.iter_mut().zip(&pivot).for_each(|(x, pivot)| *x -= projection * pivot);
        }
        let squared_norms = axes.iter().map(|axis| dot(axis, axis)).enumerate();
        let Some((index, squared_norm)) = squared_norms.max_by(|left, right| left.1.total_cmp(&right.1))
        else {
            break;
        };
        if squared_norm <= 0.0 {
            break;
        }
        (pivot, pivot_squared_norm) = (axes.swap_remove(index), squared_norm);
        // An axis is 2 (x - x') · y. Where the points' deviation is s, |x - x'| ≈ 2.5 s, so the axis's is 5 s².
        let scale = (5.0 * squared_norm.sqrt()).sqrt().recip();
        points.rows_mut().zip(&pivot).for_each(|(point, x)| point[k] = scale * x);
    }
    // Differences miss a far cluster that has no landmark, so the last coordinate is the distance from the landmarks.
    let compute_mean_cost =
        |j: usize| costs[j..].iter().step_by(column_count).sum::<f64>() / LANDMARK_COUNT as f64;
    let mean_costs: Vec<f64> = (0..column_count).map(compute_mean_cost).collect();
    let min_cost = costs.iter().copied().fold(f64::INFINITY, f64::min);
    for (point, mean_cost) in points.rows_mut().zip(mean_costs) {
        point[MAX_DIMENSION - 1] = (mean_cost - min_cost).max(0.0).sqrt();
    }
    Ok(Some(ColumnEmbedding { points, exponent: 2 }))
}

/// An occupied cell of the grid.
#[derive(Clone, Copy)]
struct Cell {
    /// 32 bits for each coordinate. Coordinates are below `2^31`, so adding an offset never carries.
    key: u128,
    mass: f64,
    residual: f64,
}

impl ColumnEmbedding {
    fn sum_gap_costs(&self, targets: &[f64], residual: &[f64], min_gap_cost: f64) -> f64 {
        let dimension = self.points.cols();
        let columns =
            || self.points.each_row().zip(targets).zip(residual).filter(|((_, target), _)| **target > 0.0);
        let (mut lower, mut upper) = ([f64::INFINITY; MAX_DIMENSION], [f64::NEG_INFINITY; MAX_DIMENSION]);
        for ((point, _), _) in columns() {
            for (k, &x) in point.iter().enumerate() {
                (lower[k], upper[k]) = (lower[k].min(x), upper[k].max(x));
            }
        }
        let extent = (0..dimension).map(|k| upper[k] - lower[k]).fold(0.0, f64::max);
        let mut cell_size =
            min_gap_cost.powf(1.0 / f64::from(self.exponent)).max(extent / f64::from(1 << 30));
        let inverse_size = cell_size.recip();
        let build_cell = |((point, &mass), &residual): ((&[f64], &f64), &f64)| {
            let indices = point.iter().zip(lower).map(|(x, lower)| ((x - lower) * inverse_size) as u32);
            Cell { key: indices.fold(0, |key, index| key << 32 | u128::from(index)), mass, residual }
        };
        let mut cells: Vec<Cell> = columns().map(build_cell).collect();
        let total_residual: f64 = residual.iter().map(|r| r.abs()).sum();

        let mut total_cost = 0.0;
        while cell_size < extent {
            merge_equal_cells(&mut cells);
            let typical_mass: f64 = cells.iter().map(|cell| cell.mass * cell.mass).sum();
            let min_mass = total_residual.min(MIN_CONDUCTING_FRACTION * typical_mass);
            let Some(crossing_mass) = sum_crossing_mass(&cells, dimension, min_mass) else { break };
            total_cost += crossing_mass * (GAP_WIDTH * cell_size).powi(self.exponent);
            // The mask clears the bit that each coordinate shifts into the next.
            cells
                .iter_mut()
                .for_each(|cell| cell.key = cell.key >> 1 & 0x7fffffff_7fffffff_7fffffff_7fffffff);
            cell_size *= 2.0;
        }
        total_cost
    }
}

/// Sorts the cells by key, and adds up those with the same key.
fn merge_equal_cells(cells: &mut Vec<Cell>) {
    cells.sort_unstable_by_key(|cell| cell.key);
    cells.dedup_by(|cell, kept| {
        if cell.key == kept.key {
            (kept.mass, kept.residual) = (kept.mass + cell.mass, kept.residual + cell.residual);
        }
        cell.key == kept.key
    });
}

/// The mass that must move between the connected components of sorted cells, or `None` if there is one component.
fn sum_crossing_mass(cells: &[Cell], dimension: usize, min_mass: f64) -> Option<f64> {
    let mut parents: Vec<usize> = (0..cells.len()).collect();
    let find_root = |parents: &mut [usize], mut index: usize| {
        while parents[index] != index {
            parents[index] = parents[parents[index]];
            index = parents[index];
        }
        index
    };
    // The base-3 digits of `direction`, less 1, are a neighbour's offsets. The upper half covers each pair once.
    let direction_count = 3usize.pow(dimension as u32);
    for direction in direction_count / 2 + 1..direction_count {
        let offset: i128 =
            (0..dimension).map(|k| ((direction / 3usize.pow(k as u32) % 3) as i128 - 1) << (32 * k)).sum();
        let mut neighbour = 0;
        for (index, cell) in cells.iter().enumerate() {
            let key = cell.key + offset as u128;
            while cells.get(neighbour).is_some_and(|other| other.key < key) {
                neighbour += 1;
            }
            let Some(other) = cells.get(neighbour).filter(|other| other.key == key) else { continue };
            // A cell below `min_mass` joins the first neighbour of at least `min_mass`, and is never a parent.
            match (cell.mass >= min_mass, other.mass >= min_mass) {
                (true, true) => {
                    let root = find_root(&mut parents, index);
                    parents[root] = find_root(&mut parents, neighbour);
                }
                (false, true) if parents[index] == index => parents[index] = neighbour,
                (true, false) if parents[neighbour] == neighbour => parents[neighbour] = index,
                _ => {}
            }
        }
    }
    let mut net_residuals = vec![0.0; cells.len()];
    let mut component_count = 0;
    for (index, cell) in cells.iter().enumerate() {
        let root = find_root(&mut parents, index);
        net_residuals[root] += cell.residual;
        component_count += usize::from(root == index);
    }
    (component_count > 1).then(|| net_residuals.iter().map(|net| net.abs()).sum::<f64>() / 2.0)
}

#[cfg(test)]
mod tests {
    use super::{ColumnEmbedding, Matrix};

    /// 100 points on a diagonal, the second half moved by `gap`, with a residual of 1e-4 from one half to the other.
    fn estimate_for_gap(gap: f64) -> f64 {
        let position = |i: i32| f64::from(i) / 100.0 + if i < 50 { 0.0 } else { gap };
        let points =
            Matrix::from_vec((0..100).flat_map(|i| [position(i), -position(i)]).collect(), 100, 2).unwrap();
        let residual: Vec<f64> = (0..100).map(|i| if i < 50 { 2e-6 } else { -2e-6 }).collect();
        ColumnEmbedding { points, exponent: 2 }.sum_gap_costs(&[0.01; 100], &residual, 0.01)
    }

    #[test]
    fn only_gaps_have_first_order_cost() {
        assert_eq!(estimate_for_gap(0.0), 0.0);
        for gap in [1.0, 7.0, 100.0, 1e4] {
            let ratio = estimate_for_gap(gap) / (1e-4 * 2.0 * gap * gap);
            assert!((0.3..8.0).contains(&ratio), "{ratio} at a gap of {gap}");
        }
    }
}
