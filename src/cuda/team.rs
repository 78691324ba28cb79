//! Launches the persistent kernels that use `kernels/common/team.cuh`.

use std::ffi::CStr;

use super::driver::{BLOCK_THREADS, DevicePtr, LaunchConfig, LaunchContext};
use super::mirror::MirrorStruct;
use super::modules::Module;
use crate::error::Result;

const MAX_REDUCED_VALUES: usize = 8;
/// The shared memory for a kernel's state, after that of its tiles.
pub(super) const STATE_BYTES: usize = 8192;

mirror_struct! {
    pub(super) struct TeamArgs { pub team_size: usize, pub team_count: usize, barriers: DevicePtr, partials: DevicePtr }
}

#[derive(Clone, Copy)]
pub(super) struct TeamKernel {
    pub module: Module,
    pub name: &'static CStr,
    /// `CostTile::SHARED_BYTES`, or zero for a module without tiles.
    pub tile_bytes: usize,
}

impl TeamKernel {
    fn get_shared_bytes(self) -> usize {
        self.tile_bytes.max(MAX_REDUCED_VALUES * BLOCK_THREADS * size_of::<f64>()) + STATE_BYTES
    }

    /// The most blocks that can run at once.
    pub fn count_resident_blocks(self, ctx: &mut LaunchContext<'_>) -> Result<usize> {
        ctx.count_resident_blocks(self.module, self.name, self.get_shared_bytes())
    }

    /// Up to `team_count` teams of up to `team_size` blocks: as many as can run at once.
    pub fn allocate_teams(
        self,
        ctx: &mut LaunchContext<'_>,
        team_size: usize,
        team_count: usize,
    ) -> Result<TeamArgs> {
        let block_count = self.count_resident_blocks(ctx)?;
        let team_size = team_size.clamp(1, block_count);
        let team_count = team_count.min(block_count / team_size);
        if team_size == 1 {
            return Ok(TeamArgs { team_size, team_count, ..TeamArgs::default() });
        }
        let barriers = ctx.stage_slice(&vec![[0u32; 32]; team_count])?;
        let partials =
            ctx.allocate_scratch(team_count * 2 * MAX_REDUCED_VALUES * team_size * size_of::<f64>())?;
        Ok(TeamArgs { team_size, team_count, barriers, partials })
    }

    /// `args` contains `teams`.
    pub fn launch(
        self,
        ctx: &mut LaunchContext<'_>,
        teams: TeamArgs,
        args: &impl MirrorStruct,
    ) -> Result<()> {
        let config = LaunchConfig::for_blocks(teams.team_size * teams.team_count)
            .with_min_shared_bytes(self.get_shared_bytes());
        let config = if teams.team_size > 1 { config.cooperative() } else { config };
        ctx.launch_kernel(self.module, self.name, config, args)
    }
}
