//! Rust mirrors of the kernels' structs and enums, and the `static_assert`s that tie the two languages together.
//!
//! Each macro defines a `LAYOUT`. [`modules`](super::modules) appends its assertions to the kernel file that defines
//! the type, so a mismatch fails to compile. A `LAYOUT` that no file lists is a dead-code warning.

/// A struct from `mirror_struct!`. Only these can be kernel arguments.
pub(super) trait MirrorStruct: bytemuck::Pod {}

pub(super) struct FieldLayout {
    pub name: &'static str,
    pub type_name: &'static str,
    pub offset: usize,
    pub size: usize,
}

/// What the CUDA type of the same name must match.
pub(super) enum TypeLayout {
    Struct {
        name: &'static str,
        size: usize,
        fields: &'static [FieldLayout],
    },
    /// The Rust variant `MulAdd` is the enumerator `MUL_ADD`.
    Enum {
        name: &'static str,
        variants: &'static [(&'static str, usize)],
    },
}

impl TypeLayout {
    /// CUDA C++ source with one `static_assert` on each line.
    pub fn format_assertions(&self) -> String {
        let mut source = String::new();
        let mut assert_equal = |subject: String, expression: String, expected: usize| {
            source += &format!(
                "static_assert({expression} == {expected}, \"{subject} is {expected} in src/cuda\");\n"
            );
        };
        match *self {
            Self::Struct { name, size, fields } => {
                assert_equal(format!("the size of {name}"), format!("sizeof({name})"), size);
                for &FieldLayout { name: field, type_name, offset, size } in fields {
                    let path = format!("{name}::{field}");
                    let is_double = format!("IS_DOUBLE<decltype({path})>");
                    assert_equal(
                        format!("the offset of {path}"),
                        format!("OFFSET_OF({name}, {field})"),
                        offset,
                    );
                    assert_equal(format!("the size of {path}"), format!("sizeof({path})"), size);
                    assert_equal(is_double.clone(), is_double, type_name.contains("f64").into());
                }
            }
            Self::Enum { name, variants } => {
                for &(variant, value) in variants {
                    let path = format!("{name}::{}", to_upper_snake_case(variant));
                    assert_equal(format!("the value of {path}"), path, value);
                }
            }
        }
        source
    }
}

fn to_upper_snake_case(name: &str) -> String {
    let (mut converted, mut follows_lowercase) = (String::new(), false);
    for character in name.chars() {
        if follows_lowercase && character.is_ascii_uppercase() {
            converted.push('_');
        }
        converted.push(character.to_ascii_uppercase());
        follows_lowercase = character.is_ascii_lowercase();
    }
    converted
}

/// The [`TypeLayout`] of a `#[repr(C)]` struct, which has the same name in the kernels.
macro_rules! struct_layout {
    ($name:ident { $($field:ident: $type:ty),* }) => {
        $crate::cuda::mirror::TypeLayout::Struct {
            name: stringify!($name),
            size: size_of::<$name>(),
            fields: &[$($crate::cuda::mirror::FieldLayout {
                name: stringify!($field),
                type_name: stringify!($type),
                offset: std::mem::offset_of!($name, $field),
                size: size_of::<$type>(),
            }),*],
        }
    };
}

/// Declares the `#[repr(C)]` mirror of a kernel struct. The names of the struct and its fields must match.
macro_rules! mirror_struct {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($field_visibility:vis $field:ident: $type:ty),* $(,)?
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        $visibility struct $name { $($field_visibility $field: $type),* }

        impl $crate::cuda::mirror::MirrorStruct for $name {}

        impl $name {
            pub const LAYOUT: $crate::cuda::mirror::TypeLayout = struct_layout!($name { $($field: $type),* });
        }
    };
}

/// The [`TypeLayout`] of the fieldless enum `$enum`, which is `$name` in the kernels. Every variant must be listed.
macro_rules! enum_layout {
    ($name:ident, $enum:ident { $($variant:ident),* $(,)? }) => {{
        let _check_exhaustive = |value: $enum| match value { $($enum::$variant)|* => () };
        $crate::cuda::mirror::TypeLayout::Enum {
            name: stringify!($name),
            variants: &[$((stringify!($variant), $enum::$variant as usize)),*],
        }
    }};
}

/// Declares the mirror of a kernel enum, as an integer that a mirror struct can hold. The first variant is the default.
macro_rules! mirror_enum {
    ($(#[$meta:meta])* $visibility:vis enum $name:ident { $($variant:ident),* $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(transparent)]
        $visibility struct $name(u64);

        const _: () = {
            enum Discriminant { $($variant),* }

            #[allow(non_upper_case_globals, dead_code, reason = "the constants stand for enum variants")]
            impl $name { $(pub const $variant: Self = Self(Discriminant::$variant as u64);)* }

            impl $name {
                pub const LAYOUT: $crate::cuda::mirror::TypeLayout =
                    enum_layout!($name, Discriminant { $($variant),* });
            }
        };
    };
}
