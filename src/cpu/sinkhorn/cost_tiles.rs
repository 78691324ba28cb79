//! Cost tiles: `C[i][j] = row_offset[i] + column_offset[j] + tile_scale · tile[i][j]`. Only the tile is in `T`; the
//! offsets are in f64.
//!
//! Squared distances are expanded about each point cloud's own mean, which leaves the dot product of two centred points
//! in the tile. So neither the clouds' positions nor their separation costs precision. The cosine cost is half the
//! squared distance between unit vectors. The Euclidean and L1 costs use differences about a common centre.

use std::ops::Range;

use super::pad_len;
use super::point_cloud::{CentredPointTerms, PointCloud};
use super::scores::{ScoreEpilogue, ScoreOperands};
use crate::array::{Dtype, View, with_view};
use crate::backend::sinkhorn::{RoundingModel, build_cost_range_error};
use crate::cpu::context::CpuContext;
use crate::cpu::gemm::{AbsoluteDifference, PackedPanels, SquaredDifference};
use crate::cpu::partition::{Partition, split_range};
use crate::cpu::scratch::ScratchBuffer;
use crate::cpu::simd::{Float, Simd, Vector, vectorised};
use crate::error::Result;
use crate::geometry::{Cost, Geometry, MAX_COORDINATE};

/// The maximum number of rows that are scored together. It is a multiple of every `MR` and every lane count.
pub(super) const MAX_BLOCK_ROWS: usize = 48;

/// The memory budget for storing tiles that take `dimension` multiply-adds each. It grows with the time that storing
/// saves.
fn get_storage_budget(dimension: usize) -> usize {
    match dimension {
        0..24 => 0,
        24..128 => 256 << 20,
        _ => 1 << 30,
    }
}

/// Receives a block's rows, their scores and their maximum scores.
type BlockVisitor<'v, T> = &'v mut dyn FnMut(Range<usize>, &mut [T], &[f64]) -> Result<()>;

/// Two point clouds, centred and packed for the GEMM microkernel.
pub(super) struct PackedPoints<'a, I, T> {
    pub cost: Cost,
    pub point_clouds: [PointCloud<'a>; 2],
    pub centres: [Vec<f64>; 2],
    /// The centred points: `x` row-major, `y` in column order.
    pub x: ScratchBuffer<'a, T>,
    pub y: PackedPanels<'a, I, T>,
    /// The weighted root mean square norm of each cloud's centred points.
    pub radii: [f64; 2],
    /// The largest norm of a centred `x`.
    pub max_row_norm: f64,
    /// The squared norm of each centred `y`.
    pub column_squared_norms: Vec<f64>,
}

impl<I: Simd, T: Float> PackedPoints<'_, I, T> {
    pub fn to_score_operands<'w>(&'w self, (bias, scale): (&'w [T], f64)) -> ScoreOperands<'w, T> {
        ScoreOperands {
            cost: self.cost,
            x: &self.x,
            y: self.y.as_slice(),
            dimension: self.y.k_len(),
            bias,
            scale,
        }
    }

    /// The factor on the squared distance, for the costs whose tile is a dot product.
    pub fn get_square_scale(&self) -> Option<f64> {
        get_square_scale(self.cost)
    }
}

fn get_square_scale(cost: Cost) -> Option<f64> {
    match cost {
        Cost::SqEuclidean => Some(1.0),
        Cost::Cosine => Some(0.5),
        Cost::Euclidean | Cost::L1 => None,
    }
}

pub(super) enum CostSource<'a, I, T> {
    Points(Box<PackedPoints<'a, I, T>>),
    Matrix(View<'a>),
}

pub(super) struct CostTiles<'a, I, T> {
    pub simd: I,
    pub cpu: CpuContext<'a>,
    pub row_count: usize,
    /// The caller's index of each column. It is the identity for a matrix.
    pub column_order: Vec<usize>,
    /// The column count, padded to whole panels.
    pub padded_cols: usize,
    /// Both offsets are padded with zeros, the rows' by at least one SIMD vector.
    pub row_offset: Vec<f64>,
    pub column_offset: Vec<f64>,
    pub tile_scale: f64,
    /// The typical magnitude of the intermediate terms of a cost, for the estimate of rounding error.
    pub term_magnitude: f64,
    /// Whether the tiles lie well inside the range of `T`.
    pub is_in_range: bool,
    pub source: CostSource<'a, I, T>,
    stored: Option<ScratchBuffer<'a, T>>,
    work_per_entry: usize,
}

impl<'a, I: Simd, T: Float> CostTiles<'a, I, T> {
    /// `a` and `b` are in the caller's order, and only determine the centres.
    pub fn new(
        simd: I,
        geometry: Geometry<'a>,
        [a, b]: [&[f64]; 2],
        column_order: Vec<usize>,
        cpu: CpuContext<'a>,
    ) -> Result<Self> {
        let (row_count, padded_cols) = (a.len(), pad_len::<I>(b.len()));
        let mut tiles = Self {
            simd,
            cpu,
            row_count,
            column_order,
            padded_cols,
            row_offset: vec![0.0; pad_len::<I>(row_count + I::F64::LANES)],
            column_offset: vec![0.0; padded_cols],
            tile_scale: 1.0,
            term_magnitude: 0.0,
            is_in_range: true,
            source: CostSource::Matrix(match geometry {
                Geometry::Points { x: view, .. } | Geometry::Matrix(view) => view,
            }),
            stored: None,
            work_per_entry: geometry.estimate_work_per_entry(),
        };
        if let Geometry::Points { x, y, cost } = geometry {
            tiles.source = CostSource::Points(Box::new(tiles.pack_points([x, y], cost, [a, b])?));
        }
        Ok(tiles)
    }

    /// Centres and packs the point clouds, and sets the offsets and scales.
    fn pack_points(
        &mut self,
        [x, y]: [View<'a>; 2],
        cost: Cost,
        [a, b]: [&[f64]; 2],
    ) -> Result<PackedPoints<'a, I, T>> {
        let (simd, cpu, d) = (self.simd, self.cpu, x.cols());
        let mut point_clouds = [PointCloud::new(x)?, PointCloud::new(y)?];
        if cost == Cost::Cosine {
            point_clouds.iter_mut().try_for_each(|point_cloud| point_cloud.normalise_points(simd, cpu))?;
        }
        let mut centres =
            [point_clouds[0].compute_mean(simd, a, cpu)?, point_clouds[1].compute_mean(simd, b, cpu)?];
        if get_square_scale(cost).is_none() {
            // The choice does not depend on the orientation, so the transposed plan has the same tiles.
            let side = usize::from((b.len(), &centres[1]) <= (a.len(), &centres[0]));
            centres[1 - side] = centres[side].clone();
        }
        let centre_difference: Vec<f64> = centres[0].iter().zip(&centres[1]).map(|(x, y)| x - y).collect();
        let squared_centre_distance: f64 = centre_difference.iter().map(|x| x * x).sum();

        let mut centred = cpu.scratch.acquire::<T>(self.row_count, d)?;
        let partition = Partition::from_work(self.row_count, self.row_count * (d + 8) * 16);
        let row_terms = cpu.map_chunks(partition.zip_chunks(&mut centred, d), |(rows, out)| {
            Ok(point_clouds[0].centre_points(simd, rows, [&centres[0], &centre_difference], out))
        })?;
        let column_order = &self.column_order;
        let (panels, column_terms) =
            PackedPanels::pack(b.len(), self.padded_cols, d, cpu, |columns, out| {
                point_clouds[1].centre_points(
                    simd,
                    column_order[columns].iter().copied(),
                    [&centres[1], &centre_difference],
                    out,
                )
            })?;

        let (x_radius, x_max_squared_norm) = compute_radius_and_max(&row_terms, a.iter().copied());
        let (y_radius, y_max_squared_norm) =
            compute_radius_and_max(&column_terms, column_order.iter().map(|&j| b[j]));
        let max_squared_norm = x_max_squared_norm.max(y_max_squared_norm);
        if max_squared_norm.max(squared_centre_distance) > 4.0 * d as f64 * MAX_COORDINATE.powi(2) {
            return Err(build_cost_range_error());
        }
        let has_tiny_radius = [x_radius, y_radius].iter().any(|&radius| radius > 0.0 && radius < 1e-10);
        self.is_in_range = T::DTYPE == Dtype::F64 || (max_squared_norm < 1e24 && !has_tiny_radius);
        self.term_magnitude = x_radius + y_radius;
        if let Some(scale) = get_square_scale(cost) {
            self.tile_scale = -2.0 * scale;
            self.term_magnitude = 2.0 * scale * x_radius * y_radius / (d as f64).sqrt();
            for (offset, point) in self.row_offset.iter_mut().zip(row_terms.iter().flatten()) {
                *offset = scale * (point.squared_norm + 2.0 * point.projection + squared_centre_distance);
            }
            for (offset, point) in self.column_offset.iter_mut().zip(column_terms.iter().flatten()) {
                *offset = scale * (point.squared_norm - 2.0 * point.projection);
            }
        }
        let column_squared_norms = column_terms.iter().flatten().map(|point| point.squared_norm).collect();
        let radii = [x_radius, y_radius];
        Ok(PackedPoints {
            cost,
            point_clouds,
            centres,
            x: centred,
            y: panels,
            radii,
            max_row_norm: x_max_squared_norm.sqrt(),
            column_squared_norms,
        })
    }

    /// Stores the tiles if they are slow to compute and fit the budget. This benefits callers that make many passes.
    pub fn store_tiles(&mut self) -> Result<()> {
        let dimension = match &self.source {
            CostSource::Points(points) => points.y.k_len(),
            // Gathering a row of a column-major matrix takes about as long as dot products of this dimension.
            CostSource::Matrix(c) if !c.has_contiguous_rows() => 64,
            CostSource::Matrix(_) => 0,
        };
        if !self.cpu.is_storage_enabled
            || self.row_count.saturating_mul(self.padded_cols)
                > get_storage_budget(dimension) / size_of::<T>()
        {
            return Ok(());
        }
        // Storage is only an optimisation, so a failed allocation is not an error.
        let Ok(mut stored) = self.cpu.scratch.acquire::<T>(self.row_count, self.padded_cols) else {
            return Ok(());
        };
        let zeros = vec![T::zeroed(); self.padded_cols];
        self.cpu.map_chunks(
            self.partition_rows().zip_chunks(&mut stored, self.padded_cols),
            |(rows, stored)| {
                for (block, out) in split_range(rows, MAX_BLOCK_ROWS)
                    .zip(stored.chunks_mut(MAX_BLOCK_ROWS * self.padded_cols))
                {
                    self.poll_observer(&block)?;
                    self.compute_scores(block, &zeros, T::from_f64(1.0), out, &mut [0.0; MAX_BLOCK_ROWS]);
                }
                Ok(())
            },
        )?;
        self.stored = Some(stored);
        self.work_per_entry = 16;
        Ok(())
    }

    /// Removes the stored tiles, which must be complete: `row_count` rows of `padded_cols`, in column order.
    pub fn take_stored(&mut self) -> Option<ScratchBuffer<'a, T>> {
        self.stored.take()
    }

    pub fn is_stored(&self) -> bool {
        self.stored.is_some()
    }

    /// The stored tiles from `first_row` on.
    pub fn get_stored_rows(&self, first_row: usize) -> Option<&[T]> {
        self.stored.as_ref().map(|stored| &stored[first_row * self.padded_cols..])
    }

    pub fn get_rounding_model(&self) -> RoundingModel {
        let is_centred =
            matches!(&self.source, CostSource::Points(points) if points.get_square_scale().is_some());
        RoundingModel { dtype: T::DTYPE, is_centred, dimension: self.get_dimension() }
    }

    /// The points' dimension; zero for a matrix.
    pub fn get_dimension(&self) -> usize {
        match &self.source {
            CostSource::Points(points) => points.y.k_len(),
            CostSource::Matrix(_) => 0,
        }
    }

    /// The chunks for a pass over every entry.
    pub fn partition_rows(&self) -> Partition {
        Partition::from_work(
            self.row_count,
            (self.row_count * self.work_per_entry).saturating_mul(self.padded_cols + 64),
        )
    }

    /// The rows to score at a time: 16 KiB of scores, for the L1 cache, or more if that amortises reading the columns.
    pub fn choose_block_rows(&self) -> usize {
        let cached_rows = (16 << 10) / (self.padded_cols * size_of::<T>());
        let amortising_rows = match &self.source {
            _ if self.is_stored() => return cached_rows.clamp(4, MAX_BLOCK_ROWS) / 4 * 4,
            CostSource::Matrix(c) if c.has_contiguous_rows() => {
                return cached_rows.clamp(4, MAX_BLOCK_ROWS) / 4 * 4;
            }
            CostSource::Matrix(_) => 24,
            CostSource::Points(points) => points.y.k_len() / 2,
        };
        let max_rows = (16 << 20) / (self.padded_cols * size_of::<T>());
        cached_rows.max(amortising_rows.min(max_rows)).clamp(I::MR, MAX_BLOCK_ROWS) / I::MR * I::MR
    }

    /// Checks for cancellation about once in 2^28 multiply-adds.
    pub fn poll_observer(&self, block: &Range<usize>) -> Result<()> {
        let count_intervals =
            |row: usize| (row as u128 * (self.padded_cols * self.work_per_entry) as u128) >> 28;
        if count_intervals(block.start) == count_intervals(block.end) {
            Ok(())
        } else {
            self.cpu.poll_observer()
        }
    }

    /// Scores `rows` one block at a time, and calls `visit(block, scores, row_maxes)`. `scoring` is `(bias, scale)`.
    pub fn scan_scores(
        &self,
        rows: Range<usize>,
        scoring: (&[T], f64),
        visit: BlockVisitor<'_, T>,
    ) -> Result<()> {
        self.scan_scores_into(rows, scoring, None, visit)
    }

    /// Like [`Self::scan_scores`], but if `out` is given, each block is written to its own rows of it.
    pub fn scan_scores_into(
        &self,
        rows: Range<usize>,
        (bias, scale): (&[T], f64),
        out: Option<&mut [T]>,
        visit: BlockVisitor<'_, T>,
    ) -> Result<()> {
        let (block_rows, first_row, mut scratch) = (self.choose_block_rows(), rows.start, None);
        let (scores, stride) = match out {
            Some(out) => (out, self.padded_cols),
            None => (
                &mut **scratch
                    .insert(self.cpu.scratch.acquire::<T>(block_rows.min(rows.len()), self.padded_cols)?),
                0,
            ),
        };
        let mut row_maxes = [0.0; MAX_BLOCK_ROWS];
        for block in split_range(rows, block_rows) {
            self.poll_observer(&block)?;
            let scores = &mut scores[(block.start - first_row) * stride..][..block.len() * self.padded_cols];
            let row_maxes = &mut row_maxes[..block.len()];
            self.compute_scores(block.clone(), bias, T::from_f64(scale), scores, row_maxes);
            visit(block, scores, row_maxes)?;
        }
        Ok(())
    }

    /// `out[r][j] = bias[j] + scale · tile[i][j]` for the `r`-th row `i` of `block`, with each row's maximum in
    /// `row_maxes`.
    fn compute_scores(
        &self,
        block: Range<usize>,
        bias: &[T],
        scale: T,
        out: &mut [T],
        row_maxes: &mut [f64],
    ) {
        let (simd, padded_cols) = (self.simd, self.padded_cols);
        let epilogue = ScoreEpilogue { simd, bias: &bias[..padded_cols], scale };
        match (&self.stored, &self.source) {
            (Some(stored), _) => vectorised!(simd, {
                let rows =
                    stored[block.start * padded_cols..block.end * padded_cols].chunks_exact(padded_cols);
                for ((tile, out), row_max) in rows.zip(out.chunks_exact_mut(padded_cols)).zip(row_maxes) {
                    *row_max = epilogue.score_row(tile, out);
                }
            }),
            (None, CostSource::Matrix(c)) => {
                with_view!(*c, c => epilogue.score_matrix(c, block, out, row_maxes))
            }
            (None, CostSource::Points(points)) => points
                .to_score_operands((epilogue.bias, scale.to_f64()))
                .compute_scores(simd, block, out, row_maxes),
        }
    }

    /// `C[i][j]` less both offsets, in f64 from the inputs.
    #[inline(always)]
    pub fn compute_exact_cost(&self, i: usize, j: usize) -> f64 {
        let points = match &self.source {
            CostSource::Matrix(c) => return c.get(i, j),
            CostSource::Points(points) => points,
        };
        let ([x, y], column) = (&points.point_clouds, self.column_order[j]);
        if points.cost == Cost::L1 {
            return x.compute_pairwise::<I, AbsoluteDifference>(self.simd, i, y, column);
        }
        let squared_distance = x.compute_pairwise::<I, SquaredDifference>(self.simd, i, y, column);
        match points.get_square_scale() {
            Some(scale) => scale * squared_distance - self.row_offset[i] - self.column_offset[j],
            None => squared_distance.sqrt(),
        }
    }

    /// Column `j` of the cost, less both offsets, to at least the precision of `T`.
    pub fn read_column(&self, j: usize, out: &mut [f64]) {
        let out = out[..self.row_count].iter_mut();
        match &self.stored {
            Some(stored) => out
                .zip(stored.chunks_exact(self.padded_cols))
                .for_each(|(out, row)| *out = self.tile_scale * row[j].to_f64()),
            None => vectorised!(self.simd, {
                for (i, out) in out.enumerate() {
                    *out = self.compute_exact_cost(i, j);
                }
            }),
        }
    }
}

/// The weighted root mean square norm of centred points, and their largest squared norm.
fn compute_radius_and_max(
    terms: &[Vec<CentredPointTerms>],
    mut weights: impl Iterator<Item = f64>,
) -> (f64, f64) {
    let (mut sum, mut total, mut max_squared_norm) = (0.0, 0.0, 0.0);
    for terms in terms {
        for (point, weight) in terms.iter().zip(&mut weights) {
            (sum, total) = (sum + weight * point.squared_norm, total + weight);
            max_squared_norm =
                if point.squared_norm > max_squared_norm { point.squared_norm } else { max_squared_norm };
        }
    }
    ((sum / total).sqrt(), max_squared_norm)
}
