//! The solver's vectors, in the kernels' column order and padded with zeros to whole SIMD registers.

use super::pad_len;
use crate::backend::sinkhorn::{VectorId, Vectors};
use crate::cpu::context::CpuContext;
use crate::cpu::elementwise;
use crate::cpu::scratch::ScratchBuffer;
use crate::cpu::simd::Simd;
use crate::error::Result;

pub(crate) struct PaddedVectors<'a, I> {
    simd: I,
    /// The caller's index of each column.
    column_order: Vec<usize>,
    /// The padded length of a vector.
    len: usize,
    /// All vectors, contiguously.
    values: ScratchBuffer<'a, f64>,
}

impl<'a, I: Simd> PaddedVectors<'a, I> {
    pub(super) fn new(simd: I, column_order: Vec<usize>, count: usize, cpu: CpuContext<'a>) -> Result<Self> {
        let len = pad_len::<I>(column_order.len());
        Ok(Self { simd, column_order, len, values: cpu.scratch.acquire_filled(count, len, 0.0)? })
    }

    pub(super) fn get_vector(&self, x: VectorId) -> &[f64] {
        &self.values[x * self.len..][..self.len]
    }

    /// Borrows different vectors.
    pub(super) fn get_vectors_mut<const N: usize>(&mut self, ids: [VectorId; N]) -> [&mut [f64]; N] {
        let ranges = ids.map(|id| id * self.len..(id + 1) * self.len);
        self.values.get_disjoint_mut(ranges).expect("a command names different vectors")
    }

    fn borrow_pair(&mut self, x: VectorId, y: VectorId) -> (&[f64], &mut [f64]) {
        let [x, y] = self.get_vectors_mut([x, y]);
        (x, y)
    }
}

impl<I: Simd> Vectors for PaddedVectors<'_, I> {
    fn upload(&mut self, y: VectorId, values: &[f64]) {
        self.values[y * self.len..].iter_mut().zip(&self.column_order).for_each(|(y, &j)| *y = values[j]);
    }

    fn download(&self, x: VectorId) -> Vec<f64> {
        let mut values = vec![0.0; self.column_order.len()];
        self.column_order.iter().zip(self.get_vector(x)).for_each(|(&j, &x)| values[j] = x);
        values
    }

    fn axpby(&mut self, alpha: f64, x: VectorId, beta: f64, y: VectorId) {
        let (simd, (x, y)) = (self.simd, self.borrow_pair(x, y));
        elementwise::axpby(simd, alpha, x, beta, y);
    }

    fn multiply(&mut self, x: VectorId, y: VectorId) {
        let (simd, (x, y)) = (self.simd, self.borrow_pair(x, y));
        elementwise::multiply(simd, y, x);
    }

    fn add_scalar(&mut self, value: f64, y: VectorId) {
        self.values[y * self.len..][..self.column_order.len()].iter_mut().for_each(|y| *y += value);
    }

    fn dot(&self, x: VectorId, y: VectorId) -> f64 {
        elementwise::dot(self.simd, self.get_vector(x), self.get_vector(y))
    }

    fn compute_max_abs(&self, x: VectorId) -> f64 {
        elementwise::compute_max_abs(self.simd, self.get_vector(x))
    }
}
