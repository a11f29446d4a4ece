//! The attributes of composites: structs that can gain a field without breaking a program or a stored file.

use crate::text::op::spell_f32;
use crate::text::scan::Scanner;
use crate::{Dim, Real, Result};

/// A type that an attribute can have.
pub(crate) trait Attribute: Sized {
    fn spell(&self) -> String;
    fn read(s: &mut Scanner<'_>) -> Result<Self>;
}

macro_rules! displayed {
    ($($ty:ty => $read:ident),+) => {$(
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
displayed!(bool => flag, u32 => integer, Dim => dim, crate::Precision => keyword);

impl Attribute for Real {
    fn spell(&self) -> String {
        spell_f32(self.get())
    }

    fn read(s: &mut Scanner<'_>) -> Result<Self> {
        s.f32().map(Into::into)
    }
}

impl<T: Attribute> Attribute for Vec<T> {
    fn spell(&self) -> String {
        format!("[{}]", self.iter().map(T::spell).collect::<Vec<_>>().join(", "))
    }

    fn read(s: &mut Scanner<'_>) -> Result<Self> {
        s.list(T::read)
    }
}

/// Declares a struct of attributes with its defaults, a setter for each, and its spelling.
///
/// Only what differs from its default is spelled, and an absent attribute reads as its default. So a new attribute must
/// default to what the operation did without it.
macro_rules! attributes {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $ty:ty = $default:expr,)+ }) => {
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

            pub(crate) fn spell(&self) -> String {
                let (usual, mut words) = (Self::default(), Vec::new());
                $(if self.$field != usual.$field {
                    words.push(format!("{}={}", stringify!($field), Attribute::spell(&self.$field)));
                })+
                words.join(" ")
            }

            pub(crate) fn read(s: &mut Scanner<'_>) -> Result<Self> {
                let mut attributes = Self::default();
                loop {
                    $(if s.eat(stringify!($field)) {
                        s.expect("=")?;
                        attributes.$field = Attribute::read(s)?;
                        continue;
                    })+
                    return Ok(attributes);
                }
            }
        }
    };
}

attributes! {
    /// The attributes of [`Op::Fft`](crate::Op::Fft).
    Fft {
        /// Whether the roots of unity turn the other way. Neither direction divides by the length.
        inverse: bool = false,
    }
}
