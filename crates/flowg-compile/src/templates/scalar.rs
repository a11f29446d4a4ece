//! The IR's elementwise operations on registers, with the corner cases that shader languages leave undefined.

use flowg_ir::{BinaryOp, Combiner, CompareOp, DType, Op, ReduceOp, Scalar, UnaryOp};

use super::{double, trig};
use crate::kernel::{Binary, Builder, Elem, Index, Ty, Unary, Val, View, register};

pub(super) fn zero(k: &Builder, dtype: DType) -> Val<'_> {
    if dtype.is_float() { k.float(register(dtype), 0.0) } else { k.constant(register(dtype), 0) }
}

pub(super) fn literal(k: &Builder, number: Scalar, dtype: DType) -> Val<'_> {
    match dtype {
        DType::Bool => k.constant(Ty::BOOL, (number.as_f64() != 0.0).into()),
        DType::F16 => k.f32(half::f16::from_f64(number.as_f64()).into()),
        DType::BF16 => k.f32(half::bf16::from_f64(number.as_f64()).into()),
        DType::F32 | DType::F64 => k.float(register(dtype), number.as_f64()),
        _ => narrow(k.integer(register(dtype), number.as_i64()), dtype),
    }
}

/// Rounds or wraps a register to what `dtype` holds.
pub(super) fn narrow(value: Val<'_>, dtype: DType) -> Val<'_> {
    match dtype {
        DType::F16 => value.through_a_half(),
        _ if dtype.bytes() >= 4 || dtype == DType::Bool => value,
        _ => value.encode(dtype).decode(dtype, value.k.index(0)),
    }
}

pub(super) fn cast(value: Val<'_>, to: DType) -> Val<'_> {
    let (k, ty) = (value.k, register(to));
    if value.ty() == Ty::BOOL {
        value.select(literal(k, Scalar::Int(1), to), zero(k, to))
    } else if to == DType::Bool {
        value.ne(0)
    } else if value.is_float() && !to.is_float() {
        let (least, greatest) = to.range().into_inner();
        let end = (greatest + 1) as f64;
        let last = if value.ty() == Ty::F64 { end.next_down() } else { (end as f32).next_down().into() };
        let inside = value.max(least as f64).min(last).convert(ty);
        let saturated = value.lt(end).select(inside, k.integer(ty, greatest as i64));
        value.is_nan().select(zero(k, to), saturated)
    } else {
        narrow(value.convert(ty), to)
    }
}

/// The running total of a reduction or scan. Truth values travel as 0 and 1, which workgroup memory can hold.
pub(super) struct Fold<'k> {
    op: BinaryOp,
    dtype: DType,
    pub(super) identity: Val<'k>,
}

impl<'k> Fold<'k> {
    pub(super) fn new(k: &'k Builder, op: ReduceOp, dtype: DType) -> Self {
        let (op, identity) = (op.step(), op.identity(dtype));
        Self { op, dtype, identity: literal(k, identity, if dtype == DType::Bool { DType::U32 } else { dtype }) }
    }

    pub(super) fn enter(&self, element: Val<'k>) -> Val<'k> {
        if self.dtype == DType::Bool { cast(element, DType::U32) } else { element }
    }

    pub(super) fn combine(&self, a: Val<'k>, b: Val<'k>) -> Val<'k> {
        binary(self.op, a, b, 32)
    }

    pub(super) fn leave(&self, total: Val<'k>) -> Val<'k> {
        if self.dtype == DType::Bool { total.ne(0) } else { total }
    }
}

/// `op` on elements, the first of which has type `from`.
pub(super) fn apply<'k>(op: &Op, x: &[Val<'k>], from: DType, to: DType) -> Val<'k> {
    match op {
        Op::Unary(op) => narrow(unary(*op, x[0]), to),
        Op::Binary(op) => narrow(binary(*op, x[0], x[1], 8 * from.bytes() as u32), to),
        Op::Compare(op) => compare(*op, x[0], x[1]),
        Op::Select => x[0].select(x[1], x[2]),
        Op::Cast(_) => cast(x[0], to),
        Op::Bitcast(_) if to.bytes() == 8 => x[0].bits(register(to)),
        Op::Bitcast(_) => x[0].encode(from).decode(to, x[0].k.index(0)),
        Op::Silu => narrow(x[0] * sigmoid(x[0]), to),
        _ => unreachable!("{op:?} is refused or claimed before any kernel is written"),
    }
}

pub(super) fn combine<'k>(combiner: Combiner, old: Val<'k>, new: Val<'k>) -> Val<'k> {
    combiner.step().map_or(new, |op| binary(op, old, new, 32))
}

/// Merges an update into an element of a buffer, indivisibly.
pub(super) fn merge<'k>(view: View<'k>, combiner: Combiner, position: Index<'k>, new: Val<'k>) {
    match (combiner, view.dtype) {
        (Combiner::Replace, _) => view.set(&[(position, new)]),
        (Combiner::Add, DType::I32 | DType::U32) => _ = view.add(position, new),
        (Combiner::Add, DType::I64 | DType::U64) => view.add_wide(position, new),
        _ => _ = view.update(position, |old| combine(combiner, old, new)),
    }
}

fn sigmoid(x: Val<'_>) -> Val<'_> {
    x.splat(1.0) / (unary(UnaryOp::Exp, -x) + 1.0)
}

/// From a minimax fit of `log2(1 - erf(t)) / t` up to 4, good to 7e-8 before rounding.
fn erf(x: Val<'_>) -> Val<'_> {
    const FIT: [f32; 7] =
        [9.473_362e-5, -4.240_317_5e-4, -2.400_548_4e-3, 0.029_577_048, -0.149_042_8, -0.918_305_3, -1.627_916_2];
    let t = x.abs().min(4.0);
    let exponent = t * FIT[1..].iter().fold(x.splat(FIT[0]), |sum, &term| sum.mul_add(t, term));
    let magnitude = x.splat(1.0) - exponent.exp2();
    let near_zero = x * odd_series(x, [std::f32::consts::FRAC_2_SQRT_PI, -0.376_126_4, 0.112_837_92]);
    x.abs().gt(0.1).select(x.lt(0.0).select(-magnitude, magnitude), near_zero)
}

/// The first terms of an odd function's series, over `x`. Near zero, formulas with an exponential cancel to noise.
fn odd_series(x: Val<'_>, [a, b, c]: [f32; 3]) -> Val<'_> {
    (x * x).mul_add(c, b).mul_add(x * x, a)
}

pub(super) fn tanh(x: Val<'_>) -> Val<'_> {
    // Some devices divide exponentials that have overflowed.
    let far = x.max(-10.0).min(10.0).unary(Unary::Tanh);
    x.abs().gt(0.1).select(far, x * odd_series(x, [1.0, -1.0 / 3.0, 2.0 / 15.0]))
}

fn unary(op: UnaryOp, x: Val<'_>) -> Val<'_> {
    let is_double = x.ty() == Ty::F64;
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs if x.ty().is_unsigned() => x,
        UnaryOp::Abs => x.abs(),
        UnaryOp::Not => !x,
        UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round if !x.is_float() => x,
        UnaryOp::Floor => x.unary(Unary::Floor),
        UnaryOp::Ceil => x.unary(Unary::Ceil),
        UnaryOp::Round if is_double => double::round(x),
        UnaryOp::Round => x.unary(Unary::RoundEven),
        UnaryOp::Exp if is_double => double::exp(x),
        UnaryOp::Log if is_double => double::log(x),
        UnaryOp::Sqrt if is_double => double::sqrt(x),
        UnaryOp::Rsqrt if is_double => float_quotient(x.splat(1.0), double::sqrt(x)),
        UnaryOp::Tanh if is_double => double::tanh(x),
        UnaryOp::Erf if is_double => double::erf(x),
        UnaryOp::Exp => x.unary(Unary::Exp),
        UnaryOp::Log => x.unary(Unary::Log),
        UnaryOp::Sqrt => x.unary(Unary::Sqrt),
        UnaryOp::Rsqrt => x.unary(Unary::Rsqrt),
        UnaryOp::Sin => trig::sin(x),
        UnaryOp::Cos => trig::cos(x),
        UnaryOp::Tanh => tanh(x),
        UnaryOp::Erf => erf(x),
        UnaryOp::Sigmoid => sigmoid(x),
        _ => unreachable!("{op:?} is not an operation of this version of the IR"),
    }
}

fn unsigned(x: Val<'_>) -> Val<'_> {
    x.bits(Ty::Vector(Elem::U32, x.ty().lanes()))
}

fn divide<'k>(a: Val<'k>, b: Val<'k>) -> Val<'k> {
    if a.ty().is_unsigned() {
        return b.eq(0).select(b, a / b.max(1));
    }
    // On magnitudes, since the least integer over -1 is undefined.
    let magnitude = divide(unsigned(a.abs()), unsigned(b.abs())).bits(a.ty());
    (a ^ b).lt(0).select(-magnitude, magnitude)
}

/// The quotient, rounded as IEEE 754 says. A device's own may be a few units off, which moves a tie when it is quantized.
fn float_quotient<'k>(a: Val<'k>, b: Val<'k>) -> Val<'k> {
    let rough = a / b;
    let rest = double::remainder(a, rough, b);
    // Where any of the three is tiny, a part of the remainder may have been flushed.
    let least = if a.ty() == Ty::F64 { 1e-280 } else { 1e-28 };
    let is_exact = a.abs().min(b.abs()).min(rough.abs()).gt(least) & rest.abs().gt(0.0) & rest.abs().lt(f32::INFINITY);
    is_exact.select((rest / b).mul_add(1.0, rough), rough)
}

fn float_power<'k>(base: Val<'k>, exponent: Val<'k>) -> Val<'k> {
    let (one, size) = (base.splat(1.0), base.abs());
    let is_whole = |x: Val<'k>| x.unary(Unary::Floor).eq(x);
    // By squaring, the powers that a float holds exactly come out exactly.
    let bits = exponent.abs().min(63.0).convert(Ty::U32);
    let square_in = |(power, square): (Val<'k>, Val<'k>), bit: u32| {
        ((bits & 1 << bit).eq(0).select(power, power * square), square * square)
    };
    let by_squaring = (0..6).fold((one, exponent.lt(0.0).select(one / size, size)), square_in).0;
    let extreme = size.lt(1.0).eq(exponent.lt(0.0)).select(base.splat(f32::INFINITY), 0.0);
    let power = if size.ty() == Ty::F64 { double::pow(size, exponent) } else { size.binary(Binary::Pow, exponent) };
    let general = (size.eq(0.0) | size.eq(f32::INFINITY) | exponent.abs().eq(f32::INFINITY)).select(extreme, power);
    let magnitude =
        size.eq(1.0).select(one, (is_whole(exponent) & exponent.abs().lt(64.0)).select(by_squaring, general));
    let flips = base.has_sign() & is_whole(exponent) & !is_whole(exponent * 0.5);
    let undefined = base.is_nan() | exponent.is_nan() | base.lt(0.0) & size.lt(f32::INFINITY) & !is_whole(exponent);
    (exponent.eq(0.0) | base.eq(1.0))
        .select(one, undefined.select(base.splat(f32::NAN), flips.select(-magnitude, magnitude)))
}

fn integer_power<'k>(base: Val<'k>, exponent: Val<'k>) -> Val<'k> {
    let k = base.k;
    let (power, square, bits) = (k.var(base.splat(1)), k.var(base), k.var(unsigned(exponent)));
    k.repeat_while(
        || bits.get().ne(0),
        || {
            power.update(|power| (bits.get() & 1).eq(0).select(power, power * square.get()));
            square.update(|square| square * square);
            bits.update(|bits| bits >> 1);
        },
    );
    // Only 1 and -1 have whole powers with a negative exponent.
    (exponent.lt(0) & base.abs().ne(1)).select(base.splat(0), power.get())
}

fn binary<'k>(op: BinaryOp, a: Val<'k>, b: Val<'k>, width: u32) -> Val<'k> {
    let unless_nan =
        |result: Val<'k>| if a.is_float() { (a.is_nan() | b.is_nan()).select(a + b, result) } else { result };
    match op {
        BinaryOp::Min | BinaryOp::Mul if a.ty() == Ty::BOOL => a & b,
        BinaryOp::Max | BinaryOp::Add if a.ty() == Ty::BOOL => a | b,
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div if a.is_float() => float_quotient(a, b),
        BinaryOp::Div => divide(a, b),
        BinaryOp::Rem if a.is_float() => float_remainder(a, b),
        BinaryOp::Rem => b.eq(0).select(b, a - divide(a, b) * b),
        BinaryOp::Pow if a.is_float() => float_power(a, b),
        BinaryOp::Pow => integer_power(a, b),
        BinaryOp::Min => unless_nan(a.min(b)),
        BinaryOp::Max => unless_nan(a.max(b)),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::Shl => a << (b & (width - 1)),
        BinaryOp::Shr => a >> (b & (width - 1)),
        _ => unreachable!("{op:?} is not an operation of this version of the IR"),
    }
}

/// The exact remainder, by long division: a rounded quotient would be wrong by a whole divisor near its multiples.
fn float_remainder<'k>(a: Val<'k>, b: Val<'k>) -> Val<'k> {
    let (k, divisor) = (a.k, b.abs());
    let defined = a.abs().lt(f32::INFINITY) & divisor.gt(0.0);
    let rest = k.var(defined.select(a.abs(), f32::NAN));
    let (bits, stored) = if a.ty() == Ty::F64 { (Ty::U64, 52) } else { (Ty::U32, 23) };
    let exponent = |x: Val<'k>| x.bits(bits) >> stored << stored;
    k.repeat_while(
        || divisor.le(rest.get()) & exponent(divisor).ne(0),
        || {
            let aligned = (divisor.bits(bits) - exponent(divisor) + exponent(rest.get())).bits(a.ty());
            rest.update(|rest| rest - aligned.le(rest).select(aligned, aligned * 0.5));
        },
    );
    a.lt(0.0).select(-rest.get(), rest.get())
}

pub(super) fn compare<'k>(op: CompareOp, a: Val<'k>, b: Val<'k>) -> Val<'k> {
    let [a, b] = [a, b].map(|x| if x.ty() == Ty::BOOL { x.select(x.k.u32(1), 0) } else { x });
    match op {
        CompareOp::Eq => a.eq(b),
        CompareOp::Ne => a.ne(b),
        CompareOp::Lt => a.lt(b),
        CompareOp::Le => a.le(b),
        CompareOp::Gt => b.lt(a),
        CompareOp::Ge => b.le(a),
        _ => unreachable!("{op:?} is not an operation of this version of the IR"),
    }
}
