//! The Kernel IR: structured GPU code in SSA form, which printers turn into a shader language.
//!
//! Registers hold 32-bit numbers, f64, truth values, short vectors and matrix tiles. Buffers are arrays of 32-bit words,
//! so narrower element types and 64-bit integers need no device feature: kernels pack and unpack them.
//!
//! A [`Kernel`] prints as text, and [`Kernel::verify`] checks its rules. The enums here gain variants as templates
//! need them; a kernel uses none that its [`Target`](crate::Target) does not list.

mod build;
mod copy;
mod fold;
mod index;
mod lanes;
mod pack;
mod prune;
mod text;
mod value;
mod verify;
mod view;
mod wide;

pub(crate) use build::{Builder, Shared, Var};
pub(crate) use index::Index;
pub(crate) use value::Val;
pub(crate) use view::{View, register};

pub use verify::Invalid;

#[doc(hidden)]
pub use crate::foreign::Foreign;

/// One compute shader.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Kernel {
    /// Invocations in a workgroup, along x.
    pub threads: u32,
    /// How many of its workgroups should fit on a compute unit at once, which bounds its registers; 0 for any number.
    pub resident: u32,
    /// The buffer arguments.
    pub buffers: Vec<Access>,
    /// How many `u32` arguments follow the buffers.
    pub scalars: usize,
    /// Workgroup arrays: element type and length.
    pub shared: Vec<(Ty, u32)>,
    /// Constant arrays of `f32`, as bits.
    pub tables: Vec<Vec<u32>>,
    /// The type of each mutable variable.
    pub variables: Vec<Ty>,
    /// The type of each [`Id`].
    pub types: Vec<Ty>,
    /// The code.
    pub body: Vec<Stmt>,
    /// A custom operation's own code, which stands in for all of that.
    pub foreign: Option<std::sync::Arc<Foreign>>,
}

/// How a kernel uses a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Nothing ever writes it, so the kernel may read it while the dispatch before it still runs.
    Constant,
    /// Nothing writes it while the kernel runs.
    Read,
    /// The kernel writes it.
    Write,
    /// Workgroups pass data to one another through it, ordered by [`Scope::Device`] barriers.
    Coherent,
}

impl Access {
    /// Whether the kernel leaves it as it is.
    pub fn is_read_only(self) -> bool {
        matches!(self, Self::Constant | Self::Read)
    }
}

/// An SSA value, usable from its definition to the end of the block that defines it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub u32);

/// The type of one component.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Elem {
    Bool,
    U32,
    I32,
    F32,
    F16,
    F64,
    /// 64 bits that are only moved, cast to other bits, and updated atomically.
    Long,
}

/// The place of a matrix tile in `a × b + sum`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// The left operand, of f16.
    A,
    /// The right operand, of f16.
    B,
    /// The accumulator, of f32.
    Sum,
    /// The left operand in TF32: an f32 whose last 13 bits are ignored. It takes half the depth of one in f16.
    A32,
    /// The right operand in TF32.
    B32,
}

/// The type of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ty {
    /// One to four components; one is a scalar.
    Vector(Elem, u32),
    /// A tile of rows × columns that the invocations of a subgroup hold together.
    ///
    /// Which lane holds what is known only with [`mma_layout`](crate::Target::mma_layout). A tile is then four blocks of
    /// 8 by 8, in each of which lane `l` has elements `2 (l % 4)` and the next of row `l / 4`, or for [`Role::B`] of that
    /// column. Blocks go down, then across. `Compose` takes a lane's eight sums or its four words of two halves, and
    /// `Extract` gives a sum.
    Matrix(Role, u32, u32),
}

impl Ty {
    /// A truth value.
    pub const BOOL: Self = Self::Vector(Elem::Bool, 1);
    /// An unsigned word.
    pub const U32: Self = Self::Vector(Elem::U32, 1);
    /// A signed word.
    pub const I32: Self = Self::Vector(Elem::I32, 1);
    /// A float.
    pub const F32: Self = Self::Vector(Elem::F32, 1);
    /// A double.
    pub const F64: Self = Self::Vector(Elem::F64, 1);
    /// What a 64-bit atomic works on.
    pub const LONG: Self = Self::Vector(Elem::Long, 1);
    pub(crate) const U32X4: Self = Self::Vector(Elem::U32, 4);
    pub(crate) const F32X2: Self = Self::Vector(Elem::F32, 2);
    pub(crate) const F32X4: Self = Self::Vector(Elem::F32, 4);
    pub(crate) const F16X2: Self = Self::Vector(Elem::F16, 2);

    /// The type of each component.
    pub fn elem(self) -> Elem {
        match self {
            Self::Vector(elem, _) => elem,
            Self::Matrix(Role::Sum | Role::A32 | Role::B32, ..) => Elem::F32,
            Self::Matrix(..) => Elem::F16,
        }
    }

    /// The number of components of a vector; 1 for a scalar or a tile.
    pub fn lanes(self) -> u32 {
        match self {
            Self::Vector(_, lanes) => lanes,
            Self::Matrix(..) => 1,
        }
    }

    /// The bytes that a scalar or a vector takes in memory.
    pub fn bytes(self) -> u32 {
        self.lanes()
            * match self.elem() {
                Elem::F16 => 2,
                Elem::F64 | Elem::Long => 8,
                Elem::Bool | Elem::U32 | Elem::I32 | Elem::F32 => 4,
            }
    }

    /// Whether its components are floats of any width.
    pub fn is_float(self) -> bool {
        matches!(self.elem(), Elem::F16 | Elem::F32 | Elem::F64)
    }
}

/// An array. An index into a buffer counts in the type that is loaded or stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Memory {
    /// A buffer argument, accessed as one, two or four words, or as a [`Ty::LONG`].
    Buffer(usize),
    /// A workgroup array. Where copies are asynchronous, one of four words may also be loaded as one or two.
    Shared(usize),
    /// A constant array.
    Table(usize),
}

/// Where an invocation is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Builtin {
    /// Its number in the workgroup.
    Thread,
    /// The workgroup's number along an axis.
    Group(u32),
    /// Its subgroup's number in the workgroup.
    Subgroup,
    /// Its number in the subgroup.
    Lane,
}

/// An operation on one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Unary {
    Neg,
    Abs,
    Not,
    Exp,
    Exp2,
    Log,
    Sqrt,
    Rsqrt,
    Tanh,
    Floor,
    Ceil,
    Trunc,
    RoundEven,
    IsNan,
    CountOnes,
    /// To the result's numeric type.
    Convert,
    Bitcast,
    /// Two floats to two halves in a word.
    PackHalves,
    /// A word of two halves to two floats.
    UnpackHalves,
}

/// An operation on two values of one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    /// Of unsigned words only.
    Rem,
    Pow,
    Min,
    Max,
    And,
    Or,
    Xor,
    Shl,
    Shr,
    Eq,
    Ne,
    Lt,
    Le,
    /// The `i32` dot product of two words of four signed bytes.
    DotBytes,
    /// From two words and a selector: each byte of the result is the one of their eight that the selector's nibble of that
    /// number names. Those four nibbles are below 8.
    PickBytes,
}

/// A relaxed, device-wide update of a word, which gives the word's former value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Atomic {
    Add,
    /// Stores the operand if the word equals this value.
    ReplaceIf(Id),
}

/// A matrix tile's place in a workgroup array, counted in the array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// The array.
    pub shared: usize,
    /// The first element.
    pub index: Id,
    /// From one row, or column, to the next.
    pub stride: u32,
    /// Whether columns, not rows, are contiguous.
    pub column_major: bool,
}

/// The rows of a [`GroupMatMul`]: those of four subgroups' tiles.
pub const GROUP_ROWS: u32 = 64;

/// `sums += a × bᵀ` by four neighbouring subgroups, on operands of f16. Each subgroup has 16 of `a`'s lines, and a tile of
/// sums for every 16 of `b`'s.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupMatMul {
    /// The variables of the tiles.
    pub sums: Vec<usize>,
    /// The workgroup array of vectors of eight in which operands lie. It is the kernel's first.
    pub shared: usize,
    /// Where they are.
    pub operands: GroupOperands,
}

/// The operands of a [`GroupMatMul`].
///
/// In the array they lie in blocks of 64 elements of the depth. In a *swizzled* block, which starts at a multiple of 64,
/// line `i` has its `j`-th vector at `8i + (j ^ i % 8)`. That spreads both lines and vectors over the banks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GroupOperands {
    /// `a` is swizzled, and line `i` of `b` has its `j`-th vector at `i + j × pitch`. Both keep together what lies
    /// together in a buffer, as copies need.
    Staged {
        /// Where `a` and `b` start; the latter at a multiple of 8.
        starts: [Id; 2],
        /// From one block to the next.
        stride: u32,
        /// From one vector of a line of `b` to the next.
        pitch: u32,
        /// The elements in a line: a multiple of 64.
        depth: u32,
    },
    /// One block, of which `a` is in registers.
    Held {
        /// This subgroup's four tiles.
        a: Vec<Id>,
        /// Where `b` starts, which is swizzled.
        b: Id,
    },
}

/// One, two or four words on their way from a buffer to a workgroup array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsyncCopy {
    /// The array, whose elements say how many.
    pub shared: usize,
    /// The index there.
    pub to: Id,
    /// The buffer, which the kernel only reads.
    pub buffer: usize,
    /// The index there.
    pub from: Id,
    /// Unless it holds, zeros arrive.
    pub condition: Id,
}

/// The definition of a value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Expr {
    /// These bits in every component.
    Constant(u32),
    Builtin(Builtin),
    /// The low word of the device's clock.
    Clock,
    /// A scalar argument.
    Argument(usize),
    Unary(Unary, Id),
    Binary(Binary, Id, Id),
    /// `a × b + c`, never reassociated with its neighbours.
    MulAdd(Id, Id, Id),
    Select(Id, Id, Id),
    Compose(Vec<Id>),
    Extract(Id, u32),
    /// The value in the lane whose number differs from this one's by the mask.
    ShuffleXor(Id, u32),
    /// A variable's current value.
    Get(usize),
    Load(Memory, Id),
    LoadTile(Tile),
    /// Buffer, word index and operand.
    Atomic(Atomic, usize, Id, Id),
    /// The same in a workgroup array of words.
    SharedAtomic(Atomic, usize, Id, Id),
}

/// Whom a barrier concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The subgroup waits, and its accesses to workgroup arrays are ordered.
    Subgroup,
    /// The workgroup waits, and its accesses to workgroup arrays are ordered.
    Workgroup,
    /// As `Workgroup`, and accesses to coherent buffers are ordered for the whole device.
    Device,
}

/// A statement.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Stmt {
    Let(Id, Expr),
    /// Variable and value.
    Set(usize, Id),
    /// Array, index and value.
    Store(Memory, Id, Id),
    StoreTile(Tile, Id),
    /// It goes on in the background. Until it is awaited, only another may touch its sums, and nothing write its operands.
    StartMatMul(GroupMatMul),
    /// Waits until at most this many of the latest are still under way.
    AwaitMatMuls(u32),
    /// It goes on in the background. Other threads see the words after it is awaited, and then a barrier.
    StartCopy(AsyncCopy),
    /// Makes a batch of the copies since the last such statement, and waits until at most this many are under way.
    AwaitCopies(u32),
    If(Id, Vec<Stmt>),
    /// Runs `head`, then `body` and round again while the condition that `head` defines holds.
    While {
        head: Vec<Stmt>,
        condition: Id,
        body: Vec<Stmt>,
    },
    Barrier(Scope),
}

impl Kernel {
    /// Whether any statement, however deep, is such.
    pub fn any(&self, is_such: impl Fn(&Stmt) -> bool) -> bool {
        fn any(block: &[Stmt], is_such: &dyn Fn(&Stmt) -> bool) -> bool {
            block.iter().any(|stmt| match stmt {
                _ if is_such(stmt) => true,
                Stmt::If(_, body) => any(body, is_such),
                Stmt::While { head, body, .. } => any(head, is_such) || any(body, is_such),
                _ => false,
            })
        }
        any(&self.body, &is_such)
    }

    /// Whether the code relies on the target's subgroup size.
    pub(crate) fn uses_subgroups(&self) -> bool {
        self.any(|stmt| {
            matches!(stmt, Stmt::Let(_, Expr::ShuffleXor(..) | Expr::LoadTile(_)) | Stmt::Barrier(Scope::Subgroup))
        })
    }

    fn defines(&self, ty: Ty) -> bool {
        self.any(|stmt| matches!(stmt, Stmt::Let(id, _) if self.types[id.0 as usize] == ty))
    }

    pub(crate) fn uses_float64(&self) -> bool {
        self.defines(Ty::F64)
    }

    pub(crate) fn uses_atomics64(&self) -> bool {
        self.defines(Ty::LONG)
    }

    /// Makes it read its scalars from a further buffer, from the word on that is now its only scalar.
    pub(crate) fn load_scalars(&mut self) {
        fn rewrite(block: &mut Vec<Stmt>, buffer: usize, types: &mut Vec<Ty>) {
            for mut stmt in std::mem::take(block) {
                match &mut stmt {
                    &mut Stmt::Let(id, Expr::Argument(number)) => {
                        let [first, offset, word] = [0, 1, 2].map(|i| Id(types.len() as u32 + i));
                        types.extend([Ty::U32; 3]);
                        block.push(Stmt::Let(first, Expr::Argument(0)));
                        block.push(Stmt::Let(offset, Expr::Constant(number as u32)));
                        block.push(Stmt::Let(word, Expr::Binary(Binary::Add, first, offset)));
                        stmt = Stmt::Let(id, Expr::Load(Memory::Buffer(buffer), word));
                    }
                    Stmt::If(_, body) => rewrite(body, buffer, types),
                    Stmt::While { head, body, .. } => [head, body].into_iter().for_each(|b| rewrite(b, buffer, types)),
                    _ => {}
                }
                block.push(stmt);
            }
        }
        rewrite(&mut self.body, self.buffers.len(), &mut self.types);
        self.buffers.push(Access::Read);
        self.scalars = 1;
    }

    /// The bytes of workgroup memory that it declares.
    pub fn shared_bytes(&self) -> u32 {
        self.shared.iter().map(|(ty, len)| ty.bytes() * len).sum()
    }
}
