//! The launcher of `kernels/sinkhorn/spatial_order.cu`.

use std::ffi::CStr;
use std::sync::Arc;

use crate::array::{Dtype, MatrixView, Operand, View};
use crate::backend::Context;
use crate::backend::sinkhorn::{
    self as backend, CellMerge, CloudSummary, DUPLICATE_DEPTH, SortedClouds, SpatialKernels,
};
use crate::cuda::Cuda;
use crate::cuda::driver::{Buffer, BumpAllocator, DevicePtr, LaunchConfig, LaunchContext};
use crate::cuda::matrix::{ElementType, Matrix, OutputBuffer};
use crate::cuda::mirror::TypeLayout;
use crate::cuda::modules::Module;
use crate::cuda::team::{TeamArgs, TeamKernel};
use crate::error::Result;
use crate::geometry::{Cost, PointClouds};

pub(in crate::cuda) const SPATIAL_ORDER_LAYOUTS: &[TypeLayout] = &[
    struct_layout!(CloudSummary {
        root_size: f64,
        total_weight: f64,
        checksum: f64,
        cell_counts: [f64; DUPLICATE_DEPTH + 1]
    }),
    OrderedCloud::LAYOUT,
    SortJob::LAYOUT,
    SortArgs::LAYOUT,
    MergeArgs::LAYOUT,
    RowGather::LAYOUT,
    GatherRowsArgs::LAYOUT,
];

/// `DIGIT_COUNT` in `partition.cuh`.
const DIGIT_COUNT: usize = 256;
/// The fewest points for each block of a team. Every block reads the digit counts of all others in each pass.
const MIN_POINTS_PER_BLOCK: usize = 512;

mirror_struct! {
    struct OrderedCloud { points: Matrix, weights: Matrix, source_indices: DevicePtr, target_indices: DevicePtr }
}

mirror_struct! {
    struct SortJob {
        points: Matrix,
        weights: Matrix,
        sorted: OrderedCloud,
        shared_depths: DevicePtr,
        summary: DevicePtr,
        keys: [DevicePtr; 2],
        indices: [DevicePtr; 2],
        block_counts: DevicePtr,
    }
}

mirror_struct! {
    struct SortArgs { team: TeamArgs, jobs: [SortJob; 2], is_cosine: usize }
}

mirror_struct! {
    struct MergeArgs {
        team: TeamArgs,
        sorted: OrderedCloud,
        merged: OrderedCloud,
        shared_depths: DevicePtr,
        depth: usize,
        is_cosine: usize,
        weight_scale: f64,
        support_counts: DevicePtr,
        cell_starts: DevicePtr,
        block_counts: DevicePtr,
    }
}

mirror_struct! {
    struct RowGather { source: Matrix, indices: DevicePtr, out: OutputBuffer, element_count: usize }
}

mirror_struct! {
    struct GatherRowsArgs { gathers: DevicePtr }
}

fn get_kernel(name: &'static CStr) -> TeamKernel {
    TeamKernel { module: Module::SpatialOrder, name, tile_bytes: 0 }
}

fn choose_team_size(ctx: &LaunchContext<'_>, point_count: usize) -> usize {
    (point_count / MIN_POINTS_PER_BLOCK).min(ctx.sm_count())
}

fn allocate_u32(allocator: &mut BumpAllocator, len: usize) -> DevicePtr {
    allocator.allocate_bytes(len * size_of::<u32>())
}

fn view_f64_column(address: DevicePtr, len: usize) -> View<'static> {
    Matrix::new(address, (len, 1), Dtype::F64).view()
}

impl OrderedCloud {
    /// For `len` points that represent `source`. Without `weight_type`, they are uniform.
    fn allocate(
        allocator: &mut BumpAllocator,
        source: Matrix,
        len: usize,
        weight_type: Option<ElementType>,
    ) -> Self {
        let points = allocator.allocate_vector(len * source.cols, source.dtype());
        Self {
            points: Matrix::new(points, (len, source.cols), source.dtype()),
            weights: weight_type.map_or_default(|weight_type| {
                Matrix::new(allocator.allocate_vector(len, Dtype::F64), (len, 1), weight_type)
            }),
            source_indices: allocator.allocate_vector(len, Dtype::F64),
            target_indices: allocator.allocate_vector(source.rows, Dtype::F64),
        }
    }

    fn to_views(self, source_len: usize, memory: Arc<Buffer>) -> backend::OrderedCloud {
        let Matrix { data: DevicePtr(address), element_type, rows, .. } = self.weights;
        let weights = (rows > 0).then(|| match element_type {
            ElementType::Bf16 => Operand::Bf16(MatrixView::from_device_address(address, (rows, 1), (1, 1))),
            ElementType::F16 => Operand::F16(MatrixView::from_device_address(address, (rows, 1), (1, 1))),
            _ => self.weights.view().into(),
        });
        backend::OrderedCloud {
            points: self.points.view(),
            weights,
            support_counts: None,
            source_indices: view_f64_column(self.source_indices, self.points.rows),
            target_indices: view_f64_column(self.target_indices, source_len),
            _memory: memory,
        }
    }

    fn from_views(ctx: &mut LaunchContext<'_>, cloud: &backend::OrderedCloud) -> Result<Self> {
        Ok(Self {
            points: ctx.stage_matrix(cloud.points)?,
            weights: stage_weights(ctx, cloud.weights)?,
            source_indices: ctx.stage_matrix(cloud.source_indices)?.data,
            target_indices: ctx.stage_matrix(cloud.target_indices)?.data,
        })
    }
}

fn stage_weights(ctx: &mut LaunchContext<'_>, weights: Option<Operand<'_>>) -> Result<Matrix> {
    weights.map_or(Ok(Matrix::default()), |weights| ctx.stage_matrix(weights))
}

impl SpatialKernels for Cuda {
    fn sort_clouds(
        &self,
        PointClouds { x, y, cost }: PointClouds<'_>,
        weights: [Option<Operand<'_>>; 2],
        context: Context<'_>,
    ) -> Result<SortedClouds> {
        let (mut ctx, kernel) = (LaunchContext::begin(self, context)?, get_kernel(c"sort_clouds"));
        let team_size = choose_team_size(&ctx, x.rows().max(y.rows()));
        let team = kernel.allocate_teams(&mut ctx, team_size, 2)?;
        let points = [ctx.stage_matrix(x)?, ctx.stage_matrix(y)?];
        let weights = [stage_weights(&mut ctx, weights[0])?, stage_weights(&mut ctx, weights[1])?];
        let (memory, (summaries, jobs)) = ctx.allocate_arena(|allocator| {
            let summaries = allocator.allocate_bytes(2 * size_of::<CloudSummary>());
            let jobs = [0, 1].map(|side| {
                let (points, weights) = (points[side], weights[side]);
                let weight_type = (weights.rows > 0).then_some(weights.element_type);
                SortJob {
                    points,
                    weights,
                    sorted: OrderedCloud::allocate(allocator, points, points.rows, weight_type),
                    shared_depths: allocate_u32(allocator, points.rows),
                    summary: summaries + side * size_of::<CloudSummary>(),
                    ..SortJob::default()
                }
            });
            (summaries, jobs)
        })?;
        let (_, jobs) = ctx.allocate_arena(|allocator| {
            jobs.map(|job| SortJob {
                keys: [(); 2].map(|()| allocator.allocate_bytes(job.points.rows * size_of::<u64>())),
                indices: [(); 2].map(|()| allocate_u32(allocator, job.points.rows)),
                block_counts: allocate_u32(allocator, team.team_size * DIGIT_COUNT),
                ..job
            })
        })?;
        let is_cosine = cost == Cost::Cosine;
        kernel.launch(&mut ctx, team, &SortArgs { team, jobs, is_cosine: is_cosine.into() })?;
        ctx.finish_without_waiting()?;
        Ok(SortedClouds {
            clouds: jobs.map(|job| job.sorted.to_views(job.points.rows, memory.clone())),
            summaries: Matrix::new(summaries, (2, size_of::<CloudSummary>() / size_of::<f64>()), Dtype::F64)
                .view(),
            cell_boundaries: jobs.map(|job| job.shared_depths.0),
            is_cosine,
        })
    }

    fn merge_cells(
        &self,
        clouds: &SortedClouds,
        CellMerge { side, depth, cell_count, weight_scale }: CellMerge,
        context: Context<'_>,
    ) -> Result<backend::OrderedCloud> {
        let (mut ctx, kernel) = (LaunchContext::begin(self, context)?, get_kernel(c"merge_cells"));
        let sorted = OrderedCloud::from_views(&mut ctx, &clouds.clouds[side])?;
        let team_size = choose_team_size(&ctx, sorted.points.rows);
        let team = kernel.allocate_teams(&mut ctx, team_size, 1)?;
        let (memory, args) = ctx.allocate_arena(|allocator| MergeArgs {
            team,
            sorted,
            merged: OrderedCloud::allocate(allocator, sorted.points, cell_count, Some(ElementType::F64)),
            shared_depths: DevicePtr(clouds.cell_boundaries[side]),
            depth,
            is_cosine: clouds.is_cosine.into(),
            weight_scale,
            support_counts: allocator.allocate_vector(cell_count, Dtype::F64),
            cell_starts: allocate_u32(allocator, cell_count + 1),
            block_counts: allocate_u32(allocator, team.team_size * DIGIT_COUNT),
        })?;
        kernel.launch(&mut ctx, team, &args)?;
        ctx.finish_without_waiting()?;
        let support_counts = Some(view_f64_column(args.support_counts, cell_count));
        Ok(backend::OrderedCloud { support_counts, ..args.merged.to_views(sorted.points.rows, memory) })
    }

    fn gather_rows(&self, gathers: Vec<backend::RowGather<'_>>, context: Context<'_>) -> Result<()> {
        let is_on_device = gathers.iter().all(|gather| gather.out.is_on_device());
        let mut ctx = LaunchContext::begin(self, context)?;
        let bind = |backend::RowGather { source, indices, out }| {
            let out = ctx.bind_output(out, false)?;
            Ok(RowGather {
                source: ctx.stage_matrix(source)?,
                indices: indices.map_or(Ok(Matrix::default()), |indices| ctx.stage_matrix(indices))?.data,
                out: out.to_output_buffer(),
                element_count: out.rows,
            })
        };
        let gathers = gathers.into_iter().map(bind).collect::<Result<Vec<_>>>()?;
        let thread_count = gathers.iter().map(|gather| gather.element_count).max().unwrap_or(0);
        let config = LaunchConfig::for_threads(thread_count).with_grid_yz(gathers.len(), 1);
        let args = GatherRowsArgs { gathers: ctx.stage_slice(&gathers)? };
        ctx.launch_kernel(Module::SpatialOrder, c"gather_rows", config, &args)?;
        if is_on_device { ctx.finish_without_waiting() } else { ctx.finish().map(drop) }
    }
}
