//! The CUDA backend. Each `.cu` file in `kernels/` has a launcher of the same name here, on top of [`driver`].

#[macro_use]
mod mirror;

mod conditional;
mod cost_tile;
mod driver;
mod elementwise;
mod matmul;
mod matrix;
mod modules;
mod panel;
mod points;
mod signs;
mod sinkhorn;
mod splits;
mod team;
#[cfg(test)]
mod tests;
mod top_k;
mod wdwd;

use std::sync::{Arc, Mutex};

pub(crate) use driver::set_python_path;
use driver::{
    Buffer, CudaContext, Handle, LaunchContext, MemoryPool, Queue, count_bytes, requires_exact_sizes,
};

use crate::array::{DeviceStorage, Dtype, Operand, Output, Precision, Tensor, View};
use crate::backend::sinkhorn::{DeviceSolver, ImplicitPlan, LoadedPlan, LoadedProblem, ProblemDescriptor};
use crate::backend::{
    Backend, Conditional, ConditionalPass, Context, DeviceAllocator, DeviceControl, Finiteness, Map, Matmul,
    PackedRhs, ParameterUpdate, SignColumns, TensorKernels, TransportKernels, TuningLimits, WdwdSolver,
    build_zero_prior_error,
};
use crate::error::Result;
use crate::geometry::Geometry;

/// The idle memory that a shared backend retains. One with a private stream repeats its work, and retains all of it.
const MAX_IDLE_BYTES: usize = 1 << 30;

#[derive(Clone)]
pub(crate) struct Cuda {
    gpu: &'static CudaContext,
    pool: Arc<MemoryPool>,
    /// Each call takes a queue, so threads do not block each other. A backend with a private stream has only one, which
    /// holds its deferred work.
    queues: Arc<Mutex<Vec<Queue>>>,
    /// A caller's stream, used instead of the queue's own.
    stream: Option<Handle>,
    /// A caller's allocator on that stream, used instead of the pool.
    allocator: Option<Arc<dyn DeviceAllocator>>,
}

impl Cuda {
    pub fn open(ordinal: usize) -> Result<Self> {
        let gpu = CudaContext::open(ordinal)?;
        Ok(Self::new(gpu, Arc::new(MemoryPool::new(gpu, MAX_IDLE_BYTES, requires_exact_sizes()))))
    }

    fn new(gpu: &'static CudaContext, pool: Arc<MemoryPool>) -> Self {
        Self { gpu, pool, queues: Arc::default(), stream: None, allocator: None }
    }

    /// Runs the kernels that `body` launches, and converts their error flags.
    fn run_kernels<'a>(
        &'a self,
        context: Context<'a>,
        body: impl FnOnce(&mut LaunchContext<'a>) -> Result<()>,
    ) -> Result<Finiteness> {
        let mut ctx = LaunchContext::begin(self, context)?;
        body(&mut ctx)?;
        let error_flags = ctx.finish()?;
        error_flags.get_zero_prior_row().map_or(Ok(Finiteness::from_flag(error_flags.is_finite())), |row| {
            Err(build_zero_prior_error(row))
        })
    }

    /// Allocates a tensor, which `fill` must initialise. It does not synchronise.
    fn create_tensor(
        &self,
        shape: (usize, usize),
        dtype: Dtype,
        fill: impl FnOnce(&mut LaunchContext<'_>, &Buffer) -> Result<()>,
    ) -> Result<Tensor> {
        let mut ctx = LaunchContext::begin(self, Context::default())?;
        let buffer = ctx.allocate_buffer(count_bytes(shape, dtype))?;
        fill(&mut ctx, &buffer)?;
        ctx.finish_without_waiting()?;
        Ok(Tensor::from_device_storage(CudaStorage { cuda: self.clone(), buffer }, shape, dtype))
    }
}

struct CudaStorage {
    cuda: Cuda,
    buffer: Arc<Buffer>,
}

impl DeviceStorage for CudaStorage {
    fn address(&self) -> u64 {
        self.buffer.address().0
    }

    fn download(&self, out: &mut [u8]) -> Result<()> {
        let mut ctx = LaunchContext::begin(&self.cuda, Context::default())?;
        ctx.add_host_output(self.buffer.address(), out);
        ctx.finish().map(drop)
    }
}

impl Backend for Cuda {
    fn with_private_stream(&self) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(Self { stream: self.stream, ..Self::new(self.gpu, self.pool.create_private_pool()) }))
    }

    fn with_stream(&self, stream: usize) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(Self { stream: Some(Handle(stream)), ..self.clone() }))
    }

    fn with_allocator(&self, allocator: Arc<dyn DeviceAllocator>) -> Option<Arc<dyn Backend>> {
        self.stream.map(|_| Arc::new(Self { allocator: Some(allocator), ..self.clone() }) as _)
    }
}

impl DeviceControl for Cuda {
    fn get_name(&self) -> String {
        self.gpu.get_name()
    }

    fn allocate_zeros(&self, shape: (usize, usize), dtype: Dtype) -> Result<Tensor> {
        self.create_tensor(shape, dtype, |ctx, buffer| ctx.fill_zeros(buffer))
    }

    fn synchronize(&self) -> Result<Finiteness> {
        LaunchContext::begin(self, Context::default())?.synchronize_deferred().map(Finiteness::from_flag)
    }

    fn is_capturing(&self) -> Result<bool> {
        let _guard = self.gpu.make_current()?;
        self.stream.map_or(Ok(false), |stream| driver::is_capturing(self.gpu, stream))
    }

    fn get_tuning_limits(&self) -> TuningLimits {
        TuningLimits::for_gpu(self.gpu.sm_count)
    }
}

impl TransportKernels for Cuda {
    fn get_device_solver(&self) -> Option<&dyn DeviceSolver> {
        Some(self)
    }

    fn load_problem<'a>(
        &'a self,
        problem: ProblemDescriptor<'a>,
        context: Context<'a>,
    ) -> Result<Box<dyn LoadedProblem + 'a>> {
        Ok(Box::new(sinkhorn::CudaProblem::load(self, &problem, context)?))
    }

    fn load_plan<'a>(&'a self, plan: ImplicitPlan<'a>, context: Context<'a>) -> Box<dyn LoadedPlan + 'a> {
        Box::new(sinkhorn::CudaPlan::new(self, plan, context))
    }

    fn evaluate_costs(
        &self,
        geometry: Geometry<'_>,
        pairs: &[[u32; 2]],
        context: Context<'_>,
    ) -> Result<Vec<f64>> {
        let mut ctx = LaunchContext::begin(self, context)?;
        let costs = points::evaluate_costs(&mut ctx, geometry, pairs)?;
        ctx.finish().map(|_| costs)
    }

    fn get_wdwd_solver(&self) -> Option<&dyn WdwdSolver> {
        Some(self)
    }

    fn conditional_softmax(
        &self,
        problem: &Conditional<View<'_>, &[u32]>,
        pass: ConditionalPass<'_>,
        context: Context<'_>,
    ) -> Result<Finiteness> {
        self.run_kernels(context, |ctx| conditional::launch_conditional_softmax(ctx, problem, pass))
    }
}

impl TensorKernels for Cuda {
    fn pack_rhs(&self, b: Operand<'_>, precision: Precision, _: Context<'_>) -> Result<PackedRhs> {
        let word_count = matmul::count_packed_bytes(b.transposed().shape(), precision) / size_of::<f64>();
        let fill = |ctx: &mut LaunchContext<'_>, buffer: &Buffer| {
            matmul::pack_rhs(ctx, b, precision, buffer.address())
        };
        Ok(PackedRhs { data: self.create_tensor((word_count, 1), Dtype::F64, fill)?, shape: b.shape() })
    }

    fn matmul(
        &self,
        matmul: &Matmul<'_>,
        out: Output<'_>,
        row_sums: Option<Output<'_>>,
        context: Context<'_>,
    ) -> Result<Finiteness> {
        self.run_kernels(context, |ctx| {
            let (out, sums) =
                (ctx.bind_output(out, matmul.accumulate)?, row_sums.map(|sums| ctx.bind_output(sums, false)));
            matmul::launch_matmul(ctx, matmul, out, sums.transpose()?)
        })
    }

    fn map(&self, map: &Map<'_>, out: Output<'_>, context: Context<'_>) -> Result<Finiteness> {
        self.run_kernels(context, |ctx| {
            let out = ctx.bind_output(out, elementwise::reads_output(map))?;
            elementwise::launch_map(ctx, map, out)
        })
    }

    fn step_optimizer(
        &self,
        updates: &mut dyn Iterator<Item = ParameterUpdate<'_>>,
        context: Context<'_>,
    ) -> Result<()> {
        self.run_kernels(context, |ctx| elementwise::launch_optimizer_steps(ctx, updates)).map(drop)
    }

    fn find_neighbours(
        &self,
        points: View<'_>,
        queries: Option<View<'_>>,
        k: usize,
        out: &mut [(usize, f64)],
        context: Context<'_>,
    ) -> Result<Finiteness> {
        self.run_kernels(context, |ctx| top_k::find_neighbours(ctx, points, queries, k, out))
    }

    fn multiply_signs(
        &self,
        x: View<'_>,
        signs: SignColumns,
        out: &mut [f64],
        context: Context<'_>,
    ) -> Result<Finiteness> {
        self.run_kernels(context, |ctx| {
            ctx.bind_output(out.into(), false).and_then(|out| signs::launch_sign_product(ctx, x, signs, out))
        })
    }

    fn gather(&self, x: View<'_>, rows: &[u32], out: Output<'_>, context: Context<'_>) -> Result<Finiteness> {
        self.run_kernels(context, |ctx| {
            ctx.bind_output(out, false).and_then(|out| elementwise::launch_gather(ctx, x, rows, out))
        })
    }

    fn scatter(
        &self,
        x: View<'_>,
        rows: &[u32],
        out: Output<'_>,
        context: Context<'_>,
    ) -> Result<Finiteness> {
        self.run_kernels(context, |ctx| {
            ctx.bind_output(out, true).and_then(|out| elementwise::launch_scatter(ctx, x, rows, out))
        })
    }
}
