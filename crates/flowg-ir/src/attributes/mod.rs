//! The attributes of composites: structs that can gain a field without breaking a program or a stored file.

mod attention;
mod images;
mod layers;

pub use attention::{AttentionOperands, CachedAttention};
pub use images::{
    Conv, ConvTranspose, Coordinates, Interpolation, Padding, Pool, PoolOp, Resize, Rounding, WeightLayout, Window,
};
pub use layers::{ExpertMatMul, Fft, GroupNorm, LayerNorm, RmsNorm, Rope};

use crate::text::op::{spell_f32, spell_f64};
use crate::text::scan::Scanner;
use crate::{Dim, Precision, Real, Result, Scalar};

/// Marks an attribute that version 1 of the formats has always had.
const SPELLED: bool = true;

/// A type that an attribute can have.
pub(crate) trait Attribute: Clone {
    fn spell(&self) -> String;
    fn read(s: &mut Scanner<'_>) -> Result<Self>;

    fn map_dims(&self, _: &mut dyn FnMut(&Dim) -> Dim) -> Self {
        self.clone()
    }
}

/// A struct of attributes. One that is itself an attribute stands in parentheses.
pub(crate) trait Attributes: Clone {
    fn spell_fields(&self) -> String;
    fn read_fields(s: &mut Scanner<'_>) -> Result<Self>;
    fn map_field_dims(&self, f: &mut dyn FnMut(&Dim) -> Dim) -> Self;
}

impl<T: Attributes> Attribute for T {
    fn spell(&self) -> String {
        format!("({})", self.spell_fields())
    }

    fn read(s: &mut Scanner<'_>) -> Result<Self> {
        s.expect("(")?;
        let fields = Self::read_fields(s)?;
        s.expect(")").map(|()| fields)
    }

    fn map_dims(&self, f: &mut dyn FnMut(&Dim) -> Dim) -> Self {
        self.map_field_dims(f)
    }
}

macro_rules! displayed {
    ($read:ident: $($ty:ty),+) => {$(
        impl Attribute for $ty {
            fn spell(&self) -> String {
                self.to_string()
            }

            fn read(s: &mut Scanner<'_>) -> Result<Self> {
                s.$read()
            }
        }
    )+};
}
displayed!(flag: bool);
displayed!(integer: u32);
displayed!(keyword: Precision, Padding, WeightLayout, PoolOp, Interpolation, Coordinates, Rounding);

impl Attribute for Dim {
    fn spell(&self) -> String {
        self.to_string()
    }

    fn read(s: &mut Scanner<'_>) -> Result<Self> {
        s.dim()
    }

    fn map_dims(&self, f: &mut dyn FnMut(&Dim) -> Dim) -> Self {
        f(self)
    }
}

impl Attribute for Real {
    fn spell(&self) -> String {
        spell_f32(self.get())
    }

    fn read(s: &mut Scanner<'_>) -> Result<Self> {
        s.f32().map(Into::into)
    }
}

impl Attribute for Scalar {
    fn spell(&self) -> String {
        spell_f64(self.as_f64())
    }

    fn read(s: &mut Scanner<'_>) -> Result<Self> {
        s.f64().map(Into::into)
    }
}

impl<T: Attribute> Attribute for Vec<T> {
    fn spell(&self) -> String {
        format!("[{}]", self.iter().map(T::spell).collect::<Vec<_>>().join(", "))
    }

    fn read(s: &mut Scanner<'_>) -> Result<Self> {
        s.list(T::read)
    }

    fn map_dims(&self, f: &mut dyn FnMut(&Dim) -> Dim) -> Self {
        self.iter().map(|item| item.map_dims(f)).collect()
    }
}

/// Declares a struct of attributes with its defaults, a setter for each, and its spelling.
///
/// An absent attribute reads as its default, and a default is left out unless it is marked `=> SPELLED`. So a default
/// never changes, and a new attribute must default to what the operation did without it.
macro_rules! attributes {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $ty:ty = $default:expr $(=> $always:ident)?,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub struct $name { $($(#[$doc])* pub $field: $ty,)+ }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)+ }
            }
        }

        impl $name {
            $(
                #[doc = concat!("The same with another [`", stringify!($field), "`](#structfield.", stringify!($field), ").")]
                #[must_use]
                pub fn $field(mut self, value: impl Into<$ty>) -> Self {
                    self.$field = value.into();
                    self
                }
            )+
        }

        impl $crate::attributes::Attributes for $name {
            fn spell_fields(&self) -> String {
                let (usual, mut words) = (Self::default(), Vec::new());
                $(if self.$field != usual.$field $(|| super::$always)? {
                    words.push(format!("{}={}", stringify!($field), super::Attribute::spell(&self.$field)));
                })+
                words.join(" ")
            }

            fn read_fields(s: &mut $crate::text::scan::Scanner<'_>) -> $crate::Result<Self> {
                let mut attributes = Self::default();
                loop {
                    $(if s.eat(stringify!($field)) {
                        s.expect("=")?;
                        attributes.$field = super::Attribute::read(s)?;
                        continue;
                    })+
                    return s.no_key(stringify!($name)).map(|()| attributes);
                }
            }

            fn map_field_dims(&self, f: &mut dyn FnMut(&$crate::Dim) -> $crate::Dim) -> Self {
                Self { $($field: super::Attribute::map_dims(&self.$field, f),)+ }
            }
        }
    };
}
use attributes;
