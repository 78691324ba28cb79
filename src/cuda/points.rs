//! Launches `kernels/sinkhorn/points.cu`, and mirrors `points.cuh`.

use super::cost_tile::{CostKernelKind, CostTiling, pad_to_tile};
use super::driver::{BumpAllocator, DevicePtr, LaunchConfig, LaunchContext, choose_group_size};
use super::matrix::{ElementType, Matrix, OutputBuffer, PairwiseOp};
use super::mirror::TypeLayout;
use super::modules::Module;
use super::team::{TeamArgs, TeamKernel};
use crate::array::Dtype;
use crate::error::Result;
use crate::geometry::{Cost, Geometry};

pub(super) const CLOUD_LAYOUTS: &[TypeLayout] =
    &[PointTransform::LAYOUT, PointCloud::LAYOUT, PointCloudPair::LAYOUT];
pub(super) const LAYOUTS: &[TypeLayout] = &[PrepareArgs::LAYOUT, NormaliseArgs::LAYOUT, CostQuery::LAYOUT];

/// The coordinates that each block of `prepare_points` gets. Fewer would not pay for its share of the barriers.
const COORDINATES_PER_BLOCK: usize = 2048;

mirror_enum! {
    pub(super) enum PointTransform { OwnCentre, CommonCentre, ScaleOnly }
}

mirror_struct! {
    pub(super) struct PointExtent { max_centred: f64, max_input: f64, squared_centre_distance: f64, scale: f64 }
}

mirror_struct! {
    pub(super) struct PointCloud {
        pub points: Matrix,
        pub weights: DevicePtr,
        pivot: usize,
        partials: DevicePtr,
        centre: DevicePtr,
        pub squared_norms: DevicePtr,
        offsets: DevicePtr,
        pub packed_squared_norms: DevicePtr,
        pub extent: DevicePtr,
        packed: DevicePtr,
    }
}

mirror_struct! {
    pub(super) struct PointCloudPair { pub sides: [PointCloud; 2], transform: PointTransform }
}

mirror_struct! {
    struct PrepareArgs {
        team: TeamArgs,
        pair: PointCloudPair,
        element_type: ElementType,
        for_tensor_cores: usize,
        error_flags: DevicePtr,
    }
}

impl PointCloud {
    /// The packed points, as the cost tiles' operand.
    pub fn to_packed_matrix(self) -> Matrix {
        Matrix { data: self.packed, ..self.points }
    }
}

impl PointCloudPair {
    /// Uniformly weighted clouds, with the buffers for a team of up to `team_size` blocks.
    pub fn allocate(
        allocator: &mut BumpAllocator,
        points: [Matrix; 2],
        transform: PointTransform,
        (tiling, team_size): (CostTiling, usize),
    ) -> Self {
        let sides = points.map(|points| {
            let packed = allocator.allocate_bytes(tiling.compute_packed_size(points.shape()).0);
            PointCloud {
                points,
                packed,
                partials: allocator.allocate_vector(team_size * points.cols, Dtype::F64),
                centre: allocator.allocate_vector(points.cols, Dtype::F64),
                squared_norms: allocator.allocate_vector(points.rows, Dtype::F64),
                offsets: allocator.allocate_vector(points.rows, Dtype::F64),
                packed_squared_norms: if transform == PointTransform::CommonCentre {
                    allocator.allocate_vector(pad_to_tile(points.rows), tiling.dtype)
                } else {
                    DevicePtr::default()
                },
                extent: allocator.allocate_bytes(size_of::<PointExtent>()),
                ..PointCloud::default()
            }
        });
        Self { sides, transform }
    }
}

/// Centres, scales and packs two uniformly weighted point clouds, valid until the call finishes.
pub(super) fn prepare_pair(
    ctx: &mut LaunchContext<'_>,
    points: [Matrix; 2],
    transform: PointTransform,
    tiling: CostTiling,
) -> Result<PointCloudPair> {
    let coordinate_count = points[0].rows.max(points[1].rows).saturating_mul(points[0].cols);
    let team_size = coordinate_count.div_ceil(COORDINATES_PER_BLOCK);
    let kernel = TeamKernel { module: Module::Points, name: c"prepare_points", tile_bytes: 0 };
    let team = kernel.allocate_teams(ctx, team_size, 1)?;
    let (_, pair) = ctx.allocate_arena(|allocator| {
        PointCloudPair::allocate(allocator, points, transform, (tiling, team.team_size))
    })?;
    let args = PrepareArgs {
        team,
        pair,
        element_type: tiling.dtype.into(),
        for_tensor_cores: (tiling.kind == CostKernelKind::TensorCore).into(),
        error_flags: ctx.get_error_flags(),
    };
    kernel.launch(ctx, team, &args).map(|()| pair)
}

mirror_struct! {
    struct NormaliseArgs {
        points: Matrix,
        grad_output: DevicePtr,
        out: OutputBuffer,
        allows_zero: usize,
        group_size: usize,
        error_flags: DevicePtr,
    }
}

/// Which zero vectors are normalised to the origin. The others become NaN.
#[derive(Clone, Copy)]
pub(super) enum ZeroVectors {
    None,
    All,
}

fn launch_normalise(
    ctx: &mut LaunchContext<'_>,
    (points, allowed): (Matrix, ZeroVectors),
    grad_output: DevicePtr,
    out: Matrix,
) -> Result<()> {
    let args = NormaliseArgs {
        points,
        grad_output,
        out: out.to_output_buffer(),
        allows_zero: usize::from(matches!(allowed, ZeroVectors::All)),
        group_size: choose_group_size(points.cols),
        error_flags: ctx.get_error_flags(),
    };
    ctx.launch_kernel(
        Module::Points,
        c"normalise_points",
        LaunchConfig::for_groups(points.rows, args.group_size),
        &args,
    )
}

/// A copy of the points scaled to the norm `√½`, between which squared distances are cosine costs.
pub(super) fn normalise_points(
    ctx: &mut LaunchContext<'_>,
    points: Matrix,
    allowed: ZeroVectors,
) -> Result<Matrix> {
    let out = ctx.allocate_matrix(points.shape(), Dtype::F64)?;
    launch_normalise(ctx, (points, allowed), DevicePtr::default(), out).map(|()| out)
}

/// The backward pass of [`normalise_points`]. `grad_output` is row-major f64.
pub(super) fn normalise_points_backward(
    ctx: &mut LaunchContext<'_>,
    points: Matrix,
    grad_output: Matrix,
    out: Matrix,
) -> Result<()> {
    launch_normalise(ctx, (points, ZeroVectors::All), grad_output.data, out)
}

mirror_struct! {
    struct CostQuery {
        x: Matrix,
        y: Matrix,
        pairwise_op: PairwiseOp,
        pair_count: usize,
        index_pairs: DevicePtr,
        out: DevicePtr,
    }
}

/// The cost of each index pair, with one launch and one synchronisation.
pub(super) fn evaluate_costs(
    ctx: &mut LaunchContext<'_>,
    geometry: Geometry<'_>,
    pairs: &[[u32; 2]],
) -> Result<Vec<f64>> {
    let (x, y, pairwise_op) = match geometry {
        Geometry::Matrix(c) => (ctx.stage_matrix(c)?, Matrix::default(), PairwiseOp::default()),
        Geometry::Points { x, y, cost } => {
            let pairwise_op = match cost {
                Cost::SqEuclidean => PairwiseOp::SquaredL2,
                Cost::Euclidean => PairwiseOp::L2,
                Cost::L1 => PairwiseOp::L1,
                Cost::Cosine => PairwiseOp::DotProduct,
            };
            (ctx.stage_matrix(x)?, ctx.stage_matrix(y)?, pairwise_op)
        }
    };
    let mut costs = vec![0.0f64; pairs.len()];
    let (index_pairs, out) = (ctx.stage_slice(pairs)?, ctx.allocate_scratch(size_of_val(&costs[..]))?);
    let query = CostQuery { x, y, pairwise_op, pair_count: pairs.len(), index_pairs, out };
    ctx.launch_kernel(Module::Points, c"evaluate_costs", LaunchConfig::for_groups(pairs.len(), 32), &query)?;
    ctx.copy_to_host(out, &mut costs).map(|()| costs)
}
