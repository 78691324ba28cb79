//! The number formats of a matrix product.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use super::matrix::{Matrix, MatrixView, View};
use crate::dtype::{Dtype, Real};
use crate::error::Error;

/// The operand format of a matrix product. Accumulators and results are f32, except under [`Self::F64`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Single precision.
    #[default]
    F32,
    /// TensorFloat-32: the range of f32, with 11 significant bits. It is faster than f32 only on a GPU.
    Tf32,
    /// bfloat16: the range of f32, with 8 significant bits. About twice as fast as f32 on a CPU with AVX-512 BF16.
    Bf16,
    /// IEEE half precision: 11 significant bits, up to 65504.
    F16,
    /// Double precision throughout.
    F64,
}

impl Precision {
    /// Every precision.
    pub const ALL: [Self; 5] = [Self::F32, Self::Tf32, Self::Bf16, Self::F16, Self::F64];

    /// The type of accumulators and results.
    pub fn dtype(self) -> Dtype {
        if self == Self::F64 { Dtype::F64 } else { Dtype::F32 }
    }

    /// Rounds `value` to this format. Reduced formats round to f32 first.
    pub(crate) fn round(self, value: f64) -> f64 {
        match self {
            Self::F32 => (value as f32).into(),
            Self::Tf32 => round_to_tf32(value as f32).into(),
            Self::Bf16 => bf16::from_f32(value as f32).into(),
            Self::F16 => f16::from_f32(value as f32).into(),
            Self::F64 => value,
        }
    }

    fn get_name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Tf32 => "tf32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F64 => "f64",
        }
    }
}

/// Clears the low 13 mantissa bits, rounding to nearest with ties to even.
#[inline(always)]
pub(crate) fn round_to_tf32(x: f32) -> f32 {
    let bits = x.to_bits();
    if x.is_nan() { x } else { f32::from_bits((bits + 0xfff + ((bits >> 13) & 1)) & !0x1fff) }
}

impl From<Dtype> for Precision {
    fn from(dtype: Dtype) -> Self {
        match dtype {
            Dtype::F32 => Self::F32,
            Dtype::F64 => Self::F64,
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.get_name())
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Error::parse_choice("precision", text, Self::ALL, Self::get_name)
    }
}

/// An operand of a matrix product: a [`View`], or a view of 16-bit floats.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Operand<'a> {
    /// f32 or f64.
    Real(View<'a>),
    /// bfloat16.
    Bf16(MatrixView<'a, bf16>),
    /// IEEE half precision.
    F16(MatrixView<'a, f16>),
}

/// Evaluates `$body` with `$view` bound to the view inside an [`Operand`].
macro_rules! with_operand {
    ($operand:expr, $view:ident => $body:expr) => {
        match $operand {
            Operand::Real($view) => $body,
            Operand::Bf16($view) => $body,
            Operand::F16($view) => $body,
        }
    };
}

impl Operand<'_> {
    /// Rows and columns.
    pub fn shape(&self) -> (usize, usize) {
        with_operand!(self, view => (view.rows(), view.cols()))
    }

    /// The transpose, without a copy.
    pub fn transposed(self) -> Self {
        with_operand!(self, view => view.transposed().into())
    }

    /// The format in which the elements are stored.
    pub(crate) fn get_precision(&self) -> Precision {
        match self {
            Self::Real(view) => view.dtype().into(),
            Self::Bf16(_) => Precision::Bf16,
            Self::F16(_) => Precision::F16,
        }
    }

    pub(crate) fn is_on_device(&self) -> bool {
        with_operand!(self, view => view.is_on_device())
    }

    #[allow(clippy::useless_conversion, reason = "Operand::Real already returns f64")]
    pub(crate) fn get(&self, i: usize, j: usize) -> f64 {
        with_operand!(self, view => view.get(i, j).into())
    }

    /// Fails with the index of the first entry that is not finite once rounded to `precision`.
    pub(crate) fn check_finite(&self, name: &'static str, precision: Precision) -> Result<(), Error> {
        let (rows, cols) = self.shape();
        let mut indices = (0..rows).flat_map(|i| (0..cols).map(move |j| (i, j)));
        indices.find(|&(i, j)| !precision.round(self.get(i, j)).is_finite()).map_or(Ok(()), |(i, j)| {
            Err(Error::at_entry(
                name,
                i,
                j,
                format!("is {:e}; it must be finite in {precision}", self.get(i, j)),
            ))
        })
    }
}

impl<'a> From<View<'a>> for Operand<'a> {
    fn from(view: View<'a>) -> Self {
        Self::Real(view)
    }
}

impl<'a, T: Real> From<MatrixView<'a, T>> for Operand<'a> {
    fn from(view: MatrixView<'a, T>) -> Self {
        Self::Real(view.into())
    }
}

impl<'a> From<MatrixView<'a, bf16>> for Operand<'a> {
    fn from(view: MatrixView<'a, bf16>) -> Self {
        Self::Bf16(view)
    }
}

impl<'a> From<MatrixView<'a, f16>> for Operand<'a> {
    fn from(view: MatrixView<'a, f16>) -> Self {
        Self::F16(view)
    }
}

impl<'a, T: Copy> From<&'a Matrix<T>> for Operand<'a>
where
    MatrixView<'a, T>: Into<Self>,
{
    fn from(matrix: &'a Matrix<T>) -> Self {
        matrix.view().into()
    }
}
