//! Executes the commands of a controller that runs on the host, as in a sharded solve. Each list takes one launch and one
//! wait.

use std::sync::Arc;

use super::commands::{self, MAX_COMMANDS, VectorAddresses, get_scalar_index};
use super::launch::{RunState, SolveDescriptor, SolveProgress, SolverArgs, get_solver_kernel};
use super::workspace::{StagedProblem, choose_team_size, choose_tiling};
use crate::array::{Dtype, MatrixView};
use crate::backend::Context;
use crate::backend::sinkhorn::{
    Command, CommandResults, DeviceProblem, Iterate, LevelHints, LoadedProblem, ProblemDescriptor,
    build_cost_range_error,
};
use crate::cuda::Cuda;
use crate::cuda::cost_tile::CostTiling;
use crate::cuda::driver::{Buffer, DevicePtr, LaunchContext};
use crate::error::Result;

pub(in crate::cuda) struct CudaProblem<'a> {
    cuda: &'a Cuda,
    context: Context<'a>,
    tiling: CostTiling,
    team_size: usize,
    row_count: usize,
    vectors: VectorAddresses,
    /// Without the team and the commands.
    args: SolverArgs,
    _buffers: Vec<Arc<Buffer>>,
}

impl LoadedProblem for CudaProblem<'_> {
    fn execute(&mut self, mut commands: &[Command<'_>], results: &mut CommandResults) -> Result<()> {
        while let Some(launch_commands) = commands.split_off(..count_launch_commands(commands).max(1)) {
            let mut ctx = LaunchContext::begin(self.cuda, self.context)?;
            self.launch_commands(&mut ctx, launch_commands, results)?;
            ctx.finish()?;
        }
        Ok(())
    }
}

/// The leading commands of one launch: at most one evaluation, and nothing after a command that reads a vector.
fn count_launch_commands(commands: &[Command<'_>]) -> usize {
    let (mut evaluation_count, mut has_read) = (0, false);
    let fits = |command: &&Command<'_>| {
        evaluation_count += usize::from(matches!(command, Command::EvaluateSemiDual(_)));
        let is_read = matches!(command, Command::Download(_) | Command::ReadIterate { .. });
        evaluation_count <= 1 && !std::mem::replace(&mut has_read, is_read)
    };
    commands.iter().take(MAX_COMMANDS).take_while(fits).count()
}

impl<'a> CudaProblem<'a> {
    pub fn load(cuda: &'a Cuda, descriptor: &ProblemDescriptor<'_>, context: Context<'a>) -> Result<Self> {
        let mut ctx = LaunchContext::begin(cuda, context)?;
        let (geometry, architecture) = (descriptor.geometry, ctx.architecture());
        let problem = DeviceProblem {
            geometry,
            weights: [descriptor.a, descriptor.b].map(|weights| Some(MatrixView::column(weights).into())),
            penalties: [descriptor.row_penalty, descriptor.column_penalty],
            warm_start: None,
            is_divergence: false,
            eps: None,
            row_counts: None,
            level: LevelHints { is_ordered: descriptor.is_ordered, initial_stage: None },
            accuracy: Default::default(),
        };
        let mut buffers = Vec::new();
        let staged = StagedProblem::with_upload(&problem, |operand| {
            ctx.upload_matrix(operand).map(|(buffer, matrix)| {
                buffers.extend(buffer);
                matrix
            })
        })?;
        let tiling = choose_tiling(geometry, descriptor.precision.max(geometry.dtype()));
        let team_size = choose_team_size(geometry)
            .min(get_solver_kernel(tiling, architecture).count_resident_blocks(&mut ctx)?);
        let (buffer, (mut solve, progress, results)) = ctx.allocate_arena(|allocator| {
            let solve = SolveDescriptor::allocate(allocator, &staged, (tiling, team_size), false);
            let progress = allocator.allocate_bytes(size_of::<SolveProgress>());
            (solve, progress, allocator.allocate_bytes(size_of::<commands::CommandResults>()))
        })?;
        ctx.fill_zeros(&buffer)?;
        buffers.push(buffer);
        if !descriptor.unscaled_a.is_empty() {
            let buffer;
            (buffer, solve.unscaled_weights) = ctx.upload_buffer(descriptor.unscaled_a)?;
            buffers.push(buffer);
        }
        let (buffer, descriptors) = ctx.upload_buffer(&[solve])?;
        buffers.push(buffer);
        ctx.finish()?;
        Ok(Self {
            cuda,
            context,
            tiling,
            team_size,
            row_count: descriptor.a.len(),
            vectors: VectorAddresses {
                first: solve.vectors,
                len: descriptor.b.len(),
                softmins: solve.softmins,
            },
            args: SolverArgs { descriptors, problem_count: 1, progress, results, ..SolverArgs::default() },
            _buffers: buffers,
        })
    }

    fn launch_commands(
        &mut self,
        ctx: &mut LaunchContext<'_>,
        commands: &[Command<'_>],
        results: &mut CommandResults,
    ) -> Result<()> {
        let mut list = commands::CommandList::default();
        for &command in commands {
            let upload = if let Command::Upload(_, values) = command {
                ctx.stage_slice(values)?
            } else {
                DevicePtr::default()
            };
            list.push(command, self.vectors, upload);
        }
        let list_address = ctx.stage_slice(&[list])?;
        let mut needs_f64 = list.request.use_f64 != 0;
        let output = loop {
            if needs_f64 {
                self.tiling.dtype = Dtype::F64;
            }
            let kernel = get_solver_kernel(self.tiling, ctx.architecture());
            let team = kernel.allocate_teams(ctx, self.team_size, 1)?;
            kernel.launch(ctx, team, &SolverArgs { team, commands: list_address, ..self.args })?;
            self.args.is_resumed = 1;
            match self.download_results(ctx, commands, results)? {
                (RunState::Running, output) => break output,
                (RunState::NeedsF64, _) => needs_f64 = true,
                _ => return Err(build_cost_range_error()),
            }
        };
        for command in commands {
            match *command {
                Command::Dot { out, .. } | Command::MaxAbs { out, .. } => {
                    results.scalars.set(out, output.scalars[get_scalar_index(out)]);
                }
                Command::EvaluateSemiDual(_) => results.stats = output.get_stats(),
                Command::ReadIterate { .. } => results.iterate.transport_cost = output.transport_cost,
                Command::ComputeCostStatistics { .. } => {
                    results.cost_statistics = output.get_cost_statistics();
                    if !(results.cost_statistics.mean + results.cost_statistics.deviation).is_finite() {
                        return Err(build_cost_range_error());
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Waits, and copies the vectors that the last command reads into `results`.
    fn download_results(
        &self,
        ctx: &mut LaunchContext<'_>,
        commands: &[Command<'_>],
        results: &mut CommandResults,
    ) -> Result<(RunState, commands::CommandResults)> {
        let (mut progress, mut output) = (SolveProgress::default(), commands::CommandResults::default());
        let (vectors, CommandResults { vector, iterate: Iterate { row_softmin, g, residual, .. }, .. }) =
            (self.vectors, results);
        let reads = match commands.last() {
            Some(&Command::Download(id)) => vec![(vectors.get_address(id), vectors.len, vector)],
            Some(&Command::ReadIterate { potential, gradient }) => vec![
                (vectors.softmins, self.row_count, row_softmin),
                (vectors.get_address(potential), vectors.len, g),
                (vectors.get_address(gradient), vectors.len, residual),
            ],
            _ => Vec::new(),
        };
        let mut downloads = vec![
            (self.args.progress, bytemuck::bytes_of_mut(&mut progress)),
            (self.args.results, bytemuck::bytes_of_mut(&mut output)),
        ];
        for (address, len, values) in reads {
            values.resize(len, 0.0);
            downloads.push((address, bytemuck::cast_slice_mut(values)));
        }
        ctx.copy_many_to_host(&mut downloads)?;
        Ok((progress.run_state, output))
    }
}
