//! Launches `kernels/ops/conditional_lists.cu`.

use super::grouping::Groups;
use super::{DevicePass, OutputKind, SoftmaxParams};
use crate::cuda::driver::{DevicePtr, LaunchConfig, LaunchContext, choose_group_size};
use crate::cuda::matrix::{Matrix, OutputBuffer, PairwiseOp};
use crate::cuda::mirror::TypeLayout;
use crate::cuda::modules::Module;
use crate::error::Result;

pub(in crate::cuda) const LAYOUTS: &[TypeLayout] = &[EdgeCosts::LAYOUT, Adjacency::LAYOUT, ListArgs::LAYOUT];

mirror_struct! {
    struct EdgeCosts {
        points: [Matrix; 2],
        target_costs: Matrix,
        pairwise_op: PairwiseOp,
        group_size: usize,
        power: f64,
        costs: DevicePtr,
    }
}

mirror_struct! {
    struct Adjacency { starts: DevicePtr, order: DevicePtr, neighbours: DevicePtr, group_size: usize }
}

mirror_struct! {
    struct ListArgs {
        params: SoftmaxParams,
        sets: [EdgeCosts; 3],
        edge_count: usize,
        sides: [Adjacency; 2],
        masses: DevicePtr,
        derivatives: DevicePtr,
        gradients: [OutputBuffer; 3],
    }
}

pub(super) fn launch_pass(
    ctx: &mut LaunchContext<'_>,
    pass: &DevicePass,
    starts: &[u32],
    targets: &[u32],
) -> Result<()> {
    let &DevicePass { dtype, shape: (n, m, d), params, .. } = pass;
    let (module, edge_count) = (Module::ConditionalLists(dtype), targets.len());
    let allocate_values =
        |ctx: &mut LaunchContext<'_>| ctx.allocate_scratch(edge_count * dtype.size_in_bytes());
    let mut args = ListArgs { params, edge_count, ..ListArgs::default() };
    args.sides[0] = Adjacency {
        starts: ctx.stage_slice(starts)?,
        order: DevicePtr::default(),
        neighbours: ctx.stage_slice(targets)?,
        group_size: choose_group_size(edge_count / n),
    };
    for (set, inputs) in args.sets.iter_mut().zip(pass.sets) {
        let Some(inputs) = inputs else { continue };
        *set = EdgeCosts {
            points: inputs.points,
            target_costs: inputs.target_costs.unwrap_or_default(),
            pairwise_op: inputs.pairwise_op,
            group_size: choose_group_size(inputs.points[0].cols).min(32),
            power: inputs.power,
            costs: allocate_values(ctx)?,
        };
    }
    let has_gradients = params.output_kind == OutputKind::Gradients;
    if has_gradients {
        let by_target = Groups::new(targets, m);
        args.sides[1] = Adjacency {
            starts: ctx.stage_slice(&by_target.starts)?,
            order: ctx.stage_slice(&by_target.order)?,
            neighbours: ctx.allocate_scratch(size_of_val(targets))?,
            group_size: choose_group_size(edge_count / m),
        };
        (args.masses, args.derivatives) = (allocate_values(ctx)?, allocate_values(ctx)?);
        args.gradients = pass.gradients.map(Matrix::to_output_buffer);
    }

    let max_group_size = args.sets.iter().map(|set| set.group_size).max().unwrap_or(1);
    let config = LaunchConfig::for_groups(edge_count, max_group_size).with_grid_yz(args.sets.len(), 1);
    ctx.launch_kernel(module, c"compute_edge_costs", config, &args)?;
    let config = LaunchConfig::for_groups(n, args.sides[0].group_size);
    ctx.launch_kernel(module, c"compute_list_softmax", config, &args)?;
    if !has_gradients {
        return Ok(());
    }
    let gradient_count = if pass.gradients[2].rows > 0 { 3 } else { 2 };
    let config =
        LaunchConfig::for_groups((n * args.sides[0].group_size).max(m * args.sides[1].group_size), d);
    ctx.launch_kernel(module, c"reduce_edge_gradients", config.with_grid_yz(gradient_count, 1), &args)
}
