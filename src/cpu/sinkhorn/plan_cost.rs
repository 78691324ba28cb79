//! The transfer of a solve's stored cost tiles to the reductions of its plan, through the [`CostCache`].
//!
//! A tile is a function of two centred points, and is symmetric in them. So a reduction packs its points as usual, and
//! reads the tiles of any entry that has the same points, on either side.
//!
//! [`CostCache`]: crate::cpu::cost_cache::CostCache

use std::borrow::Cow;

use super::cost_tiles::{CostSource, CostTiles, PackedPoints};
use super::pad_len;
use crate::array::MatrixView;
use crate::cpu::context::CpuContext;
use crate::cpu::cost_cache::{CachedCost, MAX_CACHE_BYTES};
use crate::cpu::gemm::{PackedPanels, copy_block};
use crate::cpu::partition::Partition;
use crate::cpu::simd::{Float, MAX_LANES, Simd};
use crate::error::Result;
use crate::geometry::Geometry;

/// Below this dimension, computing a tile is about as fast as finding, reordering and reading a cached one.
pub(super) const MIN_CACHED_DIMENSION: usize = 48;

/// Recycles the memory of earlier solves for a new one. The symmetric solves of a divergence keep its other terms.
pub(super) fn trim_cache(geometry: Geometry<'_>, cpu: CpuContext<'_>) {
    if geometry.as_point_clouds().is_some_and(|clouds| clouds.x.cols() >= MIN_CACHED_DIMENSION)
        && !geometry.is_symmetric()
    {
        cpu.cost_cache.trim(cpu.scratch);
    }
}

/// Moves the stored tiles and the packed points of a finished solve to the cache. `tiles` is unusable afterwards.
pub(super) fn cache_tiles<I: Simd, T: Float>(tiles: &mut CostTiles<'_, I, T>) {
    if tiles.get_dimension() >= MIN_CACHED_DIMENSION
        && let Some(mut stored) = tiles.take_stored()
        && let CostSource::Points(points) = &mut tiles.source
    {
        let entry = CachedCost {
            cost: points.cost,
            dtype: T::DTYPE,
            shape: [tiles.row_count, tiles.column_order.len(), points.y.k_len()],
            points: [points.x.detach(), points.y.detach()],
            has_permuted_tiles: !tiles.column_order.is_sorted(),
            column_order: std::mem::take(&mut tiles.column_order),
            tiles: stored.detach(),
        };
        tiles.cpu.cost_cache.insert(entry, tiles.cpu.scratch);
    }
}

/// `weights` scaled to sum to 1, with the rounding of a solve, so that they give the same centre.
pub(super) fn normalise_weights(weights: &[f64]) -> Cow<'_, [f64]> {
    if weights.iter().all(|&weight| weight == 1.0 / weights.len() as f64) {
        return weights.into();
    }
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

/// An entry in use by one plan. It returns to the cache when dropped.
pub(super) struct CachedTiles<'a> {
    entry: Option<CachedCost>,
    /// Whether the plan's rows are the entry's columns.
    is_transposed: bool,
    cpu: CpuContext<'a>,
}

impl<'a> CachedTiles<'a> {
    /// The entry with the points of `tiles`, whose columns must be in the caller's order.
    pub fn find<I: Simd, T: Float>(tiles: &CostTiles<'a, I, T>) -> Result<Option<Self>> {
        let (cpu, n, m, d) = (tiles.cpu, tiles.row_count, tiles.column_order.len(), tiles.get_dimension());
        let CostSource::Points(points) = &tiles.source else { return Ok(None) };
        if d < MIN_CACHED_DIMENSION || n.saturating_mul(m) > MAX_CACHE_BYTES / size_of::<T>() {
            return Ok(None);
        }
        let is_candidate = |entry: &CachedCost, is_transposed: bool| {
            (entry.cost, entry.dtype) == (points.cost, T::DTYPE)
                && entry.shape == if is_transposed { [m, n, d] } else { [n, m, d] }
                && has_equal_first_points(entry, points, is_transposed)
        };
        let found =
            cpu.cost_cache.take(|entry| [false, true].into_iter().find(|&side| is_candidate(entry, side)));
        let Some((mut entry, is_transposed)) = found else { return Ok(None) };
        let is_hit = has_equal_points(tiles.simd, &entry, points, is_transposed, cpu)?;
        if is_hit && entry.has_permuted_tiles {
            restore_column_order::<I, T>(&mut entry, cpu)?;
        }
        // After a miss, dropping this returns the entry to the cache.
        let cached_tiles = Self { entry: Some(entry), is_transposed, cpu };
        Ok(is_hit.then_some(cached_tiles))
    }

    /// The tiles, with the plan's rows as rows. If those are contiguous, they are padded to whole panels.
    pub fn as_view<I: Simd, T: Float>(&self) -> MatrixView<'_, T> {
        let CachedCost { shape: [n, m, _], tiles, .. } =
            self.entry.as_ref().expect("only `drop` takes the entry");
        let padded =
            MatrixView::new(tiles.as_slice(), *n, pad_len::<I>(*m)).expect("tiles has n padded rows");
        if self.is_transposed { padded.slice_block(0..*n, 0..*m).transposed() } else { padded }
    }

    pub fn is_transposed(&self) -> bool {
        self.is_transposed
    }
}

impl Drop for CachedTiles<'_> {
    fn drop(&mut self) {
        if let Some(entry) = self.entry.take() {
            self.cpu.cost_cache.insert(entry, self.cpu.scratch);
        }
    }
}

/// A fast necessary condition for [`has_equal_points`].
fn has_equal_first_points<I: Simd, T: Float>(
    entry: &CachedCost,
    points: &PackedPoints<'_, I, T>,
    is_transposed: bool,
) -> bool {
    let (d, nr) = (entry.shape[2], PackedPanels::<I, T>::NR);
    let [x, y] = entry.points.each_ref().map(|points| points.as_slice::<T>());
    let plan_points = |side: bool, index: usize| match side {
        false => points.x[index * d..].iter().step_by(1),
        true => points.y.as_slice()[points.y.get_offset(index)..].iter().step_by(nr),
    };
    let pairs = x[..d].iter().zip(plan_points(is_transposed, 0));
    let mut pairs =
        pairs.chain(y.iter().step_by(nr).zip(plan_points(!is_transposed, entry.column_order[0])).take(d));
    pairs.all(|(cached, point)| cached.to_f64() == point.to_f64())
}

/// Whether every centred point has the same bits.
fn has_equal_points<I: Simd, T: Float>(
    simd: I,
    entry: &CachedCost,
    points: &PackedPoints<'_, I, T>,
    is_transposed: bool,
    cpu: CpuContext<'_>,
) -> Result<bool> {
    let (d, nr) = (entry.shape[2], PackedPanels::<I, T>::NR);
    let stride = d.next_multiple_of(MAX_LANES);
    let plan_y = points.y.unpack(simd, stride, cpu)?;
    let mut sides = [(&*points.x, d), (&*plan_y, stride)];
    sides.rotate_left(usize::from(is_transposed));
    let equals_plan_point = |side: usize, index: usize, cached: &[T]| {
        let point = &sides[side].0[index * sides[side].1..][..d];
        bytemuck::cast_slice::<T, u8>(point) == bytemuck::cast_slice::<T, u8>(&cached[..d])
    };
    let [x, y] = entry.points.each_ref().map(|points| points.as_slice::<T>());
    let mut columns = cpu.scratch.acquire::<T>(nr, stride)?;
    let mut panels = y.chunks_exact(nr * d).zip(entry.column_order.chunks(nr));
    Ok(x.chunks_exact(d).enumerate().all(|(i, point)| equals_plan_point(0, i, point))
        && panels.all(|(panel, indices)| {
            let panel = MatrixView::new(panel, d, nr).expect("a panel has d · NR elements");
            copy_block(simd, panel.transposed(), stride, &mut columns);
            indices.iter().zip(columns.chunks_exact(stride)).all(|(&j, point)| equals_plan_point(1, j, point))
        }))
}

/// Permutes each row of the entry's tiles into the caller's column order.
fn restore_column_order<I: Simd, T: Float>(entry: &mut CachedCost, cpu: CpuContext<'_>) -> Result<()> {
    let [n, m, _] = entry.shape;
    let (chunks, column_order) = (entry.tiles.as_mut_slice::<T>(), &entry.column_order);
    cpu.map_chunks(Partition::from_work(n, 16 * n * m).zip_chunks(chunks, pad_len::<I>(m)), |(_, rows)| {
        let mut permuted = cpu.scratch.acquire::<T>(m, 1)?;
        for row in rows.chunks_exact_mut(pad_len::<I>(m)) {
            permuted.copy_from_slice(&row[..m]);
            column_order.iter().zip(&*permuted).for_each(|(&j, &tile)| row[j] = tile);
        }
        Ok(())
    })?;
    entry.has_permuted_tiles = false;
    Ok(())
}
