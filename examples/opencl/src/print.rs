//! The Kernel IR as OpenCL C. `Target::minimal()` leaves out subgroups, matrix tiles, f16 and f64.

use flowg_compile::kernel::{Atomic, Binary, Builtin, Elem, Expr, Id, Kernel, Memory, Stmt, Ty, Unary};

pub const PRELUDE: &str = "\
uint pack_halves(float2 x) { uint word; vstore_half2_rte(x, 0, (half*)&word); return word; }
float2 unpack_halves(uint word) { return vload_half2(0, (half*)&word); }
";

/// A truth value is an `int`, which is what comparisons give.
fn name(ty: Ty) -> String {
    let elem = match ty.elem() {
        Elem::U32 => "uint",
        Elem::I32 | Elem::Bool => "int",
        Elem::F32 => "float",
        other => unreachable!("the target has no {other:?}"),
    };
    if ty.lanes() == 1 { elem.into() } else { format!("{elem}{}", ty.lanes()) }
}

fn v(id: Id) -> String {
    format!("v{}", id.0)
}

fn element(memory: Memory, index: Id, ty: Ty) -> String {
    match memory {
        Memory::Buffer(buffer) => format!("((global {}*)buffer{buffer})[{}]", name(ty), v(index)),
        Memory::Shared(array) => format!("shared{array}[{}]", v(index)),
        Memory::Table(table) => format!("as_float(table{table}[{}])", v(index)),
    }
}

pub fn kernel(kernel: &Kernel, label: &str) -> String {
    let buffers = (0..kernel.buffers.len()).map(|number| format!("global uint* buffer{number}"));
    let arguments: Vec<_> = buffers.chain((0..kernel.scalars).map(|number| format!("uint scalar{number}"))).collect();
    let mut text = format!("\nkernel void {label}({}) {{\n", arguments.join(", "));
    for (number, &(ty, len)) in kernel.shared.iter().enumerate() {
        text += &format!("  local {} shared{number}[{len}];\n", name(ty));
    }
    for (number, table) in kernel.tables.iter().enumerate() {
        let words: Vec<_> = table.iter().map(|word| format!("{word}u")).collect();
        text += &format!("  const uint table{number}[] = {{{}}};\n", words.join(", "));
    }
    for (number, &ty) in kernel.variables.iter().enumerate() {
        text += &format!("  {} var{number};\n", name(ty));
    }
    text + &block(kernel, &kernel.body, 1) + "}\n"
}

fn block(k: &Kernel, statements: &[Stmt], depth: usize) -> String {
    let (indent, ty) = ("  ".repeat(depth), |id: &Id| k.types[id.0 as usize]);
    let inner = |statements: &[Stmt]| block(k, statements, depth + 1);
    let statement = |stmt: &Stmt| match stmt {
        Stmt::Let(id, expr) => format!("{} {} = {};", name(ty(id)), v(*id), expression(k, ty(id), expr)),
        Stmt::Set(variable, value) => format!("var{variable} = {};", v(*value)),
        Stmt::Store(memory, index, value) => format!("{} = {};", element(*memory, *index, ty(value)), v(*value)),
        Stmt::If(condition, body) => format!("if ({}) {{\n{}{indent}}}", v(*condition), inner(body)),
        Stmt::While { head, condition, body } => {
            format!("for (;;) {{\n{}{indent}  if (!{}) break;\n{}{indent}}}", inner(head), v(*condition), inner(body))
        }
        Stmt::Barrier(_) => "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);".into(),
        other => unreachable!("the target has no {other:?}"),
    };
    statements.iter().map(|stmt| format!("{indent}{}\n", statement(stmt))).collect()
}

fn expression(k: &Kernel, ty: Ty, expr: &Expr) -> String {
    let (to, elem_of) = (name(ty), |id: Id| k.types[id.0 as usize].elem());
    let atomic = |op, place: String, value| match op {
        Atomic::Add => format!("atomic_add(&{place}, {})", v(value)),
        Atomic::ReplaceIf(expected) => format!("atomic_cmpxchg(&{place}, {}, {})", v(expected), v(value)),
    };
    match *expr {
        Expr::Constant(bits) => format!("as_{to}(({})({bits}u))", name(Ty::Vector(Elem::U32, ty.lanes()))),
        Expr::Builtin(Builtin::Thread | Builtin::Subgroup) => "get_local_id(0)".into(),
        Expr::Builtin(Builtin::Lane) => "0".into(),
        Expr::Builtin(Builtin::Group(axis)) => format!("get_group_id({axis})"),
        Expr::Argument(number) => format!("scalar{number}"),
        Expr::Unary(op, a) => unary(op, &to, elem_of(a), v(a)),
        Expr::Binary(op, a, b) => binary(op, elem_of(a), v(a), v(b)),
        Expr::MulAdd(a, b, c) => format!("fma({}, {}, {})", v(a), v(b), v(c)),
        Expr::Select(condition, a, b) => format!("{} ? {} : {}", v(condition), v(a), v(b)),
        Expr::Compose(ref parts) => format!("({to})({})", Vec::from_iter(parts.iter().map(|&id| v(id))).join(", ")),
        Expr::Extract(a, lane) => format!("{}.s{lane}", v(a)),
        Expr::Get(variable) => format!("var{variable}"),
        Expr::Load(memory, index) => element(memory, index, ty),
        Expr::Atomic(op, buffer, index, value) => atomic(op, element(Memory::Buffer(buffer), index, ty), value),
        Expr::SharedAtomic(op, array, index, value) => atomic(op, element(Memory::Shared(array), index, ty), value),
        ref other => unreachable!("the target has no {other:?}"),
    }
}

fn unary(op: Unary, to: &str, from: Elem, a: String) -> String {
    let function = match op {
        Unary::Neg => "-".into(),
        Unary::Not => if from == Elem::Bool { "!" } else { "~" }.into(),
        Unary::Abs if from == Elem::F32 => "fabs".into(),
        Unary::Abs => return format!("as_{to}(abs({a}))"),
        Unary::RoundEven => "rint".into(),
        Unary::CountOnes => "popcount".into(),
        Unary::Convert => format!("convert_{to}"),
        Unary::Bitcast => format!("as_{to}"),
        Unary::PackHalves => "pack_halves".into(),
        Unary::UnpackHalves => "unpack_halves".into(),
        // The rest have the same names in both languages.
        other => format!("{other:?}").to_lowercase(),
    };
    format!("{function}({a})")
}

fn binary(op: Binary, from: Elem, a: String, b: String) -> String {
    let operator = match op {
        Binary::Min | Binary::Max | Binary::Pow => return format!("{}({a}, {b})", format!("{op:?}").to_lowercase()),
        // C leaves signed overflow undefined, and the Kernel IR wraps.
        Binary::Add | Binary::Sub | Binary::Mul if from == Elem::I32 => {
            return format!("as_int({})", binary(op, Elem::U32, format!("as_uint({a})"), format!("as_uint({b})")));
        }
        Binary::Add => "+",
        Binary::Sub => "-",
        Binary::Mul => "*",
        Binary::Div => "/",
        Binary::Rem => "%",
        Binary::And => "&",
        Binary::Or => "|",
        Binary::Xor => "^",
        Binary::Shl => "<<",
        Binary::Shr => ">>",
        Binary::Eq => "==",
        Binary::Ne => "!=",
        Binary::Lt => "<",
        Binary::Le => "<=",
        Binary::DotBytes | Binary::PickBytes => unreachable!("the target has no instructions on packed bytes"),
    };
    format!("{a} {operator} {b}")
}
