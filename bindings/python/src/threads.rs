//! Runs library calls with the GIL released, on the calling thread or the module's pool, and cancels them on Ctrl-C.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use wasserkern::{Device, Observer, Progress, Runtime, Sinkhorn};

use crate::error::to_exception;

/// The interval between signal checks. It bounds the latency of Ctrl-C, and each check has to acquire the GIL.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// The multiply-add count from which one thread's chunk of a kernel may take longer than [`SIGNAL_INTERVAL`].
const LONG_KERNEL_MULTIPLY_ADDS: usize = 1 << 31;
/// Problems parsed between two signal checks. More have less overhead, but delay Ctrl-C for longer.
const BATCH_YIELD_INTERVAL: usize = 1024;

/// [`run_observed`] with a copy of `solver` that has the observer. A solve on a GPU stays on this thread.
pub fn run_solver<T: Send>(
    py: Python<'_>,
    solver: &Sinkhorn<'static>,
    is_small: bool,
    task: impl FnOnce(&Sinkhorn<'_>) -> T + Send,
) -> PyResult<T> {
    run_observed(py, is_small || solver.get_device().is_gpu(), |observer| {
        task(&solver.clone().observer(observer))
    })
}

/// Runs `task` with an observer that cancels when a signal handler raises.
///
/// Work that `is_small` stays on this thread: waking the pool would cost as much as doing it.
pub fn run_observed<T: Send>(
    py: Python<'_>,
    is_small: bool,
    task: impl FnOnce(&dyn Observer) -> T + Send,
) -> PyResult<T> {
    let signals = SignalMonitor::new();
    let observer = |_: Progress| signals.poll(is_small);
    let task = || task(&observer);
    let output = if is_small {
        py.detach(task)
    } else {
        let pool = get_pool(py)?;
        py.detach(|| spawn_and_wait(pool, task, || signals.run_handlers()))
    };
    signals.into_result(output)
}

/// [`run_on_caller`], or [`run_on_pool`] for a long kernel on the CPU.
///
/// A calling thread that takes part in a kernel runs no signal handlers while it waits for the workers' last chunks.
pub fn run_kernel<T: Send>(
    py: Python<'_>,
    device: &Device,
    multiply_adds: usize,
    task: impl FnOnce(&Runtime<'_>) -> wasserkern::Result<T> + Send,
) -> PyResult<T> {
    if multiply_adds < LONG_KERNEL_MULTIPLY_ADDS || device.is_gpu() {
        run_on_caller(py, device, task)
    } else {
        run_on_pool(py, device, task)
    }
}

/// Runs `task` on this thread, with the pool's workers for its parallel loops, until a signal handler raises.
pub fn run_on_caller<T: Send>(
    py: Python<'_>,
    device: &Device,
    task: impl FnOnce(&Runtime<'_>) -> wasserkern::Result<T> + Send,
) -> PyResult<T> {
    let (signals, pool) = (SignalMonitor::new(), get_pool(py)?);
    let observer = |_: Progress| signals.poll(pool.current_thread_index().is_none());
    let output = py.detach(|| task(&Runtime::new(device.clone()).pool(pool).observer(&observer)));
    signals.into_result(output)?.map_err(|error| to_exception(&error))
}

/// Runs `task` on the pool, which the models and estimators enter anyway, until a signal handler raises.
pub fn run_on_pool<T: Send>(
    py: Python<'_>,
    device: &Device,
    task: impl FnOnce(&Runtime<'_>) -> wasserkern::Result<T> + Send,
) -> PyResult<T> {
    let pool = get_pool(py)?;
    run_observed(py, false, |observer| task(&Runtime::new(device.clone()).pool(pool).observer(observer)))?
        .map_err(|error| to_exception(&error))
}

/// Lets other Python threads and the signal handlers run, within a long loop that holds the GIL.
pub fn yield_to_python(py: Python<'_>) -> PyResult<()> {
    py.detach(|| ());
    py.check_signals()
}

/// [`yield_to_python`] once every [`BATCH_YIELD_INTERVAL`] problems of a batch.
pub fn yield_in_batch(py: Python<'_>, index: usize) -> PyResult<()> {
    if (index + 1).is_multiple_of(BATCH_YIELD_INTERVAL) { yield_to_python(py) } else { Ok(()) }
}

thread_local! {
    static DEFERRED_EXCEPTION: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Makes this thread's current call raise `exception`, from a callback that cannot return one.
pub fn defer_exception(exception: PyErr) {
    DEFERRED_EXCEPTION.set(DEFERRED_EXCEPTION.take().or(Some(exception)));
}

/// The first exception that a Python signal handler raised during a call.
struct SignalMonitor {
    raised_error: OnceLock<PyErr>,
    last_check: Mutex<Instant>,
}

impl SignalMonitor {
    fn new() -> Self {
        Self { raised_error: OnceLock::new(), last_check: Mutex::new(Instant::now()) }
    }

    /// Runs the pending signal handlers. It has an effect only on Python's main thread.
    fn run_handlers(&self) {
        if let Err(error) =
            Python::attach(|py| DEFERRED_EXCEPTION.take().map_or_else(|| py.check_signals(), Err))
        {
            self.raised_error.get_or_init(|| error);
        }
    }

    fn poll(&self, is_caller: bool) -> ControlFlow<()> {
        if is_caller {
            let mut last_check = self.last_check.lock().unwrap_or_else(PoisonError::into_inner);
            if last_check.elapsed() >= SIGNAL_INTERVAL {
                self.run_handlers();
                *last_check = Instant::now();
            }
        }
        if self.raised_error.get().is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn into_result<T>(self, output: T) -> PyResult<T> {
        self.raised_error.into_inner().or(DEFERRED_EXCEPTION.take()).map_or(Ok(output), Err)
    }
}

/// Runs `task` on the pool, and `while_waiting` on this thread at intervals.
fn spawn_and_wait<T: Send>(
    pool: &ThreadPool,
    task: impl FnOnce() -> T + Send,
    while_waiting: impl Fn(),
) -> T {
    let (sender, receiver) = mpsc::channel();
    let output = pool.in_place_scope(|scope| {
        scope.spawn(move |_| drop(sender.send(task())));
        loop {
            match receiver.recv_timeout(SIGNAL_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => while_waiting(),
                result => break result,
            }
        }
    });
    output.expect("the task sends its output unless it panics, and the scope propagates a panic")
}

/// This process's pool. A forked child has none of its parent's threads, so it starts its own.
fn get_pool(_gil: Python<'_>) -> PyResult<&'static ThreadPool> {
    // Locked only under the GIL, so never across a fork. Pools are leaked: a child cannot stop its parent's.
    static POOL: Mutex<Option<(u32, &'static ThreadPool)>> = Mutex::new(None);
    let mut cached_pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    let process_id = std::process::id();
    if let Some((owner_id, pool)) = *cached_pool
        && owner_id == process_id
    {
        return Ok(pool);
    }
    let pool = ThreadPoolBuilder::new()
        .thread_name(|index| format!("wasserkern-{index}"))
        .build()
        .map_err(|error| PyMemoryError::new_err(format!("cannot start worker threads: {error}")))?;
    Ok(cached_pool.insert((process_id, Box::leak(Box::new(pool)))).1)
}
