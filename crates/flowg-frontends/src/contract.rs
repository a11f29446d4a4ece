//! What makes a module a language model. The readers of GGUF files and of checkpoints fill it, and `flowg-llm` reads it.
//!
//! The names here are stored in `.fg` files and compiled folders, so none of them may change.

use flowg_ir::{Builder, DType, Dim, Metadata, Module, Symbol, Type, Value};

const VOCABULARY: &str = "llm.vocabulary";
const TRAINED_CONTEXT: &str = "llm.context_length";
const LAYERS: &str = "llm.layers";
const RECURRENT: &str = "llm.recurrent";
const EMBEDDING_WIDTH: &str = "llm.embedding_width";
const HIDDEN_WIDTH: &str = "llm.hidden_width";
const TAKES_IMAGES: &str = "llm.takes_images";

/// The symbolic sizes of a language model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Size {
    /// `T`, the tokens of a run.
    Tokens,
    /// `O`, those of them whose outputs are wanted.
    Wanted,
    /// `S`, the sequences that the state holds.
    Sequences,
    /// `C`, the positions that the KV cache holds for each.
    Context,
}

impl Size {
    /// The name of its symbol.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tokens => "T",
            Self::Wanted => "O",
            Self::Sequences => "S",
            Self::Context => "C",
        }
    }

    /// Its symbol.
    pub fn dim(self) -> Dim {
        Dim::symbol(self.name())
    }
}

/// How a model remembers the earlier tokens of a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// Each state slot whose shape starts with `[S, C]` has an entry for each position, so a sequence can be wound back.
    KvCache,
    /// In some layers a state sums them up. The tokens of a sequence must be neighbours in a run, and follow on from its last token or
    /// start at position 0.
    Recurrent,
}

/// The inputs of `forward`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Inputs {
    /// `i32[T]`: token ids. Where the model takes embeddings, a negative one stands for its row of those.
    pub tokens: Value,
    /// `i32[T]`: each token's position in its sequence.
    pub positions: Value,
    /// `i32[T]`: each token's sequence. A token whose sequence is out of range changes no state.
    pub sequences: Value,
    /// `i32[O]`: the indices of the tokens whose outputs are wanted.
    pub wanted: Value,
    /// `f32[T, W]`: what `transformers` calls `inputs_embeds`.
    pub embeddings: Option<Value>,
    /// `i32[T, 3]`: each token's time, row and column, for a rope with several axes. In plain text all are its position.
    pub coordinates: Option<Value>,
    /// `i32[T]`: the last position that each token may see. That is its own, or the last of its image.
    pub horizons: Option<Value>,
}

impl Inputs {
    /// Inputs without embeddings.
    pub fn new(tokens: Value, positions: Value, sequences: Value, wanted: Value) -> Self {
        Self { tokens, positions, sequences, wanted, embeddings: None, coordinates: None, horizons: None }
    }
}

/// The outputs of `forward`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Outputs {
    /// `f32[O, V]`: the logits of the token that follows each wanted one.
    pub logits: Value,
    /// `f32[O, W]`: their hidden states after the last norm, which `transformers` calls `last_hidden_state`.
    pub hidden: Option<Value>,
}

impl Outputs {
    /// Outputs without hidden states.
    pub fn new(logits: Value) -> Self {
        Self { logits, hidden: None }
    }
}

/// Why a module does not keep the [`Contract`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ContractError {
    /// A size is missing from the metadata, or is not positive.
    #[error("its metadata has no positive {0}")]
    Size(&'static str),
    /// The function `forward` is missing, or has other ports than the contract says.
    #[error("it has no function {0}")]
    Function(String),
}

/// The description of a language model, which has one function, `forward`, from [`Inputs`] to [`Outputs`].
///
/// Any graph can be one. This predicts that each token is followed by itself:
///
/// ```
/// use flowg_frontends::contract::{Contract, Outputs};
/// use flowg_ir::{Constant, Module, Tensor};
///
/// let (contract, mut module) = (Contract::new(2, 100), Module::new());
/// let (mut b, inputs) = contract.begin(&mut module)?;
/// let table = b.constant(Constant::new("table", Tensor::from_f32([2, 2], &[1.0, 0.0, 0.0, 1.0])?))?;
/// let tokens = b.gather(inputs.tokens, &[inputs.wanted])?;
/// let logits = b.gather(table, &[tokens])?;
/// let forward = Contract::end(b, Outputs::new(logits))?;
/// module.add_function(forward)?;
///
/// assert_eq!(Contract::read(module.metadata())?, contract);
/// contract.check(&module)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Contract {
    /// How many tokens there are.
    pub vocabulary: usize,
    /// The longest context that it was trained for.
    pub trained_context: usize,
    /// How many layers it has, if it says.
    pub layers: Option<usize>,
    /// How it remembers.
    pub memory: Memory,
    /// The width of [`Inputs::embeddings`], if it takes them.
    pub embedding_width: Option<usize>,
    /// The width of [`Outputs::hidden`], if it gives them.
    pub hidden_width: Option<usize>,
    /// Whether it takes [`Inputs::coordinates`] and [`Inputs::horizons`] after its embeddings.
    pub takes_images: bool,
}

type Ports = Vec<(&'static str, Type)>;

impl Contract {
    /// The name of the function.
    pub const FORWARD: &str = "forward";
    /// The most tokens of an image that all see each other.
    pub const LONGEST_IMAGE: usize = 1280;

    /// A model with a KV cache, from tokens to logits.
    pub fn new(vocabulary: usize, trained_context: usize) -> Self {
        let (memory, [layers, embedding_width, hidden_width]) = (Memory::KvCache, [None; 3]);
        Self { vocabulary, trained_context, layers, memory, embedding_width, hidden_width, takes_images: false }
    }

    /// Whether the module that has this metadata says that it is a language model.
    pub fn is_claimed(metadata: &Metadata) -> bool {
        metadata.get(VOCABULARY).is_some()
    }

    /// The contract that a module's metadata states.
    pub fn read(metadata: &Metadata) -> Result<Self, ContractError> {
        let size = |key| {
            let size = metadata.int(key).and_then(|size| usize::try_from(size).ok());
            size.filter(|&size| size > 0).ok_or(ContractError::Size(key))
        };
        let optional = |key| metadata.get(key).map(|_| size(key)).transpose();
        Ok(Self {
            vocabulary: size(VOCABULARY)?,
            trained_context: size(TRAINED_CONTEXT)?,
            layers: optional(LAYERS)?,
            memory: if metadata.bool(RECURRENT) == Some(true) { Memory::Recurrent } else { Memory::KvCache },
            embedding_width: optional(EMBEDDING_WIDTH)?,
            hidden_width: optional(HIDDEN_WIDTH)?,
            takes_images: metadata.bool(TAKES_IMAGES) == Some(true),
        })
    }

    pub(crate) fn write(&self, metadata: &mut Metadata) {
        let sizes = [
            (TRAINED_CONTEXT, Some(self.trained_context)),
            (VOCABULARY, Some(self.vocabulary)),
            (LAYERS, self.layers),
            (EMBEDDING_WIDTH, self.embedding_width),
            (HIDDEN_WIDTH, self.hidden_width),
        ];
        for (key, size) in sizes.into_iter().filter_map(|(key, size)| Some((key, size?))) {
            metadata.set(key, size as i64);
        }
        if self.memory == Memory::Recurrent {
            metadata.set(RECURRENT, true);
        }
        if self.takes_images {
            metadata.set(TAKES_IMAGES, true);
        }
    }

    fn inputs(&self) -> Ports {
        let ids = |size: Size| Type::new(DType::I32, [size.dim()]);
        let mut ports = Vec::from(["tokens", "positions", "sequences"].map(|name| (name, ids(Size::Tokens))));
        ports.push(("wanted", ids(Size::Wanted)));
        ports.extend(self.embedding_width.map(|width| ("embeddings", rows(Size::Tokens.dim(), width))));
        if self.takes_images {
            let coordinates = Type::new(DType::I32, [Size::Tokens.dim(), 3.into()]);
            ports.extend([("coordinates", coordinates), ("horizons", ids(Size::Tokens))]);
        }
        ports
    }

    fn outputs(&self) -> Ports {
        let mut ports = vec![("logits", rows(Size::Wanted.dim(), self.vocabulary))];
        ports.extend(self.hidden_width.map(|width| ("hidden", rows(Size::Wanted.dim(), width))));
        ports
    }

    /// States the contract in `module`, adds each [`Size`] that it lacks, and begins `forward`.
    pub fn begin<'m>(&self, module: &'m mut Module) -> flowg_ir::Result<(Builder<'m>, Inputs)> {
        self.write(module.metadata_mut());
        for size in [Size::Tokens, Size::Wanted, Size::Sequences, Size::Context] {
            if module.symbol(size.name()).is_none() {
                module.add_symbol(Symbol::new(size.name(), 1, None)?)?;
            }
        }
        let mut b = Builder::new(module, Self::FORWARD);
        let ports: Vec<_> = self.inputs().into_iter().map(|(name, ty)| (name, b.input(name, ty))).collect();
        let [embeddings, coordinates, horizons] = ["embeddings", "coordinates", "horizons"]
            .map(|wanted| ports.iter().find(|(name, _)| *name == wanted).map(|(_, port)| *port));
        let ids = Inputs::new(ports[0].1, ports[1].1, ports[2].1, ports[3].1);
        Ok((b, Inputs { embeddings, coordinates, horizons, ..ids }))
    }

    /// Ends `forward`, for [`Module::add_function`].
    pub fn end(mut b: Builder<'_>, outputs: Outputs) -> flowg_ir::Result<flowg_ir::FunctionGraph> {
        b.output("logits", outputs.logits);
        if let Some(hidden) = outputs.hidden {
            b.output("hidden", hidden);
        }
        b.finish()
    }

    /// Checks that `module` has a `forward` with these ports. The number of rows may have been made constant.
    pub fn check(&self, module: &Module) -> Result<(), ContractError> {
        let (inputs, outputs) = (self.inputs(), self.outputs());
        let fits = module.function(Self::FORWARD).is_some_and(|forward| {
            let same = |given: &Type, due: &Type| {
                given.dtype() == due.dtype() && given.shape().get(1..) == due.shape().get(1..)
            };
            let agree = |given: &[(String, Value)], due: &Ports| {
                given.len() == due.len() && given.iter().zip(due).all(|(given, due)| same(forward.ty(given.1), &due.1))
            };
            agree(forward.inputs(), &inputs) && agree(forward.outputs(), &outputs)
        });
        if fits {
            return Ok(());
        }
        let listed = |ports: Ports| Vec::from_iter(ports.iter().map(|(name, ty)| format!("{name}: {ty}"))).join(", ");
        Err(ContractError::Function(format!("{}({}) -> ({})", Self::FORWARD, listed(inputs), listed(outputs))))
    }

    /// Inlines `forward`, which must have passed [`Contract::check`]. The inputs that it takes and `inputs` lack are those
    /// of plain text.
    pub fn call(
        &self,
        b: &mut Builder<'_>,
        forward: &flowg_ir::FunctionGraph,
        inputs: Inputs,
    ) -> flowg_ir::Result<Outputs> {
        let mut arguments = vec![inputs.tokens, inputs.positions, inputs.sequences, inputs.wanted];
        match (inputs.embeddings, self.embedding_width) {
            (Some(embeddings), _) => arguments.push(embeddings),
            (None, Some(width)) => {
                let (zero, tokens) = (b.literal(0, DType::F32)?, b.ty(inputs.tokens).elements());
                arguments.push(b.broadcast(zero, [tokens, width.into()])?);
            }
            (None, None) => {}
        }
        if self.takes_images {
            let tokens = b.ty(inputs.tokens).elements();
            let column = b.reshape(inputs.positions, [tokens.clone(), 1.into()])?;
            arguments.push(inputs.coordinates.map_or_else(|| b.broadcast(column, [tokens, 3.into()]), Ok)?);
            arguments.push(inputs.horizons.unwrap_or(inputs.positions));
        }
        let results = b.inline(forward, &arguments)?;
        Ok(Outputs { logits: results[0], hidden: results.get(1).copied() })
    }
}

fn rows(count: Dim, width: usize) -> Type {
    Type::new(DType::F32, [count, width.into()])
}
