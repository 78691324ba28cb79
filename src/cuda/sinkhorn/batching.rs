//! Divides a batch into chunks that fit in device memory, and each chunk into groups that share launches.

use super::workspace::{Record, StagedProblem};
use crate::backend::sinkhorn::DeviceProblem;
use crate::cuda::cost_tile::{CostTiling, pad_to_tile};
use crate::cuda::driver::LaunchContext;
use crate::cuda::matrix::Matrix;
use crate::error::Result;

/// The problems of one chunk keep about this many floats on the device.
const MAX_CHUNK_ELEMENTS: usize = 1 << 27;

/// The tiling and the team size.
pub(super) type GroupKey = (CostTiling, usize);

/// One problem of a chunk, with the caller's `data` for it.
pub(super) struct Member<'p, T> {
    pub key: GroupKey,
    pub problem: &'p DeviceProblem<'p>,
    pub record: Record,
    pub data: T,
}

pub(super) fn split_into_chunks<'p, 'a>(
    mut remaining: &'p [DeviceProblem<'a>],
) -> impl Iterator<Item = &'p [DeviceProblem<'a>]> {
    std::iter::from_fn(move || {
        let mut element_count = 0usize;
        let chunk = remaining.iter().take_while(|problem| {
            let (n, m) = problem.geometry.shape();
            let vector_elements = 32 * (pad_to_tile(n) + pad_to_tile(m));
            element_count = element_count
                .saturating_add(problem.geometry.estimate_device_elements().saturating_add(vector_elements));
            element_count <= MAX_CHUNK_ELEMENTS
        });
        let chunk_len = chunk.count().max(1);
        remaining.split_off(..chunk_len)
    })
}

/// Removes the first `len` rows of `column`, and returns them.
pub(super) fn split_off_rows(column: &mut Matrix, len: usize) -> Matrix {
    let front = column.slice_rows(0..len);
    *column = column.slice_rows(len..column.rows);
    front
}

/// The members of a chunk, sorted by key. Their records are removed from the front of `records`, and `describe` is
/// called in the chunk's order.
pub(super) fn list_members<'p, T>(
    chunk: &'p [DeviceProblem<'p>],
    records: &mut Matrix,
    mut describe: impl FnMut(&DeviceProblem<'_>) -> (GroupKey, T),
) -> Vec<Member<'p, T>> {
    let build_member = |problem: &'p DeviceProblem<'p>| {
        let (layout, (key, data)) = (problem.get_record_layout(), describe(problem));
        let record = Record::new(split_off_rows(records, layout.count_elements()).data, layout);
        Member { key, problem, record, data }
    };
    let mut members: Vec<_> = chunk.iter().map(build_member).collect();
    members.sort_by_key(|member| member.key);
    members
}

/// The runs of equal keys.
pub(super) fn split_into_groups<'m, 'p, T>(
    members: &'m [Member<'p, T>],
) -> impl Iterator<Item = &'m [Member<'p, T>]> {
    members.chunk_by(|left, right| left.key == right.key)
}

pub(super) fn stage_problems<'p, T>(
    ctx: &mut LaunchContext<'_>,
    group: &[Member<'p, T>],
) -> Result<Vec<StagedProblem<'p>>> {
    group.iter().map(|member| StagedProblem::new(ctx, member.problem)).collect()
}
