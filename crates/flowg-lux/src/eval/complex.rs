//! Complex numbers, which are pairs of arrays to the IR. `std/_complex.lux` has their arithmetic.

use flowg_ir::DType;

use super::Evaluator;
use crate::array_ops::ArrayOps;
use crate::fault::{Fault, Result, fail};
use crate::syntax::tree::{Function, Sign, Subscript};
use crate::value::Val;

/// The name of each complex type, and the type of its parts.
pub(crate) const COMPLEX_TYPES: [(&str, DType); 2] = [("c64", DType::F32), ("c128", DType::F64)];

/// Each operator, and the function that stands for it.
const OPERATORS: [(&str, &str); 8] = [
    ("+", "add"),
    ("-", "subtract"),
    ("*", "multiply"),
    ("/", "divide"),
    ("**", "power"),
    ("@", "matmul"),
    ("==", "equal"),
    ("!=", "unequal"),
];

/// The standard modules whose formulas hold for real numbers alone.
const REAL_MODULES: [&str; 10] =
    ["geometry", "graph", "image", "interpolate", "ml", "nn", "series", "sparse", "special", "stats"];

pub(super) fn type_name(parts: DType) -> &'static str {
    COMPLEX_TYPES[usize::from(parts == DType::F64)].0
}

impl Evaluator {
    /// The real and the imaginary part of any number, array or list.
    pub(crate) fn parts(&mut self, value: &Val) -> Result<[Val; 2]> {
        match (value.as_complex(), value.items()) {
            (Some(parts), _) => Ok([parts[0].clone(), parts[1].clone()]),
            (_, Some(items)) if value.is_complex() => {
                let parts = items.iter().map(|item| self.parts(item)).collect::<Result<Vec<_>>>()?;
                let [real, imaginary] = [0, 1].map(|part| Val::list(parts.iter().map(|both| both[part].clone())));
                self.complex(&real?, &imaginary?).and_then(|whole| self.parts(&whole))
            }
            _ if value.is_weak() => Ok([value.clone(), Val::int(0)]),
            _ if value.is_numeric() => Ok([value.clone(), self.call_library("zeros_like", [value.clone()])?]),
            _ => Err(self.expected("an array or a number", value)),
        }
    }

    pub(crate) fn complex(&mut self, real: &Val, imaginary: &Val) -> Result<Val> {
        if let Some(plain) = real.as_f64().zip(imaginary.as_f64()) {
            return Val::complex([Val::Float(plain.0), Val::Float(plain.1)]);
        }
        let parts = [self.numbers(real)?, self.numbers(imaginary)?];
        let dtype = self.promote(&[parts[0].clone(), parts[1].clone(), Val::Float(0.0)])?.0;
        self.complex_of(&parts, if dtype == DType::F64 { dtype } else { DType::F32 })
    }

    pub(super) fn complex_of(&mut self, parts: &[Val; 2], dtype: DType) -> Result<Val> {
        let ids = [self.converted(&parts[0], dtype)?, self.converted(&parts[1], dtype)?];
        let ids = self.trace.broadcast_together(&ids)?;
        Val::complex([ids[0].into(), ids[1].into()])
    }

    /// What the library's version of a built-in function gives, if an argument is complex and there is one.
    pub(super) fn on_complex(&mut self, function: &str, arguments: &[Val]) -> Result<Option<Val>> {
        if !arguments.iter().any(Val::is_complex) {
            return Ok(None);
        }
        let version = self.library("_complex")?.own(&format!("of_{function}"));
        version.map(|version| self.apply(&version.get(), arguments.iter().cloned())).transpose()
    }

    /// Refuses a complex argument for a function of the library that would give a wrong number.
    pub(super) fn check_real(&self, function: &Function, argument: &Val) -> Result<()> {
        let module = || self.files.get(function.span.file).name.trim_end_matches(".lux");
        if argument.is_complex() && self.files.is_library(function.span) && REAL_MODULES.contains(&module()) {
            return Err(self.expected("an array", argument));
        }
        Ok(())
    }

    pub(super) fn complex_operator(&mut self, sign: &str, operands: [Val; 2]) -> Result<Val> {
        match OPERATORS.iter().find(|(own, _)| *own == sign) {
            Some((_, function)) => Ok(self.on_complex(function, &operands)?.expect("each operator has its function")),
            None => {
                Err(Fault::new(format!("`{sign}` takes no complex numbers")).help("`abs` and `real` give real ones"))
            }
        }
    }

    /// A complex array with some elements replaced or updated.
    pub(super) fn put_complex(
        &mut self,
        old: &Val,
        subscripts: &[Subscript<Val>],
        sign: Option<Sign>,
        value: &Val,
        is_shared: bool,
    ) -> Result<Val> {
        let (sign, value) = match sign {
            None | Some("+" | "-") => (sign, value.clone()),
            Some(sign) if is_shared => fail!("a map updates complex numbers with `=`, `+=` and `-=`, not `{sign}=`"),
            Some(sign) => {
                // Updates that meet in one element would not all count.
                let target = self.parts(old).and_then(|[real, _]| self.raw(&real))?;
                if self.picks(target, subscripts).map(|picks| self.may_meet(&picks))? {
                    fail!("complex numbers at an array of indices are updated with `=`, `+=` and `-=`, not `{sign}=`");
                }
                (None, self.index(old, subscripts).and_then(|part| self.binary(sign, &part, value))?)
            }
        };
        let ([real, imaginary], new) = (self.parts(old)?, self.parts(&value)?);
        Val::complex([
            self.put(&real, subscripts, sign, &new[0], is_shared)?,
            self.put(&imaginary, subscripts, sign, &new[1], is_shared)?,
        ])
    }
}
