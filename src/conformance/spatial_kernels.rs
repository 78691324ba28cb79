//! A device's spatial order and its merged cells, against sums on the host.

use std::collections::HashSet;

use super::*;
use crate::backend::sinkhorn::{
    CellMerge, CloudSummary, DUPLICATE_DEPTH, DeviceSolver, RowGather, SortedClouds,
};
use crate::geometry::PointClouds;

/// The rows of `source` at `indices`, or all of them.
fn download_rows(solver: &dyn DeviceSolver, source: View<'_>, indices: Option<View<'_>>) -> Vec<f64> {
    let len = indices.unwrap_or(source).rows() * source.cols();
    capture_output(&vec![f64::NAN; len], Dtype::F64, |out| {
        solver.gather_rows(vec![RowGather { source, indices, out }], CONTEXT).unwrap();
    })
}

fn download_indices(solver: &dyn DeviceSolver, indices: View<'_>) -> Vec<usize> {
    download_rows(solver, indices, None).into_iter().map(|index| index as usize).collect()
}

/// Sorts `points` as both clouds, the first with `weights`.
fn sort_points(
    solver: &dyn DeviceSolver,
    points: View<'_>,
    weights: Option<View<'_>>,
    cost: Cost,
) -> (SortedClouds, CloudSummary) {
    let clouds = PointClouds { x: points, y: points, cost };
    let sorted = solver.sort_clouds(clouds, [weights.map(Into::into), None], CONTEXT).unwrap();
    let summary = bytemuck::cast_slice(&download_rows(solver, sorted.summaries, None))[0];
    (sorted, summary)
}

#[test]
fn consecutive_grid_points_are_adjacent() {
    for backend in list_backends() {
        let Some(solver) = backend.get_device_solver() else { continue };
        for (dimension, side) in [(1, 512usize), (2, 32), (3, 8), (4, 4)] {
            let len = side.pow(dimension as u32);
            let mut entries =
                (0..len).flat_map(|i| (0..dimension).map(move |k| i * 37 % len / side.pow(k as u32) % side));
            let grid = TestMatrix::from_fn([len, dimension], Layout::Padded, || {
                entries.next().unwrap() as f64 - 3.0
            });
            let (sorted, summary) = sort_points(solver, grid.view(Dtype::F32), None, Cost::SqEuclidean);
            let points = download_rows(solver, sorted.clouds[0].points, None);
            for pair in points.windows(2 * dimension).step_by(dimension) {
                let distance: f64 = (0..dimension).map(|k| (pair[k] - pair[dimension + k]).abs()).sum();
                assert_eq!(distance, 1.0, "{pair:?}");
            }
            let expected_counts: Vec<_> =
                (0..=DUPLICATE_DEPTH).map(|depth| (depth as f64).exp2().min(len as f64)).collect();
            assert_eq!(
                (summary.root_size, &summary.cell_counts[..]),
                (side as f64 - 1.0, &expected_counts[..])
            );
        }
    }
}

#[test]
fn outliers_and_invalid_points_leave_the_bulk_in_order() {
    const LEN: usize = 1500;
    let mut points =
        to_vec(TestMatrix::new(&mut StdRng::seed_from_u64(1), [LEN, 3], Layout::RowMajor).view(Dtype::F64));
    (points[30], points[61], points[92], points[120], points[151]) =
        (1e30, -1e12, 1e7, f64::NAN, f64::INFINITY);
    for backend in list_backends() {
        let Some(solver) = backend.get_device_solver() else { continue };
        let (sorted, _) =
            sort_points(solver, MatrixView::new(&points, LEN, 3).unwrap().into(), None, Cost::L1);
        let points = download_rows(solver, sorted.clouds[0].points, None);
        assert_eq!(points.iter().filter(|x| !x.is_finite()).count(), 2);
        // In a random order, 3% of the steps are this short.
        let is_short = |pair: &&[f64]| (0..3).all(|k| (pair[k] - pair[3 + k]).abs() < 0.17);
        let short_count = points.windows(6).step_by(3).filter(is_short).count();
        assert!(short_count > LEN * 8 / 10, "{short_count} of {LEN} steps are short");
    }
}

proptest! {
    #![proptest_config(build_proptest_config())]

    #[test]
    fn merged_cells_match_sums_on_the_host(
        (seed, len, dimension) in (any::<u64>(), prop_oneof![1..70usize, 70..1300usize], 1..=MAX_TRUNCATION_DIMENSION),
        (dtype, layout, cost) in (generate_dtypes(), generate_layouts(), select(Cost::ALL.to_vec())),
        (value_count, depth) in (select(vec![1u32, 2, 5, 1000]), prop_oneof![0..12usize, Just(DUPLICATE_DEPTH)]),
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let points = TestMatrix::from_fn([len, dimension], layout, || f64::from(rng.random_range(1..=value_count)));
        let weights = TestMatrix::from_fn([len, 1], layout, || f64::from(rng.random_range(0..4u32)));
        let (points, weights) = (points.view(dtype), weights.view(dtype));
        for backend in list_backends() {
            let Some(solver) = backend.get_device_solver() else { continue };
            let (sorted, summary) = sort_points(solver, points, Some(weights), cost);
            let [cloud, other] = &sorted.clouds;
            let order = download_indices(solver, cloud.source_indices);
            prop_assert_eq!(&order, &download_indices(solver, other.source_indices));
            let ranks = download_indices(solver, cloud.target_indices);
            prop_assert!((0..len).all(|i| order[ranks[i]] == i));
            prop_assert_eq!(download_rows(solver, cloud.points, Some(cloud.target_indices)), to_vec(points));
            prop_assert_eq!(summary.total_weight, to_vec(weights).iter().sum::<f64>());
            // Under the cosine cost, distinct points may have one key, and separate each other's duplicates.
            let distinct: HashSet<Vec<_>> = to_vec(points).chunks(dimension).map(|point| point.iter().map(|x| x.to_bits()).collect()).collect();
            prop_assert!(cost == Cost::Cosine || summary.cell_counts[DUPLICATE_DEPTH] == distinct.len() as f64);

            let cell_count = summary.cell_counts[depth] as usize;
            let merged = solver.merge_cells(&sorted, CellMerge { side: 0, depth, cell_count, weight_scale: 0.5 }, CONTEXT).unwrap();
            let cells = download_indices(solver, merged.target_indices);
            prop_assert!(order.is_sorted_by_key(|&i| cells[i]));
            let representatives = download_indices(solver, merged.source_indices);
            prop_assert!((0..cell_count).all(|cell| cells[representatives[cell]] == cell));
            let Some(crate::array::Operand::Real(merged_weights)) = merged.weights else { panic!("merged weights are f64") };
            let [centres, merged_weights, support_counts] =
                [merged.points, merged_weights, merged.support_counts.unwrap()].map(|view| download_rows(solver, view, None));
            let is_normalised = cost == Cost::Cosine && depth < DUPLICATE_DEPTH;
            let compute_norm = |i| if is_normalised { (0..dimension).map(|k| points.get(i, k)).fold(0.0, f64::hypot) } else { 1.0 };
            for (cell, members) in order.chunk_by(|&i, &j| cells[i] == cells[j]).enumerate() {
                let total: f64 = members.iter().map(|&i| weights.get(i, 0)).sum();
                let support_count = members.iter().filter(|&&i| weights.get(i, 0) > 0.0).count();
                prop_assert_eq!((merged_weights[cell], support_counts[cell]), (total / 2.0, support_count as f64));
                let compute_mean = |k| match total {
                    0.0 => points.get(members[0], k),
                    _ => members.iter().map(|&i| weights.get(i, 0) * points.get(i, k) / compute_norm(i)).sum::<f64>() / total,
                };
                let expected: Vec<_> = (0..dimension).map(compute_mean).collect();
                let tolerance = if depth == DUPLICATE_DEPTH { 0.0 } else { dtype.epsilon().max(1e-12) };
                assert_entries_close("centre", &centres[cell * dimension..][..dimension], &expected, |k| tolerance * expected[k]);
            }
        }
    }
}
